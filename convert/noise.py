"""Random matrices that are made on the device, for timing a model that has no file."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import Sharding
from jaxtyping import Array, UInt8

from jaxir.convert.checkpoint import Tensor
from jaxir.ops.formats import Format
from jaxir.ops.packed import TILE, Planar, Tiled


@dataclass(frozen=True)
class Noise(Tensor):
    """A Q8_0 matrix whose values do not matter."""


def random_part(
    format: Format, members: int, shape: tuple[int, int, int], tiled: bool, sharding: Sharding | None
) -> Planar | Tiled:
    """In Q8_0 or BF16, and small enough to keep activations finite. Members are copies of one another."""
    choices, rows, columns = shape
    blocks, reach = -(-columns // format.block), columns**-0.5

    def field(name: str, *shape: int) -> Array:
        if name == "scale":
            return jnp.full(shape, reach / 128, jnp.float16)
        codes = _scrambled_bytes(shape)
        if name == "low":
            return codes
        return ((codes.astype(jnp.float32) / 128 - 1) * reach).astype(jnp.bfloat16).view(jnp.uint16)

    def make() -> Planar | Tiled:
        part: Planar | Tiled
        sizes = {name: spec.size for name, spec in format.fields.items()}
        if tiled:
            fields = [field(name, choices, -(-rows // TILE), blocks, TILE * n) for name, n in sizes.items()]
            part = Tiled(jnp.concatenate([each.view(jnp.uint8) for each in fields], -1), format)
        else:
            part = Planar({name: field(name, choices, rows, blocks * n) for name, n in sizes.items()}, format)
        return jax.tree.map(lambda array: jnp.broadcast_to(array, (members, *array.shape)), part)

    return jax.jit(make, out_shardings=sharding)()


def _scrambled_bytes(shape: tuple[int, ...]) -> UInt8[Array, "*shape"]:
    """A hash of each byte's place. `jax.random.bits` takes 16 bytes of working memory for each."""
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for _ in range(3):
        bits = (bits ^ bits >> 16) * jnp.uint32(0x9E3779B1)
    return (bits >> 24).astype(jnp.uint8)
