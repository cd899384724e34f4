"""Runs a function of one row on many."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxir.ops.mode import Mode


def rowwise(function: Callable[..., Any], live: Bool[Array, " rows"], mode: Mode, *rows: Any) -> Any:
    """`vmap(function)(*rows)`, where what padding gives is unspecified.

    XLA orders a reduction by the shape of the whole array. So the native mode compiles the function
    once, for one row, and loops; the condition skips padding and keeps neighbours from fusing into it.
    """
    if not mode.native:
        return jax.vmap(function)(*rows)
    shapes = jax.eval_shape(function, *jax.tree.map(lambda a: a[0], rows))

    def skip(*_: Any) -> Any:
        return jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes)

    return jax.lax.map(lambda row: jax.lax.cond(row[0], function, skip, *row[1]), (live, rows))
