"""Attention over positions rather than pages: for whole sequences, and wherever its weights are tapped."""

from functools import partial

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxir.ops.attention import Cells, Extras, Scoring, Table
from jaxir.ops.cache import PAGE, Pool
from jaxir.ops.dense_attention import Sources, Weights, dense_attention
from jaxir.ops.sequence_attention import sequence_attention
from jaxir.trace.frame import Frame
from jaxir.trace.plan import Step
from jaxir.trace.taps import tap_rows

Heads = Float[Array, "rows heads dim"]


def over_sequences(
    frame: Frame, step: Step, q: Heads, k: Heads, v: Heads, cells: Cells, extras: Extras | None
) -> Heads:
    """Where the rows are whole sequences, and so hold all that they see."""
    model, cells, grouped = frame.model, cells.by_row(), partial(_grouped, frame)
    sources = Sources(grouped(k), grouped(v), cells.own, cells.copy if step.by_turns else None)
    if "tapped" in step.node.attributes:
        return _tapped(frame, step, q, cells, sources, extras)
    spec, groups = model.plan.pools[step.places["state"].name], len(cells.own)
    scratch = Pool.empty(*spec._replace(layers=1), groups * frame.state.table.shape[1], model.kv_format)
    cells = cells._replace(sequence=jnp.arange(groups, dtype=jnp.int32)[:, None])
    out = sequence_attention(
        grouped(q), cells, sources, scoring(frame, step), extras, step.chunk, scratch, model.backend
    )
    return out.reshape(len(q), *out.shape[2:])


def over_pool(
    frame: Frame, step: Step, q: Heads, value_dim: int, table: Table, cells: Cells, extras: Extras | None
) -> Heads:
    """Where the pool holds every position, these rows' included."""
    (name, layer), tokens = step.places["state"], frame.state.tokens[frame.rows.slot]
    groups, ctx = tokens.shape
    first_page = table.shape[1] // 2 if step.by_turns else 0
    pages = frame.state.pools[name].read(frame.number(layer), table[cells.sequence[:, 0], first_page:])
    k, v = (each.swapaxes(2, 3).reshape(groups, -1, *each.shape[2::2])[:, :ctx] for each in pages)
    is_state = tokens >= frame.model.plan.vocab
    sources = Sources(
        k[..., : q.shape[2]],
        v[..., :value_dim],
        own=jnp.broadcast_to(first_page * PAGE + jnp.arange(ctx)[None], tokens.shape),
        copy=jnp.where(is_state, jnp.cumsum(is_state, 1, dtype=jnp.int32) - 1, -1) if step.by_turns else None,
    )
    return _tapped(frame, step, q, cells, sources, extras)


def _tapped(
    frame: Frame, step: Step, q: Heads, cells: Cells, sources: Sources, extras: Extras | None
) -> Heads:
    operands = _grouped(frame, q), frame.rows.positions, cells, sources, scoring(frame, step), extras
    out = dense_attention(*operands, step.chunk, frame.model.backend, partial(_tap_weights, frame, step))
    return out.reshape(len(q), *out.shape[2:])


def _tap_weights(frame: Frame, step: Step, weights: Weights) -> Weights:
    rows = weights.swapaxes(1, 2).reshape(-1, *weights.shape[1::2])
    return _grouped(frame, tap_rows(frame, step, rows, axis=2)).swapaxes(1, 2)


def _grouped(frame: Frame, x: Float[Array, "rows ..."]) -> Float[Array, "groups span ..."]:
    return x.reshape(*frame.rows.positions.shape, *x.shape[1:])


def scoring(frame: Frame, step: Step) -> Scoring:
    scale, softcap = (frame.number(step.node.attributes.get(name)) for name in ("scale", "softcap"))
    softcap = None if softcap is None else jnp.float32(softcap)
    return Scoring(jnp.float32(scale), softcap, frame.optional(step, "sink_logits"))
