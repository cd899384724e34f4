"""The ways to name a model on the Hugging Face hub: org/name@revision:tag, or the address of its page."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from jaxir.errors import JaxirError

_WORD = r"\w[\w.-]*"
_REVISION = rf"refs/(?:pr|convert)/{_WORD}|\w[\w.%-]*"
_PATH = r"(?:/(?P<path>[^?#]*))?"
_HOST = r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/"
_TAG = r"(?::(?P<tag>[\w.-]+))?"
_REPOSITORY = rf"(?!(?:datasets|spaces)/)(?P<repository>(?:{_WORD}/)?{_WORD})"
_FORMS = [
    re.compile(form, re.ASCII)
    for form in (
        rf"hf://{_REPOSITORY}(?:@(?P<revision>{_REVISION}))?(?:{_TAG}|{_PATH})",
        rf"(?:{_HOST})?{_REPOSITORY}(?:@(?P<revision>{_WORD}(?:/{_WORD})*))?{_TAG}",
        rf"(?:{_HOST})?{_REPOSITORY}{_TAG}@(?P<revision>{_WORD}(?:/{_WORD})*)",
        rf"{_HOST}{_REPOSITORY}(?:/|/(?:tree|blob|resolve)/(?P<revision>{_REVISION}){_PATH})?"
        r"(?:\?download=true)?(?:#.*)?",
    )
]
_FILES = (".gguf", ".onnx", ".json", ".safetensors")


class HubName(NamedTuple):
    repository: str
    tag: str | None = None
    """A storage type, a voice, or the end of a GGUF file's name."""
    revision: str | None = None
    folder: str = ""
    """Where in the repository the model is."""


def parse_hub_name(text: str) -> HubName | None:
    if not (match := next(filter(None, (form.fullmatch(text) for form in _FORMS)), None)):
        return None
    parts = match.groupdict()
    tag, path = parts.get("tag"), PurePosixPath(unquote(parts.get("path") or ""))
    revision = unquote(parts["revision"]) if parts["revision"] else None
    is_a_path = match.start("repository") == 0 and parts["repository"].endswith(_FILES)
    if is_a_path or path.is_absolute() or ".." in f"{path}/{revision}".split("/"):
        return None
    if path.suffix == ".gguf":
        tag = path.name
    elif ".onnx" in path.suffixes:
        tag = path.name.partition(".onnx")[0]
    folder = path.parent if path.suffix in (*_FILES, ".md") else path
    return HubName(
        parts["repository"],
        None if tag == "latest" else tag,  # which is Ollama's word for the default
        None if revision == "main" else revision,
        "/".join(folder.parts),
    )


def hub_name(source: str | os.PathLike[str], what: str = "model") -> HubName | None:
    """None for a path that exists."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise JaxirError(f"the {what} must be a path or a hub name, not {source!r}")
    path = Path(source).expanduser()
    if os.path.exists(path):  # noqa: PTH110  # which, unlike Path's, does not raise for a name too long
        return None
    if isinstance(source, str) and (name := parse_hub_name(source)):
        return name
    if "://" in os.fspath(source):
        raise JaxirError(f"{source} is not the address of a model, or of its file, on the Hugging Face hub")
    raise JaxirError(f"there is no file or folder {path}")
