"""Low-rank terms beside packed matrices. Each row takes its own from a bank of adapters."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from jaxir.ops.backend import Backend
from jaxir.ops.formats import widen
from jaxir.ops.packed import Index


class Factors(NamedTuple):
    """An adapter adds `b.T @ a` to each matrix of a stack. They are f32, or the bits of bf16."""

    a: Shaped[Array, "adapters members choices rank columns"]
    b: Shaped[Array, "adapters members choices rank outputs"]

    def fit(self, choices: int, outputs: int, columns: int) -> bool:
        leading = (*self.a.shape[:2], choices, self.a.shape[3])
        shapes = (*leading, columns), (*leading, outputs)
        return (self.a.shape, self.b.shape) == shapes and self.a.dtype == self.b.dtype


class Adapted(NamedTuple):
    """The low-rank terms of one call."""

    factors: tuple[Factors | None, ...]
    """For each stack."""
    adapter: Int[Array, " rows"]
    """Negative for a row that takes none."""


def low_rank_product(
    x: Float[Array, "rows columns"],
    factors: Factors,
    member: Index,
    choice: Int[Array, " rows"],
    adapter: Int[Array, " rows"],
    backend: Backend,
) -> Float[Array, "rows outputs"]:
    """What each row's adapter adds to `linear`."""
    adapters, _, choices, rank, _ = factors.a.shape
    live, count = ((choice >= 0) & (adapter >= 0))[:, None], adapters * choices
    if count > len(x):  # so it costs less to fetch each row's factors than to multiply by all
        a, b = (widen(each[adapter, member, choice]) for each in factors)
        return jnp.where(live, backend.einsum("rk,rko->ro", backend.einsum("ri,rki->rk", x, a), b), 0)
    a, b = (widen(each[:, member]).reshape(count * rank, -1) for each in factors)
    own = live & ((adapter * choices + choice)[:, None] == jnp.arange(count * rank)[None] // rank)
    inner = jnp.where(own, backend.einsum("ri,ki->rk", x, a), 0)
    return jnp.where(live, backend.einsum("rk,ko->ro", inner, b), 0)


def low_rank_rows(
    factors: Factors, member: Index, ids: Int[Array, " rows"], adapter: Int[Array, " rows"]
) -> Float[Array, "rows columns"]:
    """What each row's adapter adds to `Stack.rows`. The sum is in order, so no batch changes its bits."""
    weights = widen(factors.b[adapter, member, 0, :, jnp.clip(ids, 0, factors.b.shape[4] - 1)])

    def add(k: Index, total: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
        return total + weights[:, k, None] * widen(factors.a[adapter, member, 0, k])

    zeros = jnp.zeros((len(ids), factors.a.shape[4]), jnp.float32)
    return jnp.where(adapter[:, None] >= 0, jax.lax.fori_loop(0, weights.shape[1], add, zeros), 0)
