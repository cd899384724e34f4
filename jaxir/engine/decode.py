"""The decode step, and the two loops around it: a scan for callers, and a burst for the engine."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxir.engine.checks import check_integer
from jaxir.engine.options import Options, grammar_of
from jaxir.errors import JaxirError
from jaxir.ops import grammar as grammars
from jaxir.ops.grammar import Tables
from jaxir.ops.sampling import Logprobs, Sampler, logprobs, sample
from jaxir.trace.forward import DEAD_END, admit
from jaxir.trace.model import Model
from jaxir.trace.state import Rows, State, next_rows
from jaxir.trace.step import run_head, run_trunk

MAX_BURST = 16
NO_TOKEN, NO_LEGAL_TOKEN = -1, -2
_NUMERIC = set(Sampler._fields) - {"key", "prompt_length", "bias"}
_SETTINGS = _NUMERIC | {"logit_bias", "allowed_tokens", "banned_tokens"}

Tokens = Int[Array, " batch"]


class Steering(NamedTuple):
    """What chooses each sequence's tokens. A batch with no grammar runs a program with no masks."""

    sampler: Sampler
    tables: Tables | None


def _step(
    model: Model, state: State, rows: Rows, steering: Steering, forced: Tokens
) -> tuple[Tokens, Float[Array, "batch vocab"], State]:
    """Run one row for each sequence and draw what follows it, unless a token is `forced`."""
    sampler, tables = steering
    hidden, state = run_trunk(model, state, rows)
    logits = run_head(model, hidden)
    if tables is not None:
        sampler = sampler._replace(
            bias=jnp.where(grammars.mask(tables, state.grammar, model.mode), sampler.bias, -jnp.inf)
        )
    tokens = sample(logits, sampler, state.tokens, state.length)
    legal = jnp.take_along_axis(sampler.bias, tokens[:, None], 1)[:, 0] > -jnp.inf
    tokens = jnp.where(forced >= 0, forced, jnp.where(legal, tokens, NO_LEGAL_TOKEN))
    tokens = jnp.where(rows.positions[:, 0] >= 0, tokens, NO_TOKEN)
    if tables is not None:
        state = replace(state, grammar=grammars.advance(tables, state.grammar, tokens, model.mode))
    return tokens, logits, state


def bind_grammars(model: Model, schemas: Sequence[Any]) -> Tables:
    """A `Grammar`, a schema or None for each sequence, as a pytree for `decode`'s `grammar`.

    Passed as an argument of the caller's `jit`, a new schema of about the same size compiles nothing.
    """
    if not isinstance(schemas, list | tuple) or not schemas:
        raise JaxirError("bind_grammars takes a list with a grammar, a schema or None for each sequence")
    return model.lexicon.vocabulary.stack(list(map(grammar_of, schemas)))


def decode(
    model: Model,
    state: State,
    last_tokens: Int[ArrayLike, "..."],
    key: ArrayLike,
    steps: int = 64,
    *,
    grammar: Any = None,
    **sampling: Any,
) -> tuple[Int[Array, "batch steps"], State]:
    """Generate `steps` tokens for each sequence in one `lax.scan`. The state is donated.

    `last_tokens` holds each sequence's newest token, which the state does not hold yet; neither will it
    hold the last one returned. `sampling` takes the sampling keywords of `generate`, and is greedy by
    default. A numeric one may also be an array, traced or not, with a value for each sequence.

    `grammar` is a `Grammar` for all sequences, a list with one or None for each, or what `bind_grammars`
    gives. It starts afresh after `forward`, and goes on from one `decode` to the next.

    A sequence's tokens are -1 once it has stopped: after an end token if there is a `grammar`, after a
    last token of -1, or when it cannot go on, in which case `state.error` says why.
    """
    batch, tokens = len(state.length), jnp.asarray(last_tokens)
    if tokens.size != batch or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise JaxirError(f"last_tokens must be {batch} integers, not {tokens.dtype}{list(tokens.shape)}")
    check_integer("steps", steps, 1)
    if grammar is not None and not isinstance(grammar, Tables):
        grammar = bind_grammars(model, grammar if isinstance(grammar, list | tuple) else [grammar] * batch)
    if grammar is not None and len(grammar.base) != batch:
        raise JaxirError(f"there are {len(grammar.base)} grammars for {batch} sequences")
    return _scan(
        model, state, tokens.astype(jnp.int32).ravel(), key, _settings(model, sampling), grammar, steps
    )


