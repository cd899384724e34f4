"""Empties some sequences of a batch, so that new ones can start beside the others."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool

from jaxir.errors import JaxirError
from jaxir.ops import grammar
from jaxir.trace.gradients import through_cache
from jaxir.trace.state import State


def reset(state: State, rows: Bool[ArrayLike, " batch"]) -> State:
    """The state in which the sequences that `rows` marks are as `init_state` made them."""
    rows = jnp.asarray(rows)
    if rows.shape != state.length.shape or rows.dtype != bool:
        raise JaxirError(f"rows must be {len(state.length)} booleans, not {rows.dtype}{list(rows.shape)}")
    return through_cache(_reset, None, state, rows)[1]


def _reset(_: None, state: State, rows: Bool[Array, " batch"]) -> tuple[None, State]:
    """The pools stay as they are, since no row sees a cell before it has been written again."""
    return None, replace(_clear(replace(state, pools={}), rows), pools=state.pools)


@partial(jax.jit, inline=True)
def _clear(state: State, rows: Bool[Array, " batch"]) -> State:
    def clear(array: Array, start: Array | int = 0) -> Array:
        return jnp.where(rows.reshape(-1, *[1] * (array.ndim - 1)), start, array)

    recurrent = state.recurrent, *([state.initial] if state.initial else [])
    return replace(
        state,
        length=clear(state.length),
        error=clear(state.error),
        tokens=clear(state.tokens),
        depths=jax.tree.map(clear, state.depths),
        recurrent=jax.tree.map(clear, *recurrent),
        grammar=clear(state.grammar, grammar.initial_state(len(rows))),
        tree=state.tree and state.tree._replace(count=clear(state.tree.count)),
    )
