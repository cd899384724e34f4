"""A native product that also does the light work on either side of it, and so saves calls and passes."""

from dataclasses import dataclass
from functools import partial

import jax
from jaxtyping import Array, Float, Int

from jaxir.ops.linear import call_kernel, check_rows, linear
from jaxir.ops.mode import Mode, with_gradient_of
from jaxir.ops.norm import norm
from jaxir.ops.packed import Index, Stack

Rows = Float[Array, "rows columns"]
Products = tuple[Float[Array, "rows _"], ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Normed:
    """The RMS norm of whole rows, not yet computed."""

    x: Rows
    gain: Float[Array, " columns"]
    eps: Float[Array, ""]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gated:
    """`silu(x) * up`, not yet computed."""

    x: Rows
    up: Rows


def fused_linear(
    rows: Rows | Normed | Gated,
    stacks: tuple[Stack, ...],
    member: Index,
    choice: Int[Array, " rows"],
    mode: Mode,
    residual: Float[Array, "rows _"] | None = None,
) -> Products:
    """`linear` of the rows once they are computed, with `residual` added to the first product."""
    x = rows.x if isinstance(rows, Normed | Gated) else rows
    check_rows(x, stacks)
    if (
        (isinstance(rows, Normed) and rows.gain.shape != x.shape[1:])
        or (isinstance(rows, Gated) and rows.up.shape != x.shape)
        or (residual is not None and residual.shape != (len(x), stacks[0].shape[1]))
    ):
        raise ValueError(f"a gain, gate or residual does not fit rows of shape {x.shape}")
    definition = partial(_definition, mode)
    compute = with_gradient_of(definition, partial(_kernel, mode)) if mode.native else definition
    return compute(rows, stacks, member, choice, residual)


def _definition(
    mode: Mode,
    rows: Rows | Normed | Gated,
    stacks: tuple[Stack, ...],
    member: Index,
    choice: Int[Array, " rows"],
    residual: Float[Array, "rows _"] | None,
) -> Products:
    if isinstance(rows, Normed):
        rows = norm(rows.x, rows.gain, None, rows.eps, mode)
    elif isinstance(rows, Gated):
        rows = jax.nn.silu(rows.x) * rows.up
    first, *others = linear(rows, stacks, member, choice, mode)
    return (first if residual is None else residual + first, *others)


def _kernel(
    mode: Mode,
    rows: Rows | Normed | Gated,
    stacks: tuple[Stack, ...],
    member: Index,
    choice: Int[Array, " rows"],
    residual: Float[Array, "rows _"] | None,
) -> Products:
    if isinstance(rows, Normed):
        return call_kernel(rows.x, stacks, member, choice, mode, (rows.gain, rows.eps, None, residual))
    x, up = (rows.x, rows.up) if isinstance(rows, Gated) else (rows, None)
    return call_kernel(x, stacks, member, choice, mode, (None, None, up, residual))
