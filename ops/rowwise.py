"""Runs a function of one row on many."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxir.ops.backend import Backend


def rowwise(function: Callable[..., Any], live: Bool[Array, " rows"], backend: Backend, *rows: Any) -> Any:
    """`vmap(function)(*rows)`, where what padding gives is unspecified.

    XLA orders a reduction by the shape of the whole array. So a batch-invariant back end compiles the
    function once, for one row, and loops; the condition skips padding and keeps neighbours from fusing in.
    """
    if not backend.batch_invariant:
        return jax.vmap(function)(*rows)
    shapes = jax.eval_shape(function, *jax.tree.map(lambda a: a[0], rows))

    def skip(*_: Any) -> Any:
        return jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes)

    return jax.lax.map(lambda row: jax.lax.cond(row[0], function, skip, *row[1]), (live, rows))
