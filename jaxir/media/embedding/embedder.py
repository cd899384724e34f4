"""Pools the states that a model gives to a text's tokens into one vector."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Protocol

import numpy as np
from jaxtyping import Array, Float, Float32, Int

from jaxir.convert.checkpoint import Metadata
from jaxir.convert.embedding_recipe import Pooling, Recipe
from jaxir.errors import JaxirError
from jaxir.host import check_not_forked
from jaxir.media.embedding.batches import all_shapes, plan_batches
from jaxir.media.embedding.results import Embeddings
from jaxir.media.embedding.texts import Reader, Text, Tokens, checked_texts
from jaxir.media.outputs import check_finite
from jaxir.progress import track
from jaxir.text import Tokenizer

Ids = Int[np.ndarray, "batch rows"]
Lengths = Int[np.ndarray, " batch"]

POOLINGS: dict[str, Callable[[Float32[np.ndarray, "tokens width"]], Float32[np.ndarray, " width"]]] = {
    "mean": lambda rows: rows.mean(0),
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
    "max": lambda rows: rows.max(0),
}
_QUIET_BATCHES = 16  # so few are done before a progress bar could be read


class Network(Protocol):
    vocab: int
    width: int
    positions: int
    pooling: Pooling
    """What suits it, if neither its files nor the caller say."""

    def states(self, ids: Ids, lengths: Lengths) -> Float[Array, "batch rows width"]: ...

    def compile(self, ids: Ids, lengths: Lengths) -> None: ...


class Embedder:
    """What `jaxir.load_embedder` gives. Threads may share one."""

    dimensions: int
    max_tokens: int
    """The most in one text, with those that the model puts around it."""
    pooling: Pooling

    def __init__(self, network: Network, metadata: Metadata, recipe: Recipe) -> None:
        self.dimensions = min(network.width, recipe.dimensions or network.width)
        self.max_tokens = min(network.positions, recipe.max_tokens)
        self.pooling = recipe.pooling or network.pooling
        self._network, self._normalize = network, recipe.normalize
        self._reader = Reader(metadata, network.vocab, replace(recipe, max_tokens=self.max_tokens))

    def __repr__(self) -> str:
        return f"<Embedder of {self.dimensions} dimensions, {self.pooling} of up to {self.max_tokens} tokens>"

    @property
    def tokenizer(self) -> Tokenizer:
        return self._reader.tokenizer

    def embed(
        self, texts: Text | Iterable[Text], *, truncate: bool = False, normalize: bool | None = None
    ) -> Embeddings:
        """A vector for one text, or for each of several. A text is a string, or ids that are run as given.

        Args:
            truncate: Embed the start of a text that is past `max_tokens`, which is otherwise an error.
            normalize: Whether vectors have length 1. By default they do, unless the model says otherwise.
        """
        normalize = self._normalize if normalize is None else normalize
        for name, value in (("truncate", truncate), ("normalize", normalize)):
            if not isinstance(value, bool | np.bool_):
                raise JaxirError(f"{name} must be True or False, not {value!r}")
        read = self._read(checked_texts(texts), truncate)
        vectors = self._pooled([each.ids for each in read])
        check_finite("the model", "vectors", vectors)
        return Embeddings(
            unit_vectors(vectors) if normalize else vectors,
            tuple(len(each.ids) for each in read),
            tuple(each.truncated for each in read),
        )

    def warm(self) -> None:
        """Compile for every length now, so that no call has to."""
        check_not_forked()
        for shape in all_shapes(self.max_tokens):
            self._network.compile(*_padded([], shape))

    def _read(self, texts: list[Text], truncate: bool) -> list[Tokens]:
        return [self._reader.read(index, text, truncate) for index, text in enumerate(texts)]

    def _pooled(self, sequences: list[list[int]]) -> Float[np.ndarray, "texts dimensions"]:
        """Pooling is done here, since XLA would order its sums by the shape of the batch."""
        check_not_forked()
        vectors = np.empty((len(sequences), self.dimensions), np.float32)
        batches = list(plan_batches(list(map(len, sequences))))
        for shape, members in track(batches, "Embedding") if len(batches) > _QUIET_BATCHES else batches:
            ids, lengths = _padded([sequences[index] for index in members], shape)
            states = np.asarray(self._network.states(ids, lengths))
            for index, rows, length in zip(members, states, lengths, strict=False):
                vectors[index] = POOLINGS[self.pooling](rows[:length, : self.dimensions])
        return vectors


def unit_vectors(vectors: Float[np.ndarray, "texts dimensions"]) -> Float[np.ndarray, "texts dimensions"]:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def _padded(sequences: list[list[int]], shape: tuple[int, int]) -> tuple[Ids, Lengths]:
    ids, lengths = np.zeros(shape, np.int32), np.zeros(shape[0], np.int32)
    for row, sequence in enumerate(sequences):
        ids[row, : len(sequence)], lengths[row] = sequence, len(sequence)
    return ids, lengths
