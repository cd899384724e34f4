"""llama.cpp's adapters: NAME.lora_a as [rank, columns] and NAME.lora_b as [rows, rank], for any experts."""

import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np

from jaxir.convert.adapters.terms import EMBEDDING, HEAD, Base, Term, Terms, paired
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.checkpoint import Checkpoint, Tensor
from jaxir.convert.gguf_reader import read_gguf
from jaxir.errors import JaxirError, JaxirWarning


def check_file(path: Path) -> None:
    """Refuse to write over anything but an adapter."""
    with suppress(JaxirError):
        if not path.exists() or str(read_gguf(path).metadata.get("general.type")) == "adapter":
            return
    if path.is_dir() or path.stat().st_size:
        raise JaxirError(f"cannot write {path}: it exists, and is not an adapter; give another name")


def read_terms(file: Checkpoint, base: Base) -> Terms:
    keys = Keys(file, "adapter", strict=False)
    if str(file.metadata.get("general.type")) != "adapter":
        raise JaxirError("it is a model or a projector, not an adapter")
    if (kind := keys.text("type", "lora")) != "lora":
        raise JaxirError(f"its adapter.type is {kind!r}, and only 'lora' is supported")
    if keys.declares("alora.invocation_tokens"):
        raise JaxirError("it is an activated LoRA (adapter.alora.invocation_tokens), which is not supported")
    if (architecture := str(file.metadata.get("general.architecture"))) != base.architecture:
        raise JaxirError(
            f"it is for the architecture {architecture!r}, and the model's is {base.architecture!r}"
        )
    alpha, power = keys.number("lora.alpha", 0), 0.5 if keys.flag("lora.use_rslora", False) else 1
    terms = {}
    for name, pair in paired(file.tensors, {".lora_a": ".lora_b"}).items():
        a, b = (_values(name, each) for each in pair)
        choices = max(len(a), len(b))
        a, b = (np.repeat(each, choices, 0) if len(each) == 1 else each for each in (a, b))
        a, b = (b.swapaxes(1, 2), a.swapaxes(1, 2)) if name == EMBEDDING else (a, b.swapaxes(1, 2))
        terms[name] = Term(a, b, alpha / a.shape[1] ** power if alpha else 1.0)
    return terms


def _values(name: str, tensor: Tensor) -> np.ndarray:
    try:
        return tensor.values().reshape(-1, *(1, *tensor.shape)[-2:])
    except NotImplementedError:
        raise JaxirError(f"the factors of {name} have the type {tensor.storage.name}") from None


def write_terms(terms: Terms, base: Base, path: Path) -> None:
    """One alpha serves all matrices, so a term with another has the difference in its `b`."""
    from jaxir.convert.gguf_writer import write_gguf  # it merges adapters, and so needs this module

    first = next(iter(terms.values()))
    alpha, tensors = np.float32(first.scale * first.rank), {}
    for name, term in terms.items():
        a, b, _ = term.rescaled(float(alpha) / term.rank)
        a, b = (b.swapaxes(1, 2), a.swapaxes(1, 2)) if name == EMBEDDING else (a, b.swapaxes(1, 2))
        for ending, values in ((".lora_a", a), (".lora_b", b)):
            tensors[name + ending] = Tensor.of(values[0] if len(values) == 1 else values)
    metadata = {
        "general.architecture": base.architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": alpha,
    }
    write_gguf(path, metadata, tensors)
    tied = () if HEAD in base.checkpoint.tensors else (EMBEDDING, HEAD)
    if names := [
        name for name in terms if name in tied or name.endswith(("attn_k_b.weight", "attn_v_b.weight"))
    ]:
        message = f"llama.cpp will not run {path.name} as jaxir does: it cannot adapt this model's {names[0]}"
        warnings.warn(message, JaxirWarning, stacklevel=3)
