"""Finds the scaling and the codes with which groups of weights lose least."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxir.convert.quantise.grids import Codes, Grid, Scaling, Weights, inverse


class Metric(NamedTuple):
    """A group's loss is the sum of `importance * (error + feedback @ error) ** 2`."""

    importance: Float[Array, "size #groups"]
    feedback: Float[Array, "size size"] | None = None
    """Below the diagonal: how much of each earlier weight's error a weight should make up for."""

    def whiten(self, x: Float[Array, "size groups"]) -> Float[Array, "size groups"]:
        mixed = x if self.feedback is None else x + jnp.matmul(self.feedback, x, precision="highest")
        return jnp.sqrt(self.importance) * mixed


class Rounded(NamedTuple):
    codes: Codes
    scaling: Scaling
    values: Weights


def block_units(grid: Grid, x: Float[Array, "columns rows"]) -> Scaling:
    """For each group, as [groups, rows], the scaling of its block. It is settled before any code is."""
    shape = len(x) // grid.group, x.shape[1]
    if not grid.factors:
        return Scaling(jnp.zeros(shape), jnp.zeros(shape))
    groups = x.reshape(-1, grid.format.block // grid.group, grid.group, x.shape[1]).transpose(2, 1, 0, 3)
    units = grid.units(jax.tree.map(lambda a: a[0], grid.guesses(groups, many=False)))
    return jax.tree.map(lambda a: a.repeat(groups.shape[1], 0), units)


def search(grid: Grid, x: Float[Array, "size groups"], metric: Metric, units: Scaling) -> Rounded:
    """Each guess is rounded in full, feedback included, since a scale suits only the values that it meets."""
    guesses = grid.stored(grid.guesses(x), jax.tree.map(lambda a: a[None], units))
    best = _round(grid, x, metric, guesses)[0].argmin(0, keepdims=True)
    scaling = jax.tree.map(lambda a: jnp.take_along_axis(a, best, 0), guesses)
    codes, levels = (a.reshape(x.shape) for a in _round(grid, x, metric, scaling)[1])

    def values(scaling: Scaling) -> Weights:
        return scaling.scale * levels + scaling.base

    def loss(scaling: Scaling) -> Float[Array, "1 groups"]:
        return jnp.square(metric.whiten(x - values(scaling))).sum(0, keepdims=True)

    fitted = grid.stored(_fit(grid, x, levels, metric), jax.tree.map(lambda a: a[None], units))
    better = (loss(fitted) < loss(scaling)) & (jnp.signbit(fitted.scale) == jnp.signbit(scaling.scale))
    scaling = jax.tree.map(lambda new, old: jnp.where(better, new, old), fitted, scaling)
    return Rounded(codes, jax.tree.map(lambda a: a[0], scaling), values(scaling))


def _round(
    grid: Grid, x: Float[Array, "size groups"], metric: Metric, scaling: Scaling
) -> tuple[Float[Array, "guesses groups"], tuple[Codes, Weights]]:
    """The loss under each scaling, and its codes and levels, as [vectors, vector, guesses, groups]."""
    shape, feedback = scaling.scale.shape, metric.feedback

    def step(carry: tuple[Array, Array], vector: tuple[Array, ...]) -> tuple[tuple[Array, Array], tuple]:
        (loss, errors), (start, own, importance) = carry, vector
        wanted = own
        if feedback is not None:
            shares = jax.lax.dynamic_slice_in_dim(feedback, start, grid.vector)
            wanted += jnp.tensordot(shares, errors, 1, precision="highest")
        codes, levels = grid.nearest(wanted, importance, scaling)
        values = scaling.scale[None] * levels + scaling.base[None]
        left = wanted - values
        if feedback is not None:
            errors = jax.lax.dynamic_update_slice_in_dim(errors, own - values, start, 0)
            if grid.vector > 1:
                within = jax.lax.dynamic_slice_in_dim(shares, start, grid.vector, 1)
                left += jnp.tensordot(within, own - values, 1, precision="highest")
        return (loss + (importance * left * left).sum(0), errors), (codes, levels)

    vectors = (a.reshape(-1, grid.vector, 1, a.shape[1]) for a in (x, metric.importance))
    start = jnp.zeros(shape), jnp.zeros((0 if feedback is None else len(x), *shape))
    (loss, _), rounded = jax.lax.scan(step, start, (jnp.arange(0, len(x), grid.vector), *vectors))
    return loss, rounded


def _fit(grid: Grid, x: Weights, levels: Weights, metric: Metric) -> Scaling:
    """By least squares, for these levels."""

    def dot(a: Weights, b: Weights) -> Float[Array, "1 groups"]:
        return (a * b).sum(0, keepdims=True)

    x, levels, ones = map(metric.whiten, (x, levels, jnp.full(x.shape, float(grid.format.has_base))))
    along = inverse(dot(ones, ones))
    across = levels - ones * dot(ones, levels) * along
    scale = dot(across, x) * inverse(dot(across, across))
    return Scaling(scale, dot(ones, x - scale * levels) * along)
