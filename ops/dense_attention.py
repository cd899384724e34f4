"""Attention with its weights written out, over keys in order of position."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxir.ops.attention import Cells, Extras, Scoring
from jaxir.ops.backend import Backend

Queries = Float[Array, "groups span heads key_dim"]
Outputs = Float[Array, "groups span heads value_dim"]
Weights = Float[Array, "groups heads span positions"]


class Sources(NamedTuple):
    """What each position offers, and the cells that a cache would hold it in, as in `Cells`."""

    k: Float[Array, "groups positions kv_heads key_dim"]
    v: Float[Array, "groups positions kv_heads value_dim"]
    own: Int[Array, "groups positions"]
    copy: Int[Array, "groups positions"] | None = None
    """Given only where a cell is not simply a position."""


def dense_attention(
    q: Queries,
    positions: Int[Array, "groups span"],
    cells: Cells,
    sources: Sources,
    scoring: Scoring,
    extras: Extras | None,
    chunk: int,
    backend: Backend,
    change: Callable[[Weights], Weights] | None = None,
) -> Outputs:
    """`attention` for one group of rows from each sequence. `change` may replace the weights."""
    (groups, span, heads, _), (_, count, kv_heads, _) = q.shape, sources.k.shape
    q = q.reshape(groups, span, kv_heads, heads // kv_heads, -1)
    visible = _visible(cells.by_row(), sources, extras, chunk)
    k, v = (jnp.where(visible.any(1)[..., None, None], each, 0) for each in sources[:2])

    def by_distance(entries: Float[Array, "distances heads ..."]) -> Array:
        distance = positions[..., None] - jnp.arange(count)[None, None]
        split = entries.reshape(len(entries), *q.shape[2:4], *entries.shape[2:])
        return split[jnp.clip(distance, 0, len(entries) - 1)]

    scores = backend.einsum("gthsd,gchd->ghstc", q, k)
    if extras and extras.relative_keys is not None:
        scores += backend.einsum("gthsd,gtchsd->ghstc", q, by_distance(extras.relative_keys))
    scores *= scoring.scale
    if scoring.softcap is not None:
        scores = scoring.softcap * jnp.tanh(scores / scoring.softcap)
    if extras and extras.bias is not None:
        scores += by_distance(extras.bias).transpose(0, 3, 4, 1, 2)

    weights = _softmax(jnp.where(visible[:, None, None], scores, -jnp.inf), scoring.sink_logits)
    if change:
        weights = change(weights.reshape(groups, heads, span, count)).reshape(weights.shape)
    out = backend.einsum("ghstc,gchd->gthsd", weights, v)
    if extras and extras.relative_values is not None:
        out += backend.einsum("ghstc,gtchsd->gthsd", weights, by_distance(extras.relative_values))
    return out.reshape(groups, span, heads, -1)


def _visible(
    cells: Cells, sources: Sources, extras: Extras | None, chunk: int
) -> Bool[Array, "groups span positions"]:
    own, first, prefix = (each[..., None] for each in (cells.own, cells.first, cells.prefix))

    def sees(cell: Int[Array, "groups 1 positions"]) -> Bool[Array, "groups span positions"]:
        seen = (cell >= 0) & (cell <= own) & ((cell < prefix) | (cell >= first))
        if cells.chunks is not None:
            flags = jnp.take_along_axis(cells.chunks, cell // chunk, 2, mode="fill", fill_value=False)
            seen &= flags | (cell // chunk == own // chunk)
        if extras and extras.present is not None:
            seen &= jnp.take_along_axis(extras.present[:, None], cell, 2, mode="clip")
        return seen

    visible = sees(sources.own[:, None])
    return visible if sources.copy is None else visible | sees(sources.copy[:, None])


def _softmax(
    scores: Float[Array, "groups kv_heads sharing span positions"], sink_logits: Float[Array, " heads"] | None
) -> Float[Array, "groups kv_heads sharing span positions"]:
    """Zeros for a row that sees nothing."""
    peak = scores.max(4, keepdims=True, initial=jnp.finfo(jnp.float32).min)
    sinks = None if sink_logits is None else sink_logits.reshape(1, *scores.shape[1:3], 1, 1)
    peak = jax.lax.stop_gradient(peak if sinks is None else jnp.maximum(peak, sinks))
    odds = jnp.exp(scores - peak)
    total = odds.sum(4, keepdims=True) + (0 if sinks is None else jnp.exp(sinks - peak))
    return odds * (1 / jnp.where(total == 0, 1, total))
