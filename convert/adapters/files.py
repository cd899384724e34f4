"""Loads, saves and merges adapters, in whichever format."""

import os
from dataclasses import replace
from pathlib import Path

from jaxir.convert.adapters import gguf_files, peft_reader, peft_writer
from jaxir.convert.adapters.terms import Base, Terms, merged, to_adapter, to_terms
from jaxir.convert.checkpoint import Checkpoint
from jaxir.convert.gguf_reader import read_gguf
from jaxir.convert.hf_reader import ADAPTER_WEIGHTS
from jaxir.convert.hub_names import hub_name
from jaxir.convert.loaded import as_checkpoint
from jaxir.convert.scales import apply_scales, find_scales
from jaxir.errors import JaxirError
from jaxir.files import as_path
from jaxir.ops.formats import widen
from jaxir.ops.mesh import put, replicated_on
from jaxir.trace.adapter import Adapter, LowRank, check_adapter
from jaxir.trace.model import Model
from jaxir.trace.plan import Plan

AdapterSource = str | os.PathLike[str] | Adapter


def load_adapter(path: str | os.PathLike[str], model: Model) -> Adapter:
    """Read a PEFT folder, an adapter's GGUF file, or either by its hub name, for this model."""
    adapter = read_adapter(path, Base(as_checkpoint(model), model.plan))
    return put(adapter, replicated_on(model.backend.mesh))


def read_adapter(path: str | os.PathLike[str], base: Base) -> Adapter:
    """On the host."""
    return to_adapter(_read(path, base), base.plan)


def save_adapter(adapter: Adapter, model: Model, path: str | os.PathLike[str]) -> None:
    """Write a GGUF file for llama.cpp if the name ends in .gguf, and else a PEFT folder.

    An earlier adapter there is replaced, but never a model.
    """
    base, path = Base(as_checkpoint(model), model.plan), as_path("path", path).expanduser()
    check_adapter(model.plan, adapter)
    if not (terms := to_terms(adapter, model.plan)):
        raise JaxirError("the adapter is empty: all its factors are zero")
    for name, term in terms.items():
        base.check(name, term)
    check_destination(path)
    (gguf_files if is_gguf(path) else peft_writer).write_terms(terms, base, path)


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def check_destination(path: Path) -> None:
    (gguf_files.check_file if is_gguf(path) else peft_writer.check_folder)(path)


def check_format(adapter: Adapter, model: Model, path: Path) -> None:
    """Refuse now what `save_adapter` would: a matrix that a PEFT folder has no name for."""
    if not is_gguf(path):
        peft_writer.targets_of(to_terms(adapter, model.plan), Base(as_checkpoint(model), model.plan), path)


def merge(source: AdapterSource, checkpoint: Checkpoint, plan: Plan) -> Checkpoint:
    """The checkpoint with the adapter added to its matrices. It may have gained a head."""
    scaled = apply_scales(checkpoint.tensors, find_scales(checkpoint, plan.document))
    base = Base(replace(checkpoint, tensors=scaled), plan)
    if isinstance(source, str | os.PathLike):
        return merged(_read(source, base), base)
    check_adapter(plan, source)
    return merged(to_terms(source, plan), base)


def adapter_of(model: Model) -> Adapter | None:
    """The one that the model runs with, if any."""
    return {key: LowRank(widen(a[0]), widen(b[0])) for key, (a, b) in model.adapters.items()} or None


def locate_adapter(source: str | os.PathLike[str]) -> Path:
    if name := hub_name(source, "adapter"):
        from jaxir.convert.hub import download_adapter  # it converts, and so needs this module

        return download_adapter(name)
    path = Path(source).expanduser()
    return path.parent if path.name == ADAPTER_WEIGHTS else path


def _read(source: str | os.PathLike[str], base: Base) -> Terms:
    path = locate_adapter(source)
    file = None if path.is_dir() else read_gguf(path)
    try:
        terms = gguf_files.read_terms(file, base) if file else peft_reader.read_terms(path, base)
        for name, term in terms.items():
            base.check(name, term)
        if not terms:
            raise JaxirError("it changes none of the model's matrices")
    except JaxirError as error:
        raise JaxirError(f"the adapter {source}: {error}") from None
    return terms
