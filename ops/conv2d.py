"""Convolution and pooling of an image whose height and width are data, so that one program serves any."""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxir.ops.backend import Backend, with_gradient_of
from jaxir.ops.linear import linear
from jaxir.ops.packed import Index, Stack


class Grid(NamedTuple):
    """An image's cells, line after line with no gaps. The rows after them are padding.

    A stride divides the room by its square, so begin with enough for sides rounded up to all the strides.
    """

    cells: Float[Array, "room channels"]
    size: Int[Array, " 2"]
    """Height and width."""


class Window(NamedTuple):
    """A square of an odd side, which is centred on every `stride`th cell."""

    side: int
    stride: int = 1

    def room(self, x: Grid) -> int:
        return len(x.cells) // self.stride**2

    def size(self, x: Grid) -> Int[Array, " 2"]:
        return jax.lax.div(x.size + (self.stride - 1), jnp.int32(self.stride))


def conv2d(
    x: Grid,
    filters: Stack,
    member: Index,
    bias: Float[Array, " outputs"],
    residual: Float[Array, "room outputs"] | None,
    window: Window,
    relu: bool,
    backend: Backend,
) -> Grid:
    """A filter is [side, side, channels], flattened, and sees zeros past the edges. The ReLU comes last.

    Padding gives zeros, or keeps the residual's rows.
    """
    shape = (window.room(x), len(bias))
    fits = filters.shape == (1, len(bias), window.side**2 * x.cells.shape[1]) and len(filters.parts) == 1
    if not fits or (residual is not None and residual.shape != shape):
        raise ValueError(f"cells of shape {x.cells.shape} and {window} do not fit filters of {filters.shape}")
    compute = with_gradient_of(_definition, backend.kernels.conv2d, window=window, relu=relu, backend=backend)
    return Grid(compute(x, filters, member, bias, residual), window.size(x))


def max_pool(x: Grid, window: Window) -> Grid:
    """Padding gives copies of other cells."""
    nearest, _ = _taps(x, window)  # a tap past the edge repeats one inside the window
    taps = (x.cells.at[each].get(mode="promise_in_bounds") for each in nearest.T)
    return Grid(reduce(jnp.maximum, taps), window.size(x))


def _taps(x: Grid, window: Window) -> tuple[Int[Array, "room taps"], Bool[Array, "room taps"]]:
    """For each place in each window: the nearest cell, and whether the place is inside the image."""
    centres = jnp.divmod(jnp.arange(window.room(x), dtype=jnp.int32), window.size(x)[1])
    offsets = np.divmod(np.arange(window.side**2, dtype=np.int32), window.side)
    line, column = (
        centre[:, None] * window.stride + offset[None] - window.side // 2
        for centre, offset in zip(centres, offsets, strict=True)
    )
    near_line, near_column = line.clip(0, x.size[0] - 1), column.clip(0, x.size[1] - 1)
    nearest = (near_line * x.size[1] + near_column).clip(0, len(x.cells) - 1)
    return nearest, (line == near_line) & (column == near_column)


def _definition(
    x: Grid,
    filters: Stack,
    member: Index,
    bias: Float[Array, " outputs"],
    residual: Float[Array, "room outputs"] | None,
    window: Window,
    relu: bool,
    backend: Backend,
) -> Float[Array, "room outputs"]:
    room, patches = window.room(x), x.cells
    if window != Window(1):
        nearest, inside = _taps(x, window)
        patches = jnp.where(inside[:, :, None], x.cells[nearest], 0).reshape(room, -1)
    live = jnp.arange(room, dtype=jnp.int32) < window.size(x).prod()
    (y,) = linear(patches, (filters,), member, jnp.where(live, 0, -1), backend)
    before = jnp.zeros_like(y) if residual is None else residual
    y = y + bias[None] + before
    return jnp.where(live[:, None], jax.nn.relu(y) if relu else y, before)
