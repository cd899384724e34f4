"""Files in, Model out: readers, the GGUF writer, architectures and weight packing."""

from jaxir.convert.gguf_writer import to_gguf

__all__ = ["to_gguf"]
