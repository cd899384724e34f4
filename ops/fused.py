"""A product that also does the light work on either side of it, and so saves calls and passes."""

from dataclasses import dataclass

import jax
from jaxtyping import Array, Float, Int

from jaxir.ops.backend import Backend, with_gradient_of
from jaxir.ops.linear import check_rows, linear
from jaxir.ops.low_rank import Adapted, low_rank_product
from jaxir.ops.norm import norm
from jaxir.ops.packed import Index, Stack

Rows = Float[Array, "rows columns"]
Products = tuple[Float[Array, "rows _"], ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Normed:
    """The RMS norm of whole rows, not yet computed."""

    x: Rows
    gains: Float[Array, "members columns"]
    member: Index
    """Which of the gains applies. A kernel picks it, which saves a GPU a launch."""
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
    backend: Backend,
    residual: Float[Array, "rows _"] | None = None,
    adapted: Adapted | None = None,
) -> Products:
    """`linear` of the rows once they are computed. `residual` is added to the first product, and to each
    its `adapted` term."""
    x = rows.x if isinstance(rows, Normed | Gated) else rows
    check_rows(x, stacks)
    if (
        (isinstance(rows, Normed) and rows.gains.shape[1:] != x.shape[1:])
        or (isinstance(rows, Gated) and rows.up.shape != x.shape)
        or (residual is not None and residual.shape != (len(x), stacks[0].shape[1]))
    ):
        raise ValueError(f"a gain, gate or residual does not fit rows of shape {x.shape}")
    operands = rows, stacks, member, choice, residual
    if adapted is None:
        kernel = backend.kernels.linear if fuses(backend) else None
        return with_gradient_of(_definition, kernel, backend.training, backend=backend)(*operands)
    for stack, factors in zip(stacks, adapted.factors, strict=True):
        if factors and (len(adapted.adapter) != len(x) or not factors.fit(*stack.shape)):
            raise ValueError(f"low-rank factors do not fit {len(x)} rows and a stack of shape {stack.shape}")
    kernel = backend.kernels.adapted_linear if fuses(backend) else None
    return with_gradient_of(_adapted, kernel, backend.training, backend=backend)(*operands, adapted)


def fuses(backend: Backend) -> bool:
    """On a mesh, a norm or a residual would have to span devices."""
    return backend.kernels.linear is not None and backend.mesh is None


def computed(rows: Rows | Normed | Gated, backend: Backend) -> Rows:
    if isinstance(rows, Normed):
        return norm(rows.x, rows.gains[rows.member], None, rows.eps, backend)
    return jax.nn.silu(rows.x) * rows.up if isinstance(rows, Gated) else rows


def _definition(
    rows: Rows | Normed | Gated,
    stacks: tuple[Stack, ...],
    member: Index,
    choice: Int[Array, " rows"],
    residual: Float[Array, "rows _"] | None,
    backend: Backend,
) -> Products:
    first, *others = linear(computed(rows, backend), stacks, member, choice, backend)
    return (first if residual is None else residual + first, *others)


def _adapted(
    rows: Rows | Normed | Gated,
    stacks: tuple[Stack, ...],
    member: Index,
    choice: Int[Array, " rows"],
    residual: Float[Array, "rows _"] | None,
    adapted: Adapted,
    backend: Backend,
) -> Products:
    x, products = computed(rows, backend), fused_linear(rows, stacks, member, choice, backend, residual)
    return tuple(
        y + low_rank_product(x, factors, member, choice, adapted.adapter, backend) if factors else y
        for y, factors in zip(products, adapted.factors, strict=True)
    )
