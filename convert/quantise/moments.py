"""The weighted second moments of what a matrix multiplies, from which the loss of any error in it follows."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

_ROWS_AT_ONCE = 2048
_BAND, _MOST_BANDS = 320, 8


class Moments(NamedTuple):
    second: Float[Array, "columns columns"]
    cross: Float[Array, "columns outputs"] | None
    """Of the inputs with the outputs that are wanted of them."""
    rows: int
    """How many were summed."""


class Sample(NamedTuple):
    """Some rows of an array."""

    array: Float[Array, "windows span width"]
    rows: Int[np.ndarray, " count"]


def moments_of(
    weights: Float[np.ndarray, " count"], inputs: Sample, outputs: Sample | None = None
) -> Moments:
    samples = [inputs, outputs] if outputs else [inputs]
    sums = [jnp.zeros((inputs.array.shape[-1], each.array.shape[-1])) for each in samples]
    size = min(max(1 << len(weights).bit_length(), 128), _ROWS_AT_ONCE)
    for start in range(0, len(weights), size):
        some = (a[start : start + size] for a in (weights, *(each.rows for each in samples)))
        padded, *rows = (np.pad(a, (0, size - len(a))) for a in some)
        sums = _add(sums, padded, [each.array for each in samples], rows)
    return Moments(sums[0] + sums[0].T, sums[1] if outputs else None, len(weights))


@partial(jax.jit, donate_argnums=0)
def _add(
    sums: list[Array], weights: Float[Array, " n"], arrays: list[Array], rows: list[Array]
) -> list[Array]:
    """The second moment is symmetric. Its bands end at the diagonal, and make it up with their transpose."""
    picked = (a.reshape(-1, a.shape[-1])[at].astype(jnp.float32) for a, at in zip(arrays, rows, strict=True))
    x, *outputs = (jnp.sqrt(weights)[:, None] * each for each in picked)
    left = jax.lax.optimization_barrier(x.T)  # XLA's CPU product is twice as fast untransposed
    width = len(left)
    edges = np.linspace(0, width, min(-(-width // _BAND), _MOST_BANDS) + 1, dtype=int)
    halved = ((left[a:b] @ x[:, :b]).at[:, a:].multiply(0.5) for a, b in pairwise(edges))
    bands = [jnp.pad(band, ((0, 0), (0, width - band.shape[1]))) for band in halved]
    products = [jnp.concatenate(bands), *(left @ each for each in outputs)]
    return [total + product for total, product in zip(sums, products, strict=True)]
