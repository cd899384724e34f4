"""Each architecture is a builder from metadata to IR nodes, and a way to read it from safetensors."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from jaxir.convert.architectures import gpt2, gptneox, llama
from jaxir.convert.architectures.config import Source
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import Json
from jaxir.convert.checkpoint import Checkpoint
from jaxir.errors import JaxirError


class Architecture(NamedTuple):
    build: Callable[[Keys], Json]
    source: Source | None = None


ARCHITECTURES = {
    "llama": Architecture(llama.build, llama.SOURCE),
    "gpt2": Architecture(gpt2.build, gpt2.SOURCE),
    "gptneox": Architecture(gptneox.build, gptneox.SOURCE),
}


def build_document(checkpoint: Checkpoint, strict: bool = False) -> Json:
    """The graph of the specification's Appendix D. Unless `strict`, with what else the file declares."""
    name = checkpoint.metadata.get("general.architecture")
    if not isinstance(name, str):
        raise JaxirError(f"{checkpoint.path} has neither a document nor the key general.architecture")
    if name not in ARCHITECTURES:
        raise unsupported(name, ARCHITECTURES)
    return ARCHITECTURES[name].build(Keys(checkpoint, name, strict))


def unsupported(name: str, known: Iterable[str]) -> JaxirError:
    return JaxirError(
        f"the architecture {name!r} is not supported; these are: {', '.join(known)}. "
        "Any other runs from a document that describes it: see docs/ir.md"
    )
