"""Attention with its weights written out, over keys in order of position. It serves those who read or
change the weights, and gives whole sequences their gradient without a cache."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxir.ops.attention import Cells, Extras, Scoring, attention
from jaxir.ops.backend import Backend, with_gradient_of
from jaxir.ops.cache import Pool

_BLOCK_ROWS = 128  # the queries whose weights a gradient holds at a time
_SECTIONS = 4  # each skips the keys after its last query, and is compiled apart

Queries = Float[Array, "groups span heads key_dim"]
Outputs = Float[Array, "groups span heads value_dim"]
Weights = Float[Array, "groups heads span positions"]


class Sources(NamedTuple):
    """What each position offers, and the cells that a cache would hold it in, as in `Cells`."""

    k: Float[Array, "groups positions kv_heads key_dim"]
    v: Float[Array, "groups positions kv_heads value_dim"]
    own: Int[Array, "groups positions"]
    copy: Int[Array, "groups positions"]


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

    return (sees(sources.own[:, None]) | sees(sources.copy[:, None])) & (sources.own[:, None] >= 0)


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


def sequence_attention(
    q: Queries,
    cells: Cells,
    sources: Sources,
    scoring: Scoring,
    extras: Extras | None,
    chunk: int,
    scratch: Pool,
    backend: Backend,
) -> Outputs:
    """Whole sequences, one to a group. `scratch` is an empty pool of one layer, with an equal run of pages
    for each, on which a kernel gives the bits that it would with a cache."""
    has_kernel = backend.kernels.attention and extras is None and backend.mesh is None
    compute = with_gradient_of(_in_blocks, _paged if has_kernel else None, True, chunk=chunk, backend=backend)
    return compute(q, cells, sources, scoring, extras, scratch)


def _paged(
    q: Queries,
    cells: Cells,
    sources: Sources,
    scoring: Scoring,
    extras: None,
    scratch: Pool,
    chunk: int,
    backend: Backend,
) -> Outputs:
    table = jnp.arange(scratch.keys.shape[1], dtype=jnp.int32).reshape(len(q), -1)
    rows, k, v = (each.reshape(-1, *each.shape[2:]) for each in (q, sources.k, sources.v))
    scale, softcap, sinks = scoring
    out, _ = attention(rows, k, v, scratch, 0, table, cells, scale, softcap, None, backend, sinks, chunk)
    return out.reshape(*q.shape[:3], -1)


def _in_blocks(
    q: Queries,
    cells: Cells,
    sources: Sources,
    scoring: Scoring,
    extras: Extras | None,
    scratch: Pool,
    chunk: int,
    backend: Backend,
) -> Outputs:
    groups, span = q.shape[:2]
    blocks = -(-span // _BLOCK_ROWS)
    size, each_section = -(-span // blocks), -(-blocks // _SECTIONS)

    def split(rows: Array) -> Array:
        padding = [(0, 0), (0, blocks * size - span), *[(0, 0)] * (rows.ndim - 2)]
        return jnp.pad(rows, padding).reshape(groups, blocks, size, *rows.shape[2:]).swapaxes(0, 1)

    @partial(jax.checkpoint, prevent_cse=False)
    def attend(seen: Sources, block: tuple[Queries, Int[Array, "groups span"], Cells]) -> Outputs:
        return dense_attention(*block, seen, scoring, extras, chunk, backend)

    positions = jnp.broadcast_to(jnp.arange(span)[None], (groups, span))
    queries, sections = jax.tree.map(split, (q, positions, cells.by_row())), []
    for start in range(0, blocks, each_section):
        section = jax.tree.map(lambda a, start=start: a[start : start + each_section], queries)
        seen = Sources(*(each[:, : (start + each_section) * size] for each in sources))
        sections.append(jax.lax.map(partial(attend, seen), section))
    out = jnp.concatenate(sections).swapaxes(0, 1)
    return out.reshape(groups, blocks * size, *out.shape[3:])[:, :span]
