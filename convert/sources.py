"""Turns what a user names as a model into a file or folder on this machine."""

import os
import re
from pathlib import Path

import gguf

from jaxir.convert.checkpoint import Checkpoint
from jaxir.convert.documents import DocumentSource, plan_for
from jaxir.convert.gguf_reader import read_gguf
from jaxir.convert.hf_reader import read_folder
from jaxir.convert.orbax_reader import OrbaxCheckpoint, is_orbax, read_orbax
from jaxir.convert.tasks import GENERATE, is_voice, task_of
from jaxir.convert.widening import widen_rare_types
from jaxir.errors import JaxirError
from jaxir.trace.plan import Plan

ModelSource = str | os.PathLike[str]

_HUB_NAME = re.compile(r"(?P<repository>(\w[\w.-]*/)?\w[\w.-]*)(:(?P<tag>[\w.-]+))?", re.ASCII)


def open_model(source: ModelSource | Checkpoint, ir: DocumentSource | None = None) -> tuple[Checkpoint, Plan]:
    checkpoint = source if isinstance(source, Checkpoint) else open_checkpoint(source)
    if ir is None and isinstance(checkpoint, OrbaxCheckpoint):
        ir = checkpoint.document
    plan = plan_for(checkpoint, ir)
    return widen_rare_types(checkpoint), plan


def open_checkpoint(source: ModelSource) -> Checkpoint:
    path = locate(source)
    if (path.is_dir() or is_voice(path)) and (task := task_of(path)):  # a GGUF file may bring a document
        raise task.refusal(source, GENERATE)
    if not path.is_dir():
        return read_gguf(path)
    return read_orbax(path) if is_orbax(path) else read_folder(path)


def locate(source: ModelSource, weights: bool = True) -> Path:
    """A path that exists wins over a hub name. Without `weights`, a hub's safetensors are not fetched."""
    if not (name := hub_name(source)):
        return Path(source).expanduser()
    from jaxir.convert.hub import download  # it converts, and so needs this module

    return download(name["repository"], name["tag"], weights)


def hub_name(source: ModelSource) -> re.Match[str] | None:
    """Its `repository` and `tag`, or None for a path that exists."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise JaxirError(f"the model must be a path or a hub name, not {source!r}")
    path = Path(source).expanduser()
    if os.path.exists(path):  # noqa: PTH110  # which, unlike Path's, does not raise for a name too long
        return None
    name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if not name or name["repository"].endswith((".gguf", ".json", ".safetensors", ".onnx")):
        raise JaxirError(f"there is no file or folder {path}")
    return name


def named_type(source: ModelSource) -> gguf.GGMLQuantizationType | None:
    """The storage type after the colon of a hub name."""
    name = hub_name(source)
    return gguf.GGMLQuantizationType.__members__.get(name["tag"].upper()) if name and name["tag"] else None