def _settings(model: Model, sampling: dict[str, Any]) -> Sampler:
    """Plain values are checked as for `generate`. Arrays, which may be traced, are taken as they are."""
    if unknown := sorted(sampling.keys() - _SETTINGS):
        raise JaxirError(f"decode has no keyword {unknown[0]!r}; it takes {', '.join(sorted(_SETTINGS))}")
    arrays = {name for name, value in sampling.items() if name in _NUMERIC and hasattr(value, "shape")}
    row = Options.parse({name: sampling[name] for name in sampling.keys() - arrays}, model).sampler(model, 0)
    return row._replace(**{name: jnp.asarray(sampling[name], getattr(row, name).dtype) for name in arrays})


@partial(jax.jit, static_argnames="steps", donate_argnames="state", inline=True)
def _scan(
    model: Model,
    state: State,
    tokens: Tokens,
    key: Array,
    settings: Sampler,
    tables: Tables | None,
    steps: int,
) -> tuple[Int[Array, "batch steps"], State]:
    batch = len(tokens)
    keys = jax.vmap(partial(jax.random.fold_in, key))(jnp.arange(batch))
    sampler = Sampler(
        key=jax.vmap(partial(jax.random.bits, shape=(2,), dtype=jnp.uint32))(keys),
        prompt_length=state.length + 1,
        bias=jnp.broadcast_to(settings.bias, (batch, model.plan.vocab)),
        **{name: jnp.broadcast_to(getattr(settings, name), batch) for name in sorted(_NUMERIC)},
    )

    def body(carry: tuple[Tokens, State], _: None) -> tuple[tuple[Tokens, State], Tokens]:
        tokens, state = carry
        rows, state = admit(model, state, tokens[:, None], (tokens != NO_TOKEN).astype(jnp.int32))
        drawn, _logits, state = _step(
            model, state, rows, Steering(sampler, tables), jnp.full(batch, NO_TOKEN)
        )
        state = replace(state, error=state.error | jnp.where(drawn == NO_LEGAL_TOKEN, DEAD_END, 0))
        drawn = jnp.maximum(drawn, NO_TOKEN)
        return (
            drawn if tables is None else jnp.where(tables.tokens.is_end[drawn], NO_TOKEN, drawn),
            state,
        ), drawn

    (_, state), generated = jax.lax.scan(body, (tokens, state), length=steps)
    return generated.T, state


class Limits(NamedTuple):
    """What the host decides for one burst."""

    steps: Int[Array, " batch"]
    end_ids: Int[Array, "batch ends"]
    forced: Int[Array, "batch burst"]
    wants_logprobs: Bool[Array, ""]


class Drawn(NamedTuple):
    tokens: Int[Array, "burst batch"]
    scores: Logprobs
    grammar: Int[Array, "batch grammar_state"]


def burst(
    model: Model, state: State, tokens: Tokens, steering: Steering, limits: Limits
) -> tuple[Drawn, State]:
    """Up to `MAX_BURST` steps. Their number is data, so that streaming and batch work share a program."""
    shapes = jax.eval_shape(logprobs, steering.sampler.bias, tokens)
    no_scores = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes)

    def body(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        index, going, tokens, state, record = carry
        rows = next_rows(state, tokens[:, None], going.astype(jnp.int32))
        tokens, logits, state = _step(model, state, rows, steering, limits.forced[:, index])
        scores = jax.lax.cond(limits.wants_logprobs, logprobs, lambda *_: no_scores, logits, tokens)
        record = jax.tree.map(lambda past, new: past.at[index].set(new), record, (tokens, scores))
        going = (tokens >= 0) & (index + 1 < limits.steps) & (tokens[:, None] != limits.end_ids).all(1)
        return index + 1, going, tokens, state, record

    blank = jax.tree.map(lambda a: jnp.full((MAX_BURST, *a.shape), NO_TOKEN, a.dtype), (tokens, no_scores))
    start = (jnp.int32(0), limits.steps > 0, tokens, state, blank)
    *_, state, (generated, scores) = jax.lax.while_loop(lambda carry: carry[1].any(), body, start)
    return Drawn(generated, scores, state.grammar), state
