"""Gradients through the cache.

A tangent has the type of its array, so pools of integers carry none, and pools of f16 lose the small ones.
Under differentiation a call therefore runs on an f32 copy of the pools, and the next call needs that copy.
It cannot be a leaf of the state, since `jit` traces a function before it knows of any gradient, and every
caller would pay for it. So it reaches the next call in one of two ways, or that call raises:

- Beside the leaves, on the `State` object itself. That is lost at the edge of a `jit` or a `scan`.
- As the pools themselves, which `init_state` makes in f32 if it sees that its model is differentiated.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxir.errors import JaxirError
from jaxir.ops.backend import with_gradient_of
from jaxir.ops.cache import Pool
from jaxir.trace.model import Model
from jaxir.trace.state import State

Result = TypeVar("Result")
Pools = dict[str, Pool]
Run = Callable[..., tuple[Result, State]]

_COPY = "_pools_in_f32"


def is_differentiated(model: Model) -> bool:
    """Whether the code that is running is under a derivative by its weights, with no `jit` in between."""
    calls = []
    if tracers := _tracers(model):
        with_gradient_of(lambda _: calls.append(True), lambda _: None)(tracers)
    return bool(calls)


def through_cache(
    run: Run[Result], model: Model | None, state: State, *operands: Any, definition: Run[Result] | None = None
) -> tuple[Result, State]:
    """`run(model, state, *operands)`, with the gradient that it, or `definition`, has on an f32 cache."""
    if not _tracers((model, state, operands)):
        return run(model, state, *operands)
    if state.witness is None:
        return with_gradient_of(definition or run, run)(model, state, *operands)
    if (copy := getattr(state, _COPY, None)) is None:
        state = replace(state, witness=_without_tangent(state.witness))
    both = with_gradient_of(partial(_on_copy, definition or run), partial(_on_pools, run))
    result, state, copy = both(copy, model, state, *operands)
    object.__setattr__(state, _COPY, copy)
    return result, state


def _on_pools(run: Run[Result], _: Pools | None, *operands: Any) -> tuple[Result, State, Pools]:
    """The copy is dead code, unless a later call is differentiated."""
    result, state = run(*operands)
    return result, state, _in_f32(state.pools)


def _on_copy(
    run: Run[Result], copy: Pools | None, model: Model, state: State, *operands: Any
) -> tuple[Result, State, Pools]:
    result, after = run(model, replace(state, pools=copy or _in_f32(state.pools)), *operands)
    copy = after.pools
    assert after.witness is not None
    pools = {name: jax.lax.stop_gradient(copy[name]).converted(state.pools[name].format) for name in copy}
    witness = sum((0 * array.ravel()[0] for array in jax.tree.leaves(copy) if array.size), after.witness)
    return result, replace(after, pools=pools, witness=witness), copy


def _in_f32(pools: Pools) -> Pools:
    return {name: pool.converted("f32") for name, pool in pools.items()}


def _tracers(tree: Any) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]


def _refuse(_: Array) -> NoReturn:
    raise JaxirError(
        "a gradient cannot follow a cache of fewer than 32 bits out of a jit, scan or checkpoint. Load the "
        'model with kv_format="f32", or cut the gradient there with jax.lax.stop_gradient(state)'
    )


_without_tangent = with_gradient_of(_refuse, jnp.asarray)
