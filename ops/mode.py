"""How the ops compute: natively or on plain XLA, how exactly, and on which devices."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float


@dataclass(frozen=True)
class Mode:
    native: bool = False
    """Use the CPU kernels. A row's result then does not depend on what else is in the call."""
    activations: Literal["f32", "bf16", "int8"] = "f32"
    """What a matrix multiplies: int8 applies to the native kernels, bf16 to plain XLA."""
    mesh: Mesh | None = None
    """The devices that share the work, on plain XLA. It has both axes of `ops.mesh`."""

    def einsum(self, subscripts: str, a: Float[Array, "..."], b: Float[Array, "..."]) -> Float[Array, "..."]:
        if self.activations == "bf16":
            a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
            return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)
        return jnp.einsum(subscripts, a, b, precision="highest")


PLAIN = Mode()


def with_gradient_of(definition: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    """`fast`, except under differentiation, where the plain `definition` stands in for it."""
    function = jax.custom_jvp(lambda *operands: fast(*operands))
    function.defjvp(functools.partial(jax.jvp, definition))
    return function
