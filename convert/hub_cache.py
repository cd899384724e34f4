"""Hub models that were converted and kept, and what each remembers of the conversions that it replaced."""

import hashlib
import json
import warnings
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

CONVERTER = 3
"""Raise it when a folder comes to convert to other contents. What was kept is then made again."""


def conversion(name: HubName, tag: str, converter: int = CONVERTER) -> Path:
    model = name.repository.replace("/", "--")
    if name.revision or name.folder:
        model += "@" + hashlib.sha256(ascii((name.revision, name.folder)).encode()).hexdigest()[:16]
    version = f".v{converter}" if converter > 1 else ""
    return host.cache_folder() / "models" / f"{model}.{tag.upper()}{version}.gguf"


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
