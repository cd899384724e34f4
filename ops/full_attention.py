"""Attention in which every query sees the whole of a sequence: an encoder's, or across to an encoder."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxir.ops.attention import Cells, attention
from jaxir.ops.backend import Backend
from jaxir.ops.cache import PAGE, Pool
from jaxir.ops.packed import Index


class Memory(NamedTuple):
    """The keys and values of a batch of sequences. Each has an equal run of the pool's pages."""

    pool: Pool
    lengths: Int[Array, " batch"]


def memorise(
    k: Float[Array, "layers batch cells heads dim"],
    v: Float[Array, "layers batch cells heads dim"],
    lengths: Int[Array, " batch"],
    format: str = "f32",
) -> Memory:
    def paged(x: Array) -> Array:
        whole = jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % PAGE), (0, 0), (0, 0)))
        return whole.reshape(len(x), -1, PAGE, *x.shape[3:])

    return Memory(Pool.holding(paged(k), paged(v), format), lengths)


def full_attention(
    q: Float[Array, "batch rows heads dim"],
    live: Bool[Array, "batch rows"],
    memory: Memory,
    layer: Index,
    backend: Backend,
) -> Float[Array, "batch rows heads dim"]:
    """Scores are scaled by `dim ** -0.5`. A row that is not live gives zeros."""
    batch, _, heads, dim = q.shape
    table = jnp.arange(memory.pool.keys.shape[1], dtype=jnp.int32).reshape(batch, -1)
    cells = Cells.causal(jnp.arange(batch, dtype=jnp.int32), jnp.where(live, memory.lengths[:, None] - 1, -1))
    flat = q.reshape(-1, heads, dim)
    out, _ = attention(
        flat, flat[:0], flat[:0], memory.pool, layer, table, cells, dim**-0.5, None, None, backend
    )
    return out.reshape(q.shape)
