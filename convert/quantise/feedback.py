"""Rounds a matrix a group of columns at a time, each making up for the errors before it (GPTQ, LDLQ)."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType as Storage
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Float, Int

from jaxir.convert.quantise.damping import damping_of, typical
from jaxir.convert.quantise.encoding import Blocks, encode
from jaxir.convert.quantise.grids import Codes, Grid, Scaling, grid_of
from jaxir.convert.quantise.matrices import Matrix
from jaxir.convert.quantise.moments import Moments
from jaxir.convert.quantise.plain import round_plainly
from jaxir.convert.quantise.search import Metric, block_units, search
from jaxir.convert.quantise.stages import Bands, round_in_stages
from jaxir.ops.formats import FORMATS, RUN

_BATCH_COLUMNS = 256
_STEP = 0.7  # of the way to the fitted matrix: on other text, the rest does more harm than good
_times = partial(jnp.matmul, precision="highest")


class Factored(NamedTuple):
    """The damped second moment, with its columns in `order`, is `upper @ upper.T`."""

    order: Int[Array, " columns"]
    upper: Float[Array, "columns columns"]


def round_with_feedback(
    matrix: Matrix, storage: Storage, moments: Moments, bands: Bands | None = None
) -> Blocks:
    """With `moments.cross`, towards the matrix that gives the wanted outputs from its new inputs.

    With `bands`, its rows make up for each other's errors too.
    """
    if not jnp.trace(moments.second) > 0:
        return round_plainly(matrix, storage)
    grid = grid_of(FORMATS[storage.name])
    factored = _factor(moments.second, damping_of(matrix, moments), grid.group, grid.vector == 1)
    feedback = _feedback(factored.upper, grid.group)
    if moments.cross is not None:
        matrix = _fitted(matrix, moments, factored)
    rounded = partial(_round_rows, grid, factored.order, feedback)
    if bands is None:
        return rounded(matrix)
    return round_in_stages(matrix, storage, rounded, bands, moments.rows)


def _round_rows(
    grid: Grid, order: Int[Array, " columns"], feedback: tuple[Array, Metric], matrix: Matrix
) -> Blocks:
    def rounded(_: slice, values: Float[np.ndarray, "rows columns"]) -> Blocks:
        x = np.pad(values, ((0, size - len(values)), (0, 0))).T
        return encode(grid, *jax.device_get(_round(grid, x, order, *feedback)))[: len(values)]

    size = matrix.even_step(256 if jax.default_backend() == "cpu" else 8192)
    return matrix.map(rounded, size)


def _fitted(matrix: Matrix, moments: Moments, factored: Factored) -> Matrix:
    def fitted(rows: slice, values: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows columns"]:
        x, wanted = (np.pad(a, ((0, 0), (0, size - len(values)))) for a in (values.T, cross[:, rows]))
        return np.asarray(_corrected(x, moments.second, wanted, factored)).T[: len(values)]

    cross, size = np.asarray(moments.cross), matrix.even_step(2048)
    return matrix.holding(matrix.map(fitted, size))


def importance_after_feedback(matrix: Matrix, moments: Moments) -> Float[np.ndarray, " columns"]:
    """What a unit of squared error costs in each column, once the later ones have made up for it."""
    if not jnp.trace(moments.second) > 0:
        return np.zeros(len(moments.second), np.float32)
    order, upper = _factor(moments.second, damping_of(matrix, moments), RUN, True)
    return np.square(jnp.diagonal(upper))[np.argsort(order)]


@partial(jax.jit, static_argnums=(2, 3))
def _factor(
    second: Float[Array, "columns columns"],
    damping: Float[Array, "columns columns"],
    group: int,
    reorder: bool,
) -> Factored:
    """The columns that matter most go first, while most are left to make up for them. Groups stay whole."""
    diagonal = jnp.diagonal(second)
    groups = diagonal.reshape(-1, group)
    within = jnp.argsort(-groups, 1) if reorder else jnp.indices(groups.shape)[1]
    ranked = jnp.argsort(-jnp.log(groups + typical(diagonal)).sum(1))
    order = (ranked[:, None] * group + within[ranked]).ravel()
    backwards = (second + damping)[order[::-1]][:, order[::-1]]
    return Factored(order, jnp.linalg.cholesky(backwards, symmetrize_input=False)[::-1, ::-1])


@partial(jax.jit, static_argnums=1)
def _feedback(
    upper: Float[Array, "columns columns"], group: int
) -> tuple[Float[Array, "groups group columns"], Metric]:
    """How much of every earlier error each group should make up for, and the metric within it."""
    diagonal, count = jnp.diagonal(upper), len(upper) // group
    lower = (upper.T / diagonal[:, None]).reshape(count, group, -1)
    own = lower.reshape(count, group, count, group)[jnp.arange(count), :, jnp.arange(count)]
    importance = jnp.square(diagonal / diagonal.max()).reshape(count, group, 1)
    return solve_triangular(own, lower, lower=True), Metric(importance, jnp.tril(own, -1))


@jax.jit
def _corrected(
    x: Float[Array, "columns rows"],
    second: Float[Array, "columns columns"],
    cross: Float[Array, "columns rows"],
    factored: Factored,
) -> Float[Array, "columns rows"]:
    """By ridge regression towards the weights as they are."""
    order, upper = factored
    change = cho_solve((upper[::-1, ::-1], True), (cross - _times(second, x))[order[::-1]])
    return x + _STEP * change[jnp.argsort(order[::-1])]


@partial(jax.jit, static_argnums=0)
def _round(
    grid: Grid,
    x: Float[Array, "columns rows"],
    order: Int[Array, " columns"],
    shares: Float[Array, "groups group columns"],
    metrics: Metric,
) -> tuple[Codes, Scaling, Scaling]:
    """The arguments of `encode`."""
    units, groups = block_units(grid, x), order[:: grid.group] // grid.group
    batch = max(n for n in range(1, _BATCH_COLUMNS // grid.group + 1) if len(groups) % n == 0)
    width = batch * grid.group

    def round_group(errors: Array, operands: tuple) -> tuple[Array, tuple[Codes, Scaling]]:
        start, own, wanted, share, metric, unit = operands
        codes, scaling, values = search(grid, wanted + _times(share, errors), metric, unit)
        return jax.lax.dynamic_update_slice_in_dim(errors, own - values, start, 0), (codes, scaling)

    def round_batch(errors: Array, operands: tuple) -> tuple[Array, tuple[Codes, Scaling]]:
        """The errors of earlier batches reach all its groups in one product, which is faster than many."""
        start, own, share, metric, unit = operands
        wanted = own + _times(share.reshape(width, -1), errors).reshape(own.shape)
        within = jax.lax.dynamic_slice_in_dim(share, start, width, 2)
        operands = jnp.arange(0, width, grid.group), own, wanted, within, metric, unit
        new, found = jax.lax.scan(round_group, jnp.zeros_like(errors[:width]), operands)
        return jax.lax.dynamic_update_slice_in_dim(errors, new, start, 0), found

    by_group = (
        x[order].reshape(len(groups), grid.group, -1),
        shares,
        metrics,
        jax.tree.map(lambda a: a[groups], units),
    )
    batches = jax.tree.map(lambda a: a.reshape(-1, batch, *a.shape[1:]), by_group)
    found = jax.lax.scan(round_batch, jnp.zeros_like(x), (jnp.arange(0, len(x), width), *batches))[1]
    codes, scaling = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), found)
    scaling = jax.tree.map(lambda a: a[jnp.argsort(groups)], scaling)
    return jax.tree.map(jnp.transpose, (codes.reshape(x.shape)[jnp.argsort(order)], scaling, units))
