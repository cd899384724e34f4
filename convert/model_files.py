"""The files that a model is read from, which nothing that jaxir writes may replace."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxir import host
from jaxir.convert.orbax_reader import is_orbax

_IN_FOLDER = (
    *("*.safetensors", "*.index.json", "*.onnx", "*.onnx.json", "*config*.json", "modules.json"),
    *("*token*.json", "*.model", "vocab.json", "*vocab*.txt", "merges.txt", "*.jinja", "chat_template.json"),
)


def paths_among(*sources: Any) -> list[Path]:
    """Those that are given as text or as a path, made independent of the working folder."""
    named = [each for each in sources if isinstance(each, str | os.PathLike)]
    return [Path(os.path.expanduser(each)).absolute() for each in named]  # noqa: PTH111  # Path's may raise


def model_files(*sources: Any) -> Iterator[Path]:
    """Of whatever `load` takes as a model, a draft, an encoder or a document. Some may not exist.

    A folder may hold other files too, such as an earlier conversion, and those are not among them.
    """
    for path in paths_among(*sources):
        if not os.path.exists(path):  # noqa: PTH110  # which, unlike Path's, does not raise for a name too long
            yield from _downloads()
        elif not path.is_dir():
            yield from _with_companions(path)
        elif is_orbax(path):
            yield from path.rglob("*")
        else:
            for name in _IN_FOLDER:
                yield from (*path.glob(name), *path.glob(f"*/{name}"))


def _with_companions(file: Path) -> Iterator[Path]:
    """Its other parts, its document, image encoder and MTP layer, or the other half of a voice."""
    yield from file.parent.glob(re.sub(r"-\d{5}-of-", "-*-of-", glob.escape(file.name)))
    yield from (*file.parent.glob("*mmproj*.gguf"), *file.parent.glob("[mM][tT][pP]-*.gguf"))
    yield from (file, file.with_suffix(".ir.json"))
    if file.name.endswith((".onnx", ".onnx.json")):
        yield file.with_suffix("") if file.suffix == ".json" else Path(f"{file}.json")


def _downloads() -> Iterator[Path]:
    from huggingface_hub import constants

    yield from Path(constants.HF_HUB_CACHE).glob("models--*/snapshots/**/*")
    yield from (host.cache_folder() / "models").glob("*")
