"""Files in, Model out: readers, writers, architectures and weight packing."""

from jaxir.convert.gguf_writer import to_gguf
from jaxir.convert.orbax_writer import to_orbax

__all__ = ["to_gguf", "to_orbax"]
