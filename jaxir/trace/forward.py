"""The functional core for rectangular batches, to call inside the caller's own `jit`, `scan` or `grad`."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxir.errors import JaxirError
from jaxir.ops import grammar
from jaxir.trace.model import Model
from jaxir.trace.recurrent import initial_recurrent
from jaxir.trace.state import Rows, State, empty_pools, next_rows, table_width
from jaxir.trace.step import run_head, run_trunk

BAD_ID, CONTEXT_FULL, ROPE_SWITCH, DEAD_END = 1, 2, 4, 8


def init_state(model: Model, batch: int = 1, ctx: int | None = None) -> State:
    """Empty sequences, each with its own pages for `ctx` tokens: by default, the model's whole context."""
    plan = model.plan
    ctx = plan.ctx if ctx is None else ctx
    if batch < 1 or not 1 <= ctx <= plan.ctx:
        raise JaxirError(
            f"a state needs a batch of 1 or more and a ctx of 1 to {plan.ctx}, not {batch} and {ctx}"
        )
    pages = batch * table_width(plan, ctx)
    return State(
        length=jnp.zeros(batch, jnp.int32),
        error=jnp.zeros(batch, jnp.int32),
        tokens=jnp.zeros((batch, ctx), jnp.int32),
        depths=jnp.zeros((batch, ctx), jnp.int32) if plan.routes_depth else None,
        table=jnp.arange(pages, dtype=jnp.int32).reshape(batch, -1),
        pools=empty_pools(plan, pages, model.kv_format),
        recurrent=initial_recurrent(model, batch),
        grammar=grammar.initial_state(batch),
    )


def forward(
    model: Model,
    state: State,
    tokens: Int[ArrayLike, "batch rows"],
    *,
    lengths: Int[ArrayLike, " batch"] | None = None,
    last: int | None = None,
) -> tuple[Float[Array, "batch n vocab"], State]:
    """Append tokens to each sequence, and give their logits.

    `lengths` says how many of each sequence's tokens count; the rest are padding, and their logits mean
    nothing. `last`, which is static, keeps only each sequence's last so many rows. Nothing can raise
    under `jit`, so a sequence whose tokens cannot be run stays as it was, with `state.error` set.
    """
    tokens = jnp.asarray(tokens)
    batch = len(state.length)
    if (
        tokens.ndim != 2
        or len(tokens) != batch
        or not tokens.size
        or not jnp.issubdtype(tokens.dtype, jnp.integer)
    ):
        raise JaxirError(
            f"tokens must be integers of shape [{batch}, rows], not {tokens.dtype}{list(tokens.shape)}"
        )
    if last is not None and not 1 <= last <= tokens.shape[1]:
        raise JaxirError(f"last must be from 1 to the {tokens.shape[1]} rows given, not {last}")
    lengths = jnp.broadcast_to(jnp.asarray(tokens.shape[1] if lengths is None else lengths, jnp.int32), batch)
    return _forward(model, state, tokens.astype(jnp.int32), lengths, last and int(last))


@partial(jax.jit, static_argnames="last", inline=True)
def _forward(
    model: Model,
    state: State,
    tokens: Int[Array, "batch rows"],
    lengths: Int[Array, " batch"],
    last: int | None,
) -> tuple[Float[Array, "batch n vocab"], State]:
    batch, span = tokens.shape
    lengths = jnp.clip(lengths, 0, span)
    rows, state = admit(model, state, tokens, lengths)
    restarted = jnp.where(rows.positions[:, :1] >= 0, grammar.initial_state(batch), state.grammar)
    hidden, state = run_trunk(model, replace(state, grammar=restarted), rows)
    if last:
        offsets = jnp.maximum(lengths[:, None] - last + jnp.arange(last)[None], 0)
        picked = (rows.sequence[:, None] * span + offsets).ravel()
        hidden = jax.tree.map(lambda leaf: leaf[picked], hidden)
    return run_head(model, hidden).reshape(batch, last or span, -1), state


def admit(
    model: Model, state: State, tokens: Int[Array, "batch rows"], lengths: Int[Array, " batch"]
) -> tuple[Rows, State]:
    """The rows to run. A sequence whose tokens cannot be run gets only padding, and an error."""
    given, extent = jnp.arange(tokens.shape[1])[None] < lengths[:, None], state.length + lengths
    bad_id = (given & ((tokens < 0) | (tokens >= model.plan.vocab + model.plan.state_tokens))).any(1)
    error = jnp.where(bad_id, BAD_ID, 0) | jnp.where(extent > state.tokens.shape[1], CONTEXT_FULL, 0)
    for switch in model.plan.rope_switches:
        crosses = (state.length > 0) & (state.length <= switch) & (extent > switch)
        error |= jnp.where(crosses, ROPE_SWITCH, 0)
    return next_rows(state, tokens, jnp.where(error == 0, lengths, 0)), replace(
        state, error=state.error | error
    )
