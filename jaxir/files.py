"""Reads text as people save it, and writes a file whole or not at all."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxir.errors import JaxirError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path to write to, which takes the place of `path` if the block succeeds."""
    if path.is_dir():
        raise JaxirError(f"cannot write {path}: it is a folder")
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise JaxirError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise JaxirError(f"cannot read {path}: {error.strerror}") from None


def decode_text(data: bytes, name: str) -> str:
    """Text as editors save it: with any byte order mark and any line ending."""
    try:
        text = data.decode(json.detect_encoding(data))  # which knows the marks, and UTF-16 without one
    except UnicodeDecodeError as error:
        raise JaxirError(f"{name} is not UTF-8 or UTF-16 (byte {error.start:,}); save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
