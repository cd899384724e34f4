"""Turns what a user names as a model into a file or folder on this machine."""

import os
import re
from pathlib import Path

from jaxir.convert.checkpoint import Checkpoint
from jaxir.convert.gguf_reader import read_gguf
from jaxir.convert.hf_reader import read_folder
from jaxir.errors import JaxirError

ModelSource = str | os.PathLike[str]

_HUB_NAME = re.compile(r"(?P<repository>(\w[\w.-]*/)?\w[\w.-]*)(:(?P<tag>[\w.-]+))?", re.ASCII)


def open_checkpoint(source: ModelSource) -> Checkpoint:
    path = locate(source)
    return read_folder(path) if path.is_dir() else read_gguf(path)


def locate(source: ModelSource, weights: bool = True) -> Path:
    """A path that exists wins over a hub name. Without `weights`, a hub's safetensors are not fetched."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise JaxirError(f"the model must be a path or a hub name, not {source!r}")
    path = Path(source).expanduser()
    if os.path.exists(path):  # noqa: PTH110  # which, unlike Path's, does not raise for a name too long
        return path
    name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if not name or name["repository"].endswith((".gguf", ".json", ".safetensors")):
        raise JaxirError(f"there is no file or folder {path}")
    from jaxir.convert.hub import download  # it converts, and so needs this module

    return download(name["repository"], name["tag"], weights)
