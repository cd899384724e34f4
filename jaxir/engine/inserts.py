"""Runs of a prompt that are given as embeddings, and not as ids."""

import hashlib
import secrets
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Int

Vectors = Float32[np.ndarray, "count width"]

_SALT = bytearray(secrets.token_bytes(16))  # so that nobody can search for an image with another's first keys


def set_salt(salt: bytes) -> None:
    """Processes that share a mesh need the same keys, since those order the prefix cache."""
    _SALT[:] = salt


class Embeddings:
    """They are computed when prefill reaches them, and so never if the prefix cache has their rows."""

    def __init__(
        self, count: int, identity: bytes, compute: Callable[[], Vectors], slow: bool = True
    ) -> None:
        self.count = count
        digest = hashlib.shake_128(_SALT + identity).digest(4 * count)
        self.keys: Int[np.ndarray, " count"] = np.frombuffer(digest, np.int32) | np.int32(-(2**31))
        """What the prefix cache knows their rows by. They are negative, as no id is."""
        self.slow = slow
        self._source: Callable[[], Vectors] | Vectors = compute

    @staticmethod
    def of(vectors: Vectors) -> "Embeddings":
        return Embeddings(len(vectors), hashlib.sha256(vectors.data).digest(), lambda: vectors, slow=False)

    def read(self) -> Vectors:
        if callable(self._source):
            self._source = self._source()
        return self._source


class Insert(NamedTuple):
    start: int
    embeddings: Embeddings

    def overlap(self, span: range) -> range:
        return range(max(span.start, self.start), min(span.stop, self.start + self.embeddings.count))


def chunk_end(inserts: Iterable[Insert], span: range) -> int:
    """Computing embeddings is slow, so others get a turn, and a chance to cancel, before a second run."""
    starts = [each.start for each in inserts if each.embeddings.slow and each.start in span]
    return starts[1] if len(starts) > 1 else span.stop
