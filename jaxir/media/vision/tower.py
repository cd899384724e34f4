"""A SigLIP encoder, and the connector that folds its patches into fewer, wider embeddings."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, UInt8

from jaxir.errors import JaxirError
from jaxir.media.encoder import AttentionNames, Blocks, Encoder, FeedForwardNames
from jaxir.media.layers import LayerNorm, Linear
from jaxir.media.weights import Weights


class Names(NamedTuple):
    patches: str
    positions: str
    layer: str
    attention: AttentionNames
    feed_forward: FeedForwardNames
    norm: str
    projection: str


@dataclass(frozen=True)
class Patching:
    side: int
    patch: int
    fold: int
    """A square of this many patches a side becomes one embedding."""
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def __post_init__(self) -> None:
        if self.side % (self.patch * self.fold):
            raise JaxirError(
                f"a tile of {self.side} pixels is not made of squares of {self.patch * self.fold}"
            )
        if len(self.mean) != 3 or len(self.deviation) != 3 or not all(self.deviation):
            raise JaxirError("the image's mean and deviation must be three numbers, and no deviation 0")

    @property
    def tokens(self) -> int:
        return (self.side // self.patch // self.fold) ** 2


class Tower(nnx.Module):
    def __init__(self, weights: Weights, names: Names, blocks: Blocks, patching: Patching) -> None:
        self.patching = patching
        self.outputs = weights.shape(f"{names.projection}.weight")[0]
        count = (patching.side // patching.patch) ** 2
        self.patches = Linear(weights, names.patches, 3 * patching.patch**2, blocks.width)
        self.positions = nnx.Param(jnp.asarray(weights.array(names.positions, count, blocks.width)))
        self.encoder = Encoder(weights, names.layer, names.attention, names.feed_forward, blocks)
        self.norm = LayerNorm(weights, names.norm, blocks.width, blocks.eps)
        self.projection = Linear(weights, names.projection, blocks.width * patching.fold**2, self.outputs)

    def __call__(self, tile: UInt8[Array, "side side 3"]) -> Float[Array, "tokens outputs"]:
        patching = self.patching
        mean, deviation = jnp.array([patching.mean, patching.deviation], jnp.float32)[:, None, None]
        pixels = (tile.astype(jnp.float32) / 255 - mean) / deviation
        patches = _squares(pixels, patching.patch).mT  # a convolution's weights have the channel first
        x = self.patches(patches.reshape(len(patches), -1)) + self.positions[...]
        x = self.norm(self.encoder(x[None]))
        across = patching.side // patching.patch
        return self.projection(
            _squares(x.reshape(across, across, -1), patching.fold).reshape(patching.tokens, -1)
        )


@jax.jit
def encode_tile(tower: Tower, tile: UInt8[Array, "side side 3"]) -> Float[Array, "tokens outputs"]:
    return tower(tile)


def _squares(x: Float[Array, "side side channels"], size: int) -> Float[Array, "squares cells channels"]:
    across = len(x) // size
    return x.reshape(across, size, across, size, -1).swapaxes(1, 2).reshape(across**2, size**2, -1)
