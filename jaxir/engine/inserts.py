"""Runs of a prompt that are given as embeddings, and not as ids."""

import hashlib
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Int

from jaxir.trace.state import Embedded

Vectors = Float32[np.ndarray, "count width"]

_SALT = secrets.token_bytes(16)  # so that nobody can search for an image that begins with another's key


class Embeddings:
    """They are computed when prefill reaches them, and so never if the prefix cache has their rows."""

    def __init__(self, count: int, identity: bytes, compute: Callable[[], Vectors]) -> None:
        self.count = count
        digest = hashlib.shake_128(_SALT + identity).digest(4 * count)
        self.keys: Int[np.ndarray, " count"] = np.frombuffer(digest, np.int32) | np.int32(-(2**31))
        """What the prefix cache knows their rows by. They are negative, as no id is."""
        self._source: Callable[[], Vectors] | Vectors = compute

    @staticmethod
    def of(vectors: Vectors) -> "Embeddings":
        embeddings = Embeddings(len(vectors), hashlib.sha256(vectors.data).digest(), lambda: vectors)
        embeddings.read()
        return embeddings

    @property
    def pending(self) -> bool:
        return callable(self._source)

    def read(self) -> Vectors:
        if callable(self._source):
            self._source = self._source()
        return self._source


class Insert(NamedTuple):
    start: int
    embeddings: Embeddings

    def overlap(self, span: range) -> range:
        return range(max(span.start, self.start), min(span.stop, self.start + self.embeddings.count))


def chunk_end(inserts: Sequence[Insert], span: range) -> int:
    """Computing embeddings is slow, so others get a turn, and a chance to cancel, before a second run."""
    pending = [each.start for each in inserts if each.embeddings.pending and each.overlap(span)]
    return pending[1] if len(pending) > 1 else span.stop


def embedded(lanes: Sequence[tuple[Sequence[Insert], range]], rows: int) -> Embedded | None:
    """What a program needs to run these positions of each lane, padded to `rows`. None if all are ids."""
    found = [
        (lane, span, insert, shared)
        for lane, (inserts, span) in enumerate(lanes)
        for insert in inserts
        if (shared := insert.overlap(span))
    ]
    if not found:
        return None
    vectors = np.zeros((len(lanes), rows, found[0][2].embeddings.read().shape[1]), np.float32)
    present = np.zeros((len(lanes), rows), bool)
    for lane, span, (start, embeddings), shared in found:
        places = lane, slice(shared.start - span.start, shared.stop - span.start)
        vectors[places], present[places] = embeddings.read()[shared.start - start : shared.stop - start], True
    return Embedded._make([vectors, present, np.array([span.start for _, span in lanes], np.int32)])
