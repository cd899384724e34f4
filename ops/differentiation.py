"""What lets a gradient run on kernels, and in little memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

Map = Callable[..., Any]

_linear_map = Primitive("linear_map")


def linear_map(forward: Map, backward: Map, x: Float[Array, "..."], *operands: Any) -> Float[Array, "..."]:
    """`forward(x, *operands)`, which is linear in `x`, and whose transpose is `backward(y, *operands)`.

    It does for a JVP rule what `custom_vjp` would, but leaves forward mode working.
    """
    leaves, tree = jax.tree.flatten(operands)

    def flat(function: Map) -> Map:
        return lambda x, *leaves: function(x, *jax.tree.unflatten(tree, leaves))

    return _linear_map.bind(x, *map(jnp.asarray, leaves), forward=flat(forward), backward=flat(backward))


def _run(*operands: Any, forward: Map, backward: Map) -> Any:
    return forward(*operands)


def _shape(*operands: Any, forward: Map, backward: Map) -> Any:
    return jax.make_jaxpr(forward)(*operands).out_avals[0]


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, forward: Map, backward: Map) -> Any:
    if any(type(each) is not ad.Zero for each in tangents[1:]):
        return jax.jvp(forward, tuple(operands), tuple(map(ad.instantiate_zeros, tangents)))
    inputs = operands[0], ad.instantiate_zeros(tangents[0])
    return tuple(_linear_map.bind(x, *operands[1:], forward=forward, backward=backward) for x in inputs)


def _transpose(y: Any, _: Any, *operands: Any, forward: Map, backward: Map) -> list[Any]:
    x = _linear_map.bind(ad.instantiate_zeros(y), *operands, forward=backward, backward=forward)
    return [x, *[None] * len(operands)]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], **maps: Map) -> tuple[Any, int]:
    size = next(each.shape[axis] for each, axis in zip(operands, axes, strict=True) if axis is not None)
    mapped = {name: jax.vmap(function, (0, *axes[1:])) for name, function in maps.items()}
    return _linear_map.bind(batching.bdim_at_front(operands[0], axes[0], size), *operands[1:], **mapped), 0


_linear_map.def_impl(_run)
_linear_map.def_abstract_eval(_shape)
ad.primitive_jvps[_linear_map] = _jvp
ad.primitive_transposes[_linear_map] = _transpose
batching.primitive_batchers[_linear_map] = _batch
mlir.register_lowering(_linear_map, mlir.lower_fun(_run, multiple_results=False))


def is_constant(tangents: Any) -> bool:
    """For a JVP rule that asked for symbolic zeros."""
    return all(isinstance(each, SymbolicZero) for each in jax.tree.leaves(tangents))


def instantiated(tangents: Any) -> Any:
    """With arrays in place of symbolic zeros."""

    def array(zero: SymbolicZero) -> Any:
        return (np if zero.dtype == jax.float0 else jnp).zeros(zero.shape, zero.dtype)

    return jax.tree.map(lambda each: array(each) if isinstance(each, SymbolicZero) else each, tangents)


def scan_in_stretches(step: Map, carry: Any, inputs: Any) -> tuple[Any, Any]:
    """`lax.scan`, whose gradient keeps the carry for only about twice the root of its length."""
    length = len(jax.tree.leaves(inputs)[0])
    size = math.isqrt(length)
    whole = length // size * size
    stretches = jax.tree.map(lambda a: a[:whole].reshape(whole // size, size, *a.shape[1:]), inputs)
    stretch = jax.checkpoint(lambda carry, part: jax.lax.scan(step, carry, part), prevent_cse=False)
    carry, outputs = jax.lax.scan(stretch, carry, stretches)
    outputs = jax.tree.map(lambda a: a.reshape(whole, *a.shape[2:]), outputs)
    if whole == length:
        return carry, outputs
    carry, rest = jax.lax.scan(step, carry, jax.tree.map(lambda a: a[whole:], inputs))
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), outputs, rest)
