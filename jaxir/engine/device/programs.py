"""The programs that run a model. Their shapes come from a few buckets, and all else is data."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxir.engine.device.loop import Burst, Drawn, Limits
from jaxir.engine.device.proposals import Drafting
from jaxir.engine.device.sampling import Sampling
from jaxir.engine.device.slots import Slots, everywhere
from jaxir.engine.stored.programs import stored
from jaxir.ops.mesh import readable
from jaxir.ops.sampling import Logprobs, logprobs
from jaxir.trace.hidden_states import keep_hidden, with_previous_hidden
from jaxir.trace.model import Model
from jaxir.trace.state import Embedded, Rows, State
from jaxir.trace.step import Hidden, run_head, run_trunk

Picks = Int[Array, " n"]
"""Rows of a ragged batch, then -1."""


class Ragged(NamedTuple):
    """Rows from any sequences. Their ids are in the slots already."""

    slots: Int[Array, " rows"]
    positions: Int[Array, " rows"]
    """Negative for padding."""
    extents: Int[Array, " rows"]
    blind: Bool[Array, " rows"]
    tiles: Int[Array, "tiles width"]
    embedded: Embedded | None


class Decoding(NamedTuple):
    """The sequences that draw tokens, then padding, which may draw none."""

    slots: Int[Array, " batch"]
    starts: Int[Array, " batch"]
    """The position of each one's newest token."""
    blind: Bool[Array, " batch"]
    """Scheduled before the host saw the tokens of its last batch. It does nothing if they made it pause."""
    grammar: Int[Array, "batch grammar_state"] | None
    """As the host last saw it."""
    embedded: Embedded | None
    sampling: Sampling
    limits: Limits


class Decoded(NamedTuple):
    drawn: Drawn
    grammar: Int[Array, "batch grammar_state"] | None
    draft_computed: Int[Array, " batch"] | None = None


@partial(jax.jit, static_argnames="most_rows", donate_argnames="slots")
@stored
def prefill(
    model: Model, slots: Slots, rows: Ragged, most_rows: int, target: Slots | None = None
) -> tuple[Slots, Hidden]:
    """The result is padded to `most_rows`, so that what reads it has one shape.

    `target` is for a draft model that reads its hidden states.
    """
    positions = jnp.where(rows.blind & slots.paused[rows.slots], -1, rows.positions)
    state = slots.state(rows.slots, positions, rows.embedded)
    flat = Rows(
        tokens=jnp.where(positions >= 0, state.tokens_at(positions), 0)[:, None],
        positions=positions[:, None],
        sequence=jnp.arange(len(positions), dtype=jnp.int32),
        extent=rows.extents,
        slot=rows.slots,
        tiles=rows.tiles,
    )
    if target:
        flat = with_previous_hidden(model.plan, flat, target.state(rows.slots, positions))
    hidden, state = run_trunk(model, state, flat)
    state = keep_hidden(model, state, flat, hidden)
    hidden = jax.tree.map(lambda a: jnp.pad(a, [(0, most_rows - len(a))] + [(0, 0)] * (a.ndim - 1)), hidden)
    slots = slots.after(state)._replace(ids=slots.ids)
    return slots.placed(model.backend.mesh), everywhere(hidden, model.backend.mesh)


@jax.jit
@stored
def head(model: Model, hidden: Hidden, rows: Picks) -> Float[Array, "n vocab"]:
    return readable(run_head(model, _pick(hidden, rows)), model.backend.mesh)


@jax.jit
@stored
def score(model: Model, hidden: Hidden, rows: Picks, targets: Int[Array, " n"]) -> Logprobs:
    """`chosen` is NaN where any of the row's logits is not finite."""
    logits = run_head(model, _pick(hidden, rows))
    scores = logprobs(logits, targets, model.backend)
    chosen = jnp.where(jnp.isfinite(logits).all(1), scores.chosen, jnp.nan)
    return readable(scores._replace(chosen=chosen), model.backend.mesh)


@partial(jax.jit, donate_argnames="slots")
@stored
def draw(
    model: Model, slots: Slots, decoding: Decoding, hidden: Hidden, rows: Picks
) -> tuple[Slots, Decoded]:
    """A token for each sequence that had its newest row in a ragged batch."""
    loop, state = _open(model, slots, decoding)
    drawn, state = loop.first(replace(state, length=state.length + 1), _pick(hidden, rows))
    return _close(loop, slots, state, drawn)


@stored
def _burst(
    models: Sequence[Model],
    slots: Sequence[Slots],
    decoding: Decoding,
    drafting: Drafting | None,
    draft_computed: Int[Array, " batch"] | None,
) -> tuple[list[Slots], Decoded]:
    """The target comes first in the lists, then the draft model if it takes part."""
    loop, state = _open(models[0], slots[0], decoding)
    if drafting is None:
        drawn, state = loop.plain(state)
    elif draft_computed is None:
        drawn, state, _ = loop.speculative(state, drafting, None, None)
    else:
        drawn, state, draft = loop.speculative(
            state, drafting, models[1], slots[1].state(decoding.slots, draft_computed)
        )
        assert draft
        own, decoded = _close(loop, slots[0], state, drawn)
        return [own, slots[1].after(draft).placed(models[1].backend.mesh)], decoded._replace(
            draft_computed=readable(draft.length, models[0].backend.mesh)
        )
    own, decoded = _close(loop, slots[0], state, drawn)
    return [own], decoded


# Beside the kernels, what is left of a decode step is too small to repay waking XLA's own threads, as the
# library that it hands reductions to also would.
_ONE_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner,dot-library-rewriter"}
_native_burst = jax.jit(_burst, donate_argnames="slots", compiler_options=_ONE_THREAD)
_plain_burst = jax.jit(_burst, donate_argnames="slots")


def burst(models: Sequence[Model], *operands: Any) -> tuple[list[Slots], Decoded]:
    return (_native_burst if models[0].backend.name == "cpu" else _plain_burst)(models, *operands)


def _pick(hidden: Hidden, rows: Picks) -> Hidden:
    picked = jax.tree.map(lambda leaf: leaf[jnp.maximum(rows, 0)], hidden)
    return picked._replace(choice=jnp.where(rows >= 0, picked.choice, -1))


def _open(model: Model, slots: Slots, decoding: Decoding) -> tuple[Burst, State]:
    state, limits = slots.state(decoding.slots, decoding.starts, decoding.embedded), decoding.limits
    if decoding.grammar is not None:
        kept = slots.grammar[decoding.slots]
        state = replace(state, grammar=jnp.where(decoding.blind[:, None], kept, decoding.grammar))
    limits = limits._replace(
        tokens=jnp.where(decoding.blind & slots.paused[decoding.slots], 0, limits.tokens)
    )
    return Burst(model, decoding.sampling, limits), state


def _close(loop: Burst, slots: Slots, state: State, drawn: Drawn) -> tuple[Slots, Decoded]:
    def put(array: Array, new: Array) -> Array:
        return array.at[jnp.where(loop.limits.tokens > 0, state.slot, len(array))].set(new, mode="drop")

    slots, grammar = slots.after(state)._replace(paused=put(slots.paused, drawn.paused)), None
    if loop.sampling.tables is not None:
        slots, grammar = slots._replace(grammar=put(slots.grammar, state.grammar)), state.grammar
    return slots.placed(mesh := loop.model.backend.mesh), readable(Decoded(drawn, grammar), mesh)
