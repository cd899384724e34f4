"""A caller's edits, as a pytree that can enter a `jit` or a custom derivative."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun
from jaxtyping import Array, Float, Int

from jaxir.errors import JaxirError

Function = Callable[[Float[Array, "batch ..."]], Float[Array, "batch ..."]]
Functions = Mapping[str, Function]


@dataclass(frozen=True)
class Code:
    """Equal where one function traced to the same operations, so that a second call compiles nothing."""

    identity: Hashable
    function: Function = field(compare=False)
    """Held so that no other can take its `id`."""
    jaxpr: Jaxpr = field(compare=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Edit:
    """The arrays that the function closed over are leaves, so they may change or get a gradient."""

    constants: list[Any]
    start: Int[Array, " batch"]
    """The position of each sequence's first row."""
    code: Code = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})

    @staticmethod
    def of(function: Function, name: str, shape: tuple[int, ...], start: Int[Array, " batch"]) -> "Edit":
        def checked(x: Array) -> Array:
            if (got := getattr(y := function(x), "shape", None)) != shape:
                given = type(y).__name__ if got is None else list(got)
                raise JaxirError(
                    f"the edit of {name!r} must return an array of shape {list(shape)}, not {given}"
                )
            return jnp.asarray(y, jnp.float32)

        traced = jax.make_jaxpr(checked)(jax.ShapeDtypeStruct(shape, jnp.float32))
        code = Code((id(function), str(traced.jaxpr)), function, traced.jaxpr)
        return Edit(list(map(jnp.asarray, traced.consts)), start, code, shape)

    def __call__(self, x: Array) -> Array:
        return jaxpr_as_fun(ClosedJaxpr(self.code.jaxpr, self.constants))(x)[0]
