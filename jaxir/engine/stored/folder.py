"""A bounded folder of files that can be made again, each of which is checked before it is used."""

import hashlib
from contextlib import suppress
from pathlib import Path

from jaxir.errors import JaxirError
from jaxir.files import replacing

MAX_BYTES = 2**30
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class Folder:
    """Its methods are those of JAX's compilation cache. Neither raises, whatever state the disk is in."""

    def __init__(self, path: Path, max_bytes: int = MAX_BYTES) -> None:
        self._path, self._max_bytes = path, max_bytes

    def get(self, key: str) -> bytes | None:
        """What was put under this key, if it is still whole."""
        try:
            data = (self._path / key).read_bytes()
        except OSError:
            return None
        if data[:_CHECKSUM_BYTES] != _checksum(key, value := data[_CHECKSUM_BYTES:]):
            return None
        with suppress(OSError):
            (self._path / key).touch()
        return value

    def put(self, key: str, value: bytes) -> None:
        with suppress(JaxirError, OSError):
            with replacing(self._path / key) as temporary:
                temporary.write_bytes(_checksum(key, value) + value)
            self._drop_least_recently_used()

    def _drop_least_recently_used(self) -> None:
        files, total = {path: path.stat() for path in self._path.iterdir() if path.is_file()}, 0
        for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
            if (total := total + files[path].st_size) > self._max_bytes:
                path.unlink()


def _checksum(key: str, value: bytes) -> bytes:
    return hashlib.sha256(key.encode() + b"\0" + value).digest()
