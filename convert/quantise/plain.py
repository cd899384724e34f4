"""Rounds each group of weights on its own, with or without an importance for each column."""

from functools import partial

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType as Storage
from jaxtyping import Array, Float

from jaxir.convert.quantise.encoding import Blocks, encode
from jaxir.convert.quantise.grids import Grid, Scaling, grid_of
from jaxir.convert.quantise.matrices import Matrix
from jaxir.convert.quantise.search import Metric, Rounded, block_units, search
from jaxir.ops.formats import FORMATS

# ggml defines how these are rounded, and gguf-py gives its bytes.
_DEFINED = {Storage[name] for name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", "TQ1_0", "TQ2_0")}
_GROUPS_AT_ONCE = {1: 512, 8: 64}  # by the grid's vector, so that the search stays in the processor's cache
_PIECE = 2**18


def round_plainly(
    matrix: Matrix, storage: Storage, importance: Float[np.ndarray, " columns"] | None = None
) -> Blocks:
    """`importance` is the mean square of what each column multiplies."""
    format, columns = FORMATS[storage.name], matrix.columns
    if importance is not None and not importance.any():
        importance = None
    if not format.low_bits or (importance is None and storage in _DEFINED):
        matrix = matrix._replace(finite=bool(format.low_bits))
        return matrix.map(lambda _, x: gguf.quantize(x, storage).view(np.uint8), -(-4 * _PIECE // columns))
    grid, step = grid_of(format), max(_PIECE // columns, 1)
    weights = (
        np.ones(columns, np.float32)
        if importance is None
        else np.maximum(importance / importance.max(), 1e-8)
    )

    def rounded(_: slice, x: Float[np.ndarray, "rows columns"]) -> Blocks:
        """Padded to one size, so that a type compiles once."""
        padded = (np.resize(a, x.size + -x.size % _PIECE) for a in (x, weights))
        (codes, scaling, _), units = jax.device_get(_round(grid, *padded, True))
        return encode(grid, codes, scaling, units)[: x.size // format.block].reshape(len(x), -1)

    return matrix.map(rounded, step)


def squared_errors(
    x: Float[np.ndarray, "*shape"], importance: Float[np.ndarray, "*shape"], storage: Storage
) -> Float[np.ndarray, "*shape"]:
    """Of rounding a few thousand blocks, times their importance."""
    values = _round(grid_of(FORMATS[storage.name]), x.ravel(), importance.ravel(), False)[0].values
    return importance * np.square(x - np.reshape(values, x.shape))


@partial(jax.jit, static_argnums=0)
def _round(
    grid: Grid, x: Float[Array, " values"], importance: Float[Array, " values"], by_size: bool
) -> tuple[Rounded, Scaling]:
    """With a row for each block, and the units. Least squares would clip large weights, which matter more
    where no feedback makes up for them; `by_size` weighs them so, as ggml does."""
    block = grid.format.block

    def by_groups(blocks: Float[Array, "blocks block"]) -> Float[Array, "size groups"]:
        return blocks.reshape(-1, grid.group).T

    def some(operands: tuple[Array, Array]) -> tuple[Rounded, Scaling]:
        x, importance = operands
        sizes = jnp.sqrt(2 * jnp.square(x).mean(1, keepdims=True) + jnp.square(x)) + 1e-12
        units = jax.tree.map(lambda a: a.T.ravel(), block_units(grid, x.T))
        metric = Metric(by_groups(importance * jnp.where(by_size, sizes, 1)))
        codes, scaling, values = search(grid, by_groups(x), metric, units)
        return Rounded(codes.T.astype(jnp.int16), scaling, values.T), units

    shape = -1, _GROUPS_AT_ONCE[grid.vector] * grid.group // block, block
    rounded = jax.lax.map(some, (x.reshape(shape), importance.reshape(shape)))
    return jax.tree.map(lambda a: a.reshape(len(x) // block, -1), rounded)
