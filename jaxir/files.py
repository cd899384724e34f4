"""Reads text as people save it, and writes a file, or a line of one, whole or not at all."""

import fcntl
import io
import json
import os
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TextIO

from jaxir.errors import JaxirError

MAX_DEPTH = 200
_SECONDS_BETWEEN_SYNCS = 5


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


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse, before any work, to write over a folder or over an input, by whatever name or link.

    The input `-` is the file, if any, that standard input comes from.
    """
    taken = {}
    for path in filter(None, outputs):
        try:
            if (target := path.resolve()).is_dir():
                raise JaxirError(f"cannot write {path}: it is a folder")
            if target.exists():
                taken[_identity(target)] = path
        except (OSError, RuntimeError, ValueError) as error:  # the second is for a loop of links
            raise JaxirError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None
    for source in filter(None, inputs) if taken else ():
        with suppress(OSError, ValueError):
            if clash := taken.get(_identity(0 if str(source) == "-" else source)):
                raise JaxirError(
                    f"cannot write {clash}: it is the input {source}; give the output another name"
                )


def _identity(file: Path | int) -> tuple[int, int]:
    status = os.stat(file)  # noqa: PTH116
    return status.st_dev, status.st_ino


def as_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise JaxirError(f"{name} must be text or a pathlib.Path, not {type(value).__name__}")
    return Path(value)


class Journal:
    """A file that grows by lines, and that one process holds at a time. A kill may cut its last line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._synced = time.monotonic()

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_file():
            raise JaxirError(f"cannot write {self.path}: it is not a plain file")
        with self._writing():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._was_there = self.path.exists()
            self._file = self.path.open("ab", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise JaxirError(f"another process is writing {self.path}") from None
        except OSError:  # some network file systems have no locks
            pass
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            if not self._was_there and not os.fstat(self._file.fileno()).st_size:
                self.path.unlink(missing_ok=True)

    def append(self, line: bytes) -> None:
        with self._writing():
            while line:
                line = line[self._file.write(line) :]
        if time.monotonic() > self._synced + _SECONDS_BETWEEN_SYNCS:
            self.sync()

    def truncate(self, size: int) -> None:
        with self._writing():
            if size != os.fstat(self._file.fileno()).st_size:
                self._file.truncate(size)
                self.sync()

    def sync(self) -> None:
        with self._writing():
            os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise JaxirError(f"cannot write {self.path}: {error.strerror or error}") from None


def whole_lines(path: Path) -> Iterator[bytes]:
    """A journal's lines, up to where a kill cut one short or a loss of power left zeros."""
    with path.open("rb") as file:
        for line in file:
            if not line.endswith(b"\n") or b"\0" in line:
                return
            yield line


@contextmanager
def open_text(path: Path, name: str, errors: str = "strict") -> Iterator[TextIO]:
    try:
        with path.open("rb") as file, _as_text(file, name, errors) as text:
            yield text
    except OSError as error:
        raise JaxirError(f"cannot read {name}: {error.strerror}") from None


def read_text(path: Path) -> str:
    with open_text(path, str(path)) as text:
        return text.read()


def decode_text(data: bytes, name: str) -> str:
    with _as_text(io.BufferedReader(io.BytesIO(data)), name, "strict") as text:
        return text.read()


@contextmanager
def _as_text(file: "io.BufferedReader[Any]", name: str, errors: str) -> Iterator[TextIO]:
    """Text as editors save it: UTF-8 or UTF-16, with any byte order mark and any line ending."""
    try:
        with io.TextIOWrapper(file, json.detect_encoding(file.peek()), errors) as text:
            yield text
    except UnicodeDecodeError:
        raise JaxirError(f"{name} is not valid UTF-8 or UTF-16; save it as UTF-8") from None


def too_deep(value: Any) -> bool:
    """Whether parsed JSON is nested more than `MAX_DEPTH` deep."""
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = [each for each in level if isinstance(each, dict | list)]
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
        if not level:
            return False
    return True
