"""Decoding as one scan, for a caller's own `jit`."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxir.checks import as_flag, check_integer, token_ids
from jaxir.engine.device.sampling import NO_LEGAL_TOKEN, NO_TOKEN, NON_FINITE_LOGITS, Sampling, Tokens
from jaxir.engine.options import NUMBERS, SAMPLING, Options, grammar_of
from jaxir.errors import JaxirError
from jaxir.ops.grammar import Tables
from jaxir.ops.log_probabilities import log_probabilities
from jaxir.ops.sampling import Sampler
from jaxir.trace.adapter import Adapter, with_adapter
from jaxir.trace.edits import Functions
from jaxir.trace.forward import DEAD_END, NON_FINITE, admit
from jaxir.trace.gradients import through_cache
from jaxir.trace.model import Model
from jaxir.trace.state import State
from jaxir.trace.step import run_head, run_trunk
from jaxir.trace.taps import tapped

_SETTINGS = {*SAMPLING, "logit_bias", "allowed_tokens", "banned_tokens"}

Drawn = tuple[Int[Array, "batch ..."], *tuple[Float[Array, "batch ..."], ...]]
"""Tokens and, if they were asked for, their log-probabilities."""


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
    end_tokens: Collection[int] | Int[ArrayLike, " ends"] | None = None,
    logprobs: bool = False,
    adapter: Adapter | None = None,
    edit: Functions | None = None,
    **sampling: Any,
) -> tuple[Any, ...]:
    """Generate `steps` tokens for each sequence in one `lax.scan`, and give them and the state, which is
    donated. With `logprobs`, each token's log-probability under the raw logits comes between the two.

    `last_tokens` holds each sequence's newest token, which the state does not hold yet; neither will it
    hold the last one returned. `sampling` takes the sampling keywords of `generate`, and is greedy by
    default. A numeric one may also be an array, traced or not, with a value for each sequence.

    `grammar` is a `Grammar` for all sequences, a list with one or None for each, or what `bind_grammars`
    gives. It starts afresh after `forward`, and goes on from one `decode` to the next.

    A sequence's tokens are -1 once it has stopped: after it drew one of `end_tokens` or, with a `grammar`,
    one of the model's; after a last token of -1; or when it cannot go on, in which case `state.error` says
    why. Their log-probabilities are 0. `adapter` and `edit` are those of `apply`.
    """
    batch, tokens = len(state.length), jnp.asarray(last_tokens)
    if tokens.size != batch or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise JaxirError(f"last_tokens must be {batch} integers, not {tokens.dtype}{list(tokens.shape)}")
    check_integer("steps", steps, 1)
    if grammar is not None and not isinstance(grammar, Tables):
        grammar = bind_grammars(model, grammar if isinstance(grammar, list | tuple) else [grammar] * batch)
    if grammar is not None and len(grammar.base) != batch:
        raise JaxirError(f"there are {len(grammar.base)} grammars for {batch} sequences")
    model = tapped(
        with_adapter(model, adapter), edit, jnp.zeros(batch, jnp.int32), rows=1, ctx=state.tokens.shape[1]
    )
    operands = (
        tokens.astype(jnp.int32).ravel(),
        key,
        _settings(model, sampling),
        grammar,
        _ends(model, end_tokens),
    )
    static: dict[str, Any] = {"steps": steps, "logprobs": as_flag("logprobs", logprobs)}
    run, definition = (partial(each, **static) for each in (_donating_scan, _scan))
    drawn, state = through_cache(run, model, state, *operands, definition=definition)
    return *drawn, state


def _ends(model: Model, ids: Any) -> Bool[Array, " vocab"] | None:
    """Among traced ids, one out of range ends nothing."""
    if ids is None:
        return None
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(ids)):
        return jnp.isin(jnp.arange(model.plan.vocab), jnp.asarray(ids, jnp.int32))
    return jnp.asarray(np.isin(np.arange(model.plan.vocab), token_ids("end_tokens", ids, model.plan.vocab)))


def _settings(model: Model, sampling: dict[str, Any]) -> Sampler:
    """Plain values are checked as for `generate`. Arrays, which may be traced, are taken as they are."""
    if unknown := sorted(sampling.keys() - _SETTINGS):
        raise JaxirError(f"decode has no keyword {unknown[0]!r}; it takes {', '.join(sorted(_SETTINGS))}")
    arrays = {name for name, value in sampling.items() if name in SAMPLING and hasattr(value, "shape")}
    options = Options.parse({name: sampling[name] for name in sampling.keys() - arrays}, model)
    numbers = {**options.sampling, **{name: sampling[name] for name in arrays}}
    return Sampler(
        key=jnp.zeros(2, jnp.uint32),
        prompt_length=jnp.int32(0),
        bias=jnp.asarray(options.bias.row(model)),
        **{name: jnp.asarray(value, NUMBERS[name].dtype) for name, value in numbers.items()},
    )


def _scan(
    model: Model,
    state: State,
    tokens: Tokens,
    key: Array,
    settings: Sampler,
    tables: Tables | None,
    ends: Bool[Array, " vocab"] | None,
    steps: int,
    logprobs: bool,
) -> tuple[Drawn, State]:
    batch = len(tokens)
    keys = jax.vmap(partial(jax.random.fold_in, key))(jnp.arange(batch))
    sampler = Sampler(
        key=jax.vmap(partial(jax.random.bits, shape=(2,), dtype=jnp.uint32))(keys),
        prompt_length=state.length + 1,
        bias=settings.bias[None],
        **{name: jnp.broadcast_to(getattr(settings, name), batch) for name in SAMPLING},
    )
    sampling = Sampling(sampler, jnp.zeros(batch, jnp.int32), tables)

    def body(carry: tuple[Tokens, State], _: None) -> tuple[tuple[Tokens, State], Drawn]:
        tokens, state = carry
        rows, state = admit(model, state, tokens[:, None], (tokens != NO_TOKEN).astype(jnp.int32))
        hidden, state = run_trunk(model, state, rows)
        position = jnp.where(rows.positions[:, 0] >= 0, state.length, -1)
        logits = run_head(model, hidden)
        drawn, state = sampling.draw(logits, state, position, model.backend)
        error = jnp.select([drawn == NO_LEGAL_TOKEN, drawn == NON_FINITE_LOGITS], [DEAD_END, NON_FINITE])
        state = replace(state, error=state.error | error)
        drawn = jnp.maximum(drawn, NO_TOKEN)
        following = drawn
        for is_end in (ends, tables and tables.tokens.is_end):
            following = following if is_end is None else jnp.where(is_end[drawn], NO_TOKEN, following)
        return (following, state), (drawn, log_probabilities(logits, drawn, model.backend)) if logprobs else (
            drawn,
        )

    (_, state), generated = jax.lax.scan(body, (tokens, state.without_tree()), length=steps)
    return jax.tree.map(jnp.transpose, generated), state


# Not for differentiation, which reads the old state again on the way back.
_donating_scan = jax.jit(_scan, static_argnames=("steps", "logprobs"), donate_argnames="state", inline=True)
