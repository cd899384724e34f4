"""BERT, and the encoders that differ from it only in their names and where their positions start."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxir.convert.embedding_recipe import Pooling
from jaxir.errors import JaxirError
from jaxir.media.embedding.embedder import Ids, Lengths
from jaxir.media.encoder import AttentionNames, Blocks, Encoder, FeedForwardNames
from jaxir.media.layers import LayerNorm
from jaxir.media.weights import Weights
from jaxir.ops.backend import XLA


class Names(NamedTuple):
    tokens: str
    positions: str
    types: str | None
    norm: str
    layer: str
    attention: AttentionNames
    feed_forward: FeedForwardNames


class Bert(nnx.Module):
    def __init__(self, weights: Weights, names: Names, blocks: Blocks, first_position: int) -> None:
        def rows(name: str, least: int = 1) -> int:
            if (count := (*weights.shape(name), 0)[0]) < least:
                raise JaxirError(f"tensor {name!r} in {weights.path} has {count} rows, and needs {least}")
            return count

        width = blocks.width
        untiled = replace(weights, backend=XLA)  # its rows are looked up, and never multiplied
        self.tokens = nnx.Param(untiled.matrices(names.tokens, rows(names.tokens), width))
        positions = weights.array(names.positions, rows(names.positions, first_position + 1), width)
        if names.types:  # every token is of the first type
            positions += weights.array(names.types, rows(names.types), width)[0]
        self.positions = nnx.Param(jax.device_put(positions[first_position:]))
        self.norm = LayerNorm(weights, names.norm, width, blocks.eps)
        self.encoder = Encoder(weights, names.layer, names.attention, names.feed_forward, blocks)

    def __call__(
        self, ids: Int[Array, "batch rows"], lengths: Int[Array, " batch"]
    ) -> Float[Array, "batch rows width"]:
        tokens = self.tokens.get_value().rows(0, ids.ravel()).reshape(*ids.shape, -1)
        positions = jnp.take(self.positions[...], jnp.arange(ids.shape[1]), axis=0, mode="clip")
        return self.encoder(self.norm(tokens + positions[None]), lengths)


class BertNetwork:
    pooling: Pooling = "mean"

    def __init__(self, bert: Bert) -> None:
        _, self.vocab, self.width = bert.tokens.get_value().shape
        self.positions = len(bert.positions[...])
        self._flat = jax.tree.flatten(bert)[::-1]  # once, as walking the modules would slow a short text

    def states(self, ids: Ids, lengths: Lengths) -> Float[Array, "batch rows width"]:
        return _states(*self._flat, ids, lengths)

    def compile(self, ids: Ids, lengths: Lengths) -> None:
        _states.lower(*self._flat, ids, lengths).compile()


@partial(jax.jit, static_argnames="structure")
def _states(
    structure: Any, leaves: list[Array], ids: Int[Array, "batch rows"], lengths: Int[Array, " batch"]
) -> Float[Array, "batch rows width"]:
    return jax.tree.unflatten(structure, leaves)(ids, lengths)
