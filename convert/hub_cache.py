"""Hub models that were converted and kept, and what each remembers of the conversions that it replaced."""

import hashlib
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from jaxir import host
from jaxir.convert.documents import plan_for
from jaxir.convert.gguf_reader import read_gguf
from jaxir.convert.gguf_writer import to_gguf
from jaxir.convert.hf_reader import read_folder
from jaxir.convert.hub_names import HubName
from jaxir.errors import JaxirError
from jaxir.text.lexicon import REPLACED_KEY, Lexicon

CONVERTER = 4
"""Raise it when a folder comes to convert to other contents. What was kept is then made again."""
_FILE = re.compile(r"(?P<model>[\w.-]+)(?P<place>@[0-9a-f]{16})?\.(?P<tag>[A-Z0-9_]+)(\.v[0-9]+)?\.gguf")


def conversion(name: HubName, tag: str, converter: int = CONVERTER) -> Path:
    model = name.repository.replace("/", "--")
    if name.revision or name.folder:
        model += "@" + hashlib.sha256(ascii((name.revision, name.folder)).encode()).hexdigest()[:16]
    version = f".v{converter}" if converter > 1 else ""
    return host.cache_folder() / "models" / f"{model}.{tag.upper()}{version}.gguf"


def conversions() -> Iterator[tuple[str, str, Path]]:
    """Each kept file, after its repository and its name. A digest there stands for a revision or a folder."""
    for path in sorted(host.cache_folder().glob("models/*.gguf")):
        if (found := _FILE.fullmatch(path.name)) and path.is_file():
            repository = found["model"].replace("--", "/")
            yield repository, f"{repository}{found['place'] or ''}:{found['tag']}", path


def older_conversions(name: HubName, tag: str) -> list[Path]:
    return [path for converter in range(1, CONVERTER) if (path := conversion(name, tag, converter)).exists()]


def convert(folder: Path, name: HubName, tag: str) -> Path:
    checkpoint, older = read_folder(folder), older_conversions(name, tag)
    replaced = [record for path in older for record in _records(path)]
    checkpoint = replace(checkpoint, metadata={**checkpoint.metadata, REPLACED_KEY: replaced})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "llama.cpp will not run")  # this copy is only for jaxir
        converted = to_gguf(checkpoint, conversion(name, tag), type=tag)
    for path in older:
        with suppress(OSError):
            path.unlink()
    return converted


def _records(path: Path) -> list[str]:
    """What jobs and sessions know this file by besides its weights, and those that it replaced in turn."""
    try:
        plan = plan_for(checkpoint := read_gguf(path))
    except JaxirError:
        return []
    own = {
        "document": plan.document.json,
        "lexicon": Lexicon(checkpoint.metadata, plan.vocab)._identity.hex(),
    }
    return [json.dumps(own), *checkpoint.metadata.get(REPLACED_KEY, ())]
