"""The transformer encoder that text, speech and images share, and the parts that decoders borrow from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxir.errors import JaxirError
from jaxir.media.layers import ACTIVATIONS, LayerNorm, Linear
from jaxir.media.weights import Weights
from jaxir.ops.full_attention import Memory, full_attention, memorise
from jaxir.ops.packed import Index

Rows = Float[Array, "batch rows width"]
Heads = Float[Array, "batch rows heads dim"]
Live = Bool[Array, "batch rows"]


@dataclass(frozen=True)
class Blocks:
    """What a model's settings say of its layers."""

    layers: int
    width: int
    heads: int
    hidden: int
    activation: str
    eps: float
    norm_first: bool
    """Whether a norm comes before each part, and not after its sum with the residual."""

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            known = ", ".join(ACTIVATIONS)
            raise JaxirError(f"the activation {self.activation!r} is not supported; these are: {known}")
        if self.width % self.heads:
            raise JaxirError(f"a width of {self.width} cannot be divided among {self.heads} heads")


class AttentionNames(NamedTuple):
    query: str
    key: str
    value: str
    output: str
    norm: str


class FeedForwardNames(NamedTuple):
    up: str
    down: str
    norm: str


class Residual(nnx.Module):
    """A part's norm, on whichever side of it the model has that."""

    def __init__(self, weights: Weights, name: str, blocks: Blocks) -> None:
        self.norm = LayerNorm(weights, name, blocks.width, blocks.eps)
        self.norm_first = blocks.norm_first

    def __call__(self, x: Rows, layer: Index, part: Callable[[Rows], Rows]) -> Rows:
        return x + part(self.norm(x, layer)) if self.norm_first else self.norm(x + part(x), layer)


class Attention(nnx.Module):
    """`marks` are positions that are added to what queries and keys are made from, but not values."""

    def __init__(self, weights: Weights, names: AttentionNames, blocks: Blocks) -> None:
        self.backend, self.heads = weights.backend, blocks.heads
        self.query, self.key, self.value, self.output = (
            Linear(weights, name, blocks.width, blocks.width) for name in names[:4]
        )
        self.residual = Residual(weights, names.norm, blocks)

    def __call__(
        self, x: Rows, live: Live, layer: Index, marks: Rows | None = None, memory: Memory | None = None
    ) -> Rows:
        """Attend to this layer of `memory`, or without one to the live rows, which must come first."""

        def part(x: Rows) -> Rows:
            q = self.split(self.query(x if marks is None else x + marks, layer, live))
            if memory is None:
                k, v = self.keys_and_values(x, live, layer, marks)
                own = memorise(k[None], v[None], live.sum(1, dtype=jnp.int32))
                seen = full_attention(q, live, own, 0, self.backend)
            else:
                seen = full_attention(q, live, memory, layer, self.backend)
            return self.output(seen.reshape(x.shape), layer, live)

        return self.residual(x, layer, part)

    def remember(
        self,
        x: Rows,
        lengths: Int[Array, " batch"] | None,
        layers: int,
        marks: Rows | None = None,
        format: str = "f32",
    ) -> Memory:
        """An encoder's rows, as every layer of a decoder attends to them."""
        live = live_rows(x, lengths)
        k, v = jax.lax.map(lambda layer: self.keys_and_values(x, live, layer, marks), jnp.arange(layers))
        return memorise(k, v, live.sum(1, dtype=jnp.int32), format)

    def keys_and_values(
        self, x: Rows, live: Live, layer: Index, marks: Rows | None = None
    ) -> tuple[Heads, Heads]:
        k = self.key(x if marks is None else x + marks, layer, live)
        return self.split(k), self.split(self.value(x, layer, live))

    def split(self, x: Rows) -> Heads:
        return x.reshape(*x.shape[:2], self.heads, -1)


class FeedForward(nnx.Module):
    def __init__(self, weights: Weights, names: FeedForwardNames, blocks: Blocks) -> None:
        self.activation = blocks.activation
        self.up = Linear(weights, names.up, blocks.width, blocks.hidden)
        self.down = Linear(weights, names.down, blocks.hidden, blocks.width)
        self.residual = Residual(weights, names.norm, blocks)

    def __call__(self, x: Rows, live: Live, layer: Index) -> Rows:
        activation = ACTIVATIONS[self.activation]
        return self.residual(x, layer, lambda x: self.down(activation(self.up(x, layer, live)), layer, live))


class Encoder(nnx.Module):
    def __init__(
        self,
        weights: Weights,
        pattern: str,
        attention: AttentionNames,
        feed_forward: FeedForwardNames,
        blocks: Blocks,
    ) -> None:
        """`pattern` is the prefix of a layer's names, with `{}` for its number."""
        layers = weights.layers(pattern, blocks.layers)
        self.layers = blocks.layers
        self.attention = Attention(layers, attention, blocks)
        self.feed_forward = FeedForward(layers, feed_forward, blocks)

    def __call__(
        self, x: Rows, lengths: Int[Array, " batch"] | None = None, marks: Rows | None = None
    ) -> Rows:
        """Rows past a sequence's length are padding. They change no others, and give nonsense."""
        live = live_rows(x, lengths)

        def block(layer: Index, x: Rows) -> Rows:
            return self.feed_forward(self.attention(x, live, layer, marks), live, layer)

        return jax.lax.fori_loop(0, self.layers, block, x)


def live_rows(x: Rows, lengths: Int[Array, " batch"] | None) -> Live:
    if lengths is None:
        return jnp.ones(x.shape[:2], bool)
    return jnp.arange(x.shape[1], dtype=jnp.int32)[None] < lengths[:, None]
