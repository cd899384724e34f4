"""The decode step, and the two loops around it: a scan for callers, and a burst for the engine."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxir.engine.checks import check_integer
from jaxir.engine.options import Options
from jaxir.errors import JaxirError
from jaxir.ops.sampling import Logprobs, Sampler, logprobs, sample
from jaxir.trace.forward import admit
from jaxir.trace.model import Model
from jaxir.trace.state import Rows, State, next_rows
from jaxir.trace.step import run_head, run_trunk

MAX_BURST = 16
_NUMERIC = set(Sampler._fields) - {"key", "prompt_length", "bias"}
_SETTINGS = _NUMERIC | {"logit_bias", "allowed_tokens", "banned_tokens"}


def _step(
    model: Model, state: State, rows: Rows, sampler: Sampler
) -> tuple[Int[Array, " batch"], Float[Array, "batch vocab"], State]:
    """Run one row for each sequence and draw what follows it: -1 after padding."""
    hidden, state = run_trunk(model, state, rows)
    logits = run_head(model, hidden)
    tokens = sample(logits, sampler, state.tokens, state.length)
    return jnp.where(rows.positions[:, 0] >= 0, tokens, -1), logits, state


def decode(
    model: Model,
    state: State,
    last_tokens: Int[ArrayLike, "..."],
    key: ArrayLike,
    steps: int = 64,
    **sampling: Any,
) -> tuple[Int[Array, "batch steps"], State]:
    """Generate `steps` tokens for each sequence in one `lax.scan`. The state is donated.

    `last_tokens` holds each sequence's newest token, which the state does not hold yet; neither will it
    hold the last one returned. `sampling` takes the sampling keywords of `generate`, and is greedy by
    default. A numeric one may also be an array, traced or not, with a value for each sequence. Once a
    sequence cannot go on, its tokens are -1 and its `state.error` says why.
    """
    batch, tokens = len(state.length), jnp.asarray(last_tokens)
    if tokens.size != batch or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise JaxirError(f"last_tokens must be {batch} integers, not {tokens.dtype}{list(tokens.shape)}")
    check_integer("steps", steps, 1)
    if unknown := sorted(sampling.keys() - _SETTINGS):
        raise JaxirError(f"decode has no keyword {unknown[0]!r}; it takes {', '.join(sorted(_SETTINGS))}")
    arrays = {name: value for name, value in sampling.items() if name in _NUMERIC and hasattr(value, "shape")}
    row = Options.parse({name: sampling[name] for name in sampling.keys() - arrays.keys()}, model).sampler(
        model, 0
    )
    row = row._replace(
        **{name: jnp.asarray(value, getattr(row, name).dtype) for name, value in arrays.items()}
    )
    return _scan(model, state, tokens.astype(jnp.int32).ravel(), key, row, steps)


@partial(jax.jit, static_argnames="steps", donate_argnames="state", inline=True)
def _scan(
    model: Model, state: State, tokens: Int[Array, " batch"], key: Array, settings: Sampler, steps: int
) -> tuple[Int[Array, "batch steps"], State]:
    batch = len(tokens)
    sampler = Sampler(
        key=jax.vmap(lambda row: jax.random.bits(jax.random.fold_in(key, row), (2,), jnp.uint32))(
            jnp.arange(batch)
        ),
        prompt_length=state.length + 1,
        bias=jnp.broadcast_to(settings.bias, (batch, model.plan.vocab)),
        **{name: jnp.broadcast_to(getattr(settings, name), batch) for name in sorted(_NUMERIC)},
    )

    def body(carry: tuple[Array, State, Array], _: None) -> tuple[tuple[Array, State, Array], Array]:
        tokens, state, going = carry
        rows, state = admit(model, state, tokens[:, None], going.astype(jnp.int32))
        tokens, _logits, state = _step(model, state, rows, sampler)
        return (tokens, state, tokens >= 0), tokens

    (_, state, _), generated = jax.lax.scan(body, (tokens, state, jnp.ones(batch, bool)), length=steps)
    return generated.T, state


class Limits(NamedTuple):
    """When each sequence of a burst stops."""

    steps: Int[Array, " batch"]
    end_ids: Int[Array, "batch ends"]
    wants_logprobs: Bool[Array, ""]


def burst(
    model: Model, state: State, tokens: Int[Array, " batch"], sampler: Sampler, limits: Limits
) -> tuple[Int[Array, "burst batch"], Logprobs, State]:
    """Up to `MAX_BURST` steps. Their number is data, so that streaming and batch work share a program."""
    shapes = jax.eval_shape(logprobs, sampler.bias, tokens)
    no_scores = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes)

    def body(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        index, going, tokens, state, record = carry
        rows = next_rows(state, tokens[:, None], going.astype(jnp.int32))
        tokens, logits, state = _step(model, state, rows, sampler)
        scores = jax.lax.cond(limits.wants_logprobs, logprobs, lambda *_: no_scores, logits, tokens)
        record = jax.tree.map(lambda past, new: past.at[index].set(new), record, (tokens, scores))
        going &= (index + 1 < limits.steps) & (tokens[:, None] != limits.end_ids).all(1)
        return index + 1, going, tokens, state, record

    blank = jax.tree.map(lambda a: jnp.full((MAX_BURST, *a.shape), -1, a.dtype), (tokens, no_scores))
    start = (jnp.int32(0), limits.steps > 0, tokens, state, blank)
    *_, state, (generated, scores) = jax.lax.while_loop(lambda carry: carry[1].any(), body, start)
    return generated, scores, state
