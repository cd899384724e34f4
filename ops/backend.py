"""A back end: how matrices lie in memory, which ops have a kernel, how exactly they compute, and where."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from jaxir.ops.differentiation import scan_in_stretches
from jaxir.ops.packed import Planar, Tiled

Kernel = Callable[..., Any]
T = TypeVar("T")


class Kernels(NamedTuple):
    """Each takes the operands of its op's plain definition, which runs where there is None."""

    linear: Kernel | None = None
    """That of `fused_linear`."""
    adapted_linear: Kernel | None = None
    """The same with low-rank terms."""
    transposed: Kernel | None = None
    """That of `plain_transposed`."""
    conv2d: Kernel | None = None
    norm: Kernel | None = None
    rope: Kernel | None = None
    attention: Kernel | None = None
    attention_gradient: Kernel | None = None
    """Of `sequence_attention`, by queries, keys and values."""
    convolution: Kernel | None = None
    delta_rule: Kernel | None = None
    mask: Kernel | None = None
    advance: Kernel | None = None
    cut: Kernel | None = None
    top_ids: Kernel | None = None


@dataclass(frozen=True)
class Backend:
    name: Literal["cpu", "cuda", "xla"]
    layout: type[Planar] | type[Tiled] = field(default=Planar, repr=False)
    kernels: Kernels = field(default=Kernels(), repr=False)
    batch_invariant: bool = field(default=False, repr=False)
    """A row's result does not depend on what else is in the call."""
    branches: bool = field(default=True, repr=False)
    """Work that the data does not need is skipped. On a GPU, each such branch would wait for the host."""
    activations: Literal["f32", "bf16", "int8"] = "f32"
    """What a matrix multiplies. Only the CPU's kernels take int8."""
    training: bool = field(default=False, repr=False)
    """Under differentiation too, values come from the kernels, and only their tangents from definitions."""
    mesh: Mesh | None = None
    """The devices that share the work. It has both axes of `ops.mesh`."""

    @property
    def tiled(self) -> bool:
        return self.layout is Tiled

    def in_f32(self) -> "Backend":
        """Without the kernels that only take bf16."""
        if self.activations == "bf16":
            kernels = self.kernels._replace(linear=None, transposed=None, attention=None)
            return replace(self, activations="f32", kernels=kernels)
        return replace(self, activations="f32")

    def unless_idle(self, needed: Bool[Array, ""], work: Callable[[], T], idle: Callable[[], T]) -> T:
        """`work()`, for which the cheaper `idle()` will do where it is not needed."""
        return jax.lax.cond(needed, work, idle) if self.branches else work()

    def scan(self, step: Callable[..., Any], state: Any, rows: Any) -> tuple[Any, Any]:
        """`lax.scan` of a recurrence."""
        return (scan_in_stretches if self.training else jax.lax.scan)(step, state, rows)

    def einsum(self, subscripts: str, a: Float[Array, "..."], b: Float[Array, "..."]) -> Float[Array, "..."]:
        if self.activations == "bf16":
            a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
            return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)
        return jnp.einsum(subscripts, a, b, precision="highest")


XLA = Backend("xla")


def with_gradient_of(definition: Kernel, fast: Kernel | None, keep: bool = False, **static: Any) -> Kernel:
    """`fast` if there is one, except under differentiation, where the plain `definition` stands in for it.

    With `keep`, the definition then gives only the tangents. Both are given the `static` keywords.
    """
    definition = functools.partial(definition, **static)
    if fast is None:
        return definition
    function = jax.custom_jvp(lambda *operands: fast(*operands, **static))

    @function.defjvp
    def jvp(operands: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        results, tangents = jax.jvp(definition, operands, tangents)
        return function(*operands) if keep else results, tangents

    return function
