"""Launches the kernels that store rows in the paged cache and attend over it, and the one for RoPE."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxir.ops.attention import (
    Cells,
    Keys,
    LogTotals,
    Outputs,
    Queries,
    Scoring,
    Table,
    Values,
    plain_attention,
)
from jaxir.ops.backend import Backend
from jaxir.ops.cache import Pool
from jaxir.ops.cuda.launch import ENOUGH_BLOCKS, Out, launch, template
from jaxir.ops.formats import RUN
from jaxir.ops.packed import Index
from jaxir.ops.rope import Frequencies

_WARPS, _THREADS = 4, 128
_MOST_VALUE_RUNS = 4  # that a warp has registers for
_MOST_QUERY_RUNS = 44  # over a block's tiles: each takes 1 KiB of shared memory
_MOST_SPLITS = 32
_CACHES = {
    "f32": "FloatCache<F32>",
    "f16": "FloatCache<F16>",
    "bf16": "FloatCache<BF16>",
    "q8": "QuantisedCache<8>",
    "q4": "QuantisedCache<4>",
}


def attention(
    q: Queries,
    k: Keys,
    v: Values,
    pool: Pool,
    layer: Index,
    table: Table,
    cells: Cells,
    scoring: Scoring,
    extras: None,
    chunk: int,
    backend: Backend,
    share: bool = False,
) -> tuple[Outputs | tuple[Outputs, LogTotals], Pool]:
    """For `share`, see `mesh_cache.divided`."""
    if q.shape[2] > _MOST_QUERY_RUNS * RUN:
        return plain_attention(
            q, k, v, pool, layer, table, cells, scoring, extras, chunk, backend, share=share
        )
    (groups, span), (_, heads, key_dim) = cells.own.shape, q.shape
    _, kv_heads, value_dim = v.shape
    queries, key_runs = span * heads // kv_heads, -(-key_dim // RUN)
    value_runs = min(-(-value_dim // RUN), _MOST_VALUE_RUNS)
    tiles = next(n for n in (4, 2, 1) if n == 1 or (queries > 8 * n and n * key_runs <= _MOST_QUERY_RUNS))
    blocks = groups * -(-queries // (16 * tiles)), kv_heads * -(-value_dim // (value_runs * RUN))
    count = blocks[0] * blocks[1]
    splits = max(min(2 * ENOUGH_BLOCKS // count, table.shape[1] * tiles // _WARPS, _MOST_SPLITS), 1)

    tickets = Out((count if splits > 1 else 0,), jnp.int32)
    if len(k):
        pool = _store(k, v, pool, layer, table, cells, tickets)
    else:
        tickets.value = jnp.zeros(tickets.shape, jnp.int32)
    partials = Out((*tickets.shape, splits, min(queries, 16 * tiles), value_runs * RUN, 4))
    out, log_totals = Out((len(q), heads, value_dim)), Out((len(q), heads))
    launch(
        "attention",
        template("Attend", _CACHES[pool.format], key_runs, value_runs, tiles),
        (*blocks, splits),
        _THREADS,
        pool=_pool(pool, layer, table),
        q=q,
        span=span,
        sharing=heads // kv_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        **_by_row(cells, "sequence", "own", "first", "prefix"),
        chunks=cells.chunks,
        chunk_count=0 if cells.chunks is None else cells.chunks.shape[2],
        chunk=max(chunk, 1),
        **scoring._asdict(),
        tickets=tickets,
        partials=partials,
        out=out,
        log_totals=log_totals if share else None,
    )
    return (out.value, log_totals.value) if share else out.value, pool


def _store(k: Keys, v: Values, pool: Pool, layer: Index, table: Table, cells: Cells, tickets: Out) -> Pool:
    planes = jax.tree.map(Out.over, pool)
    launch(
        "cache",
        template("Store", _CACHES[pool.format], _WARPS),
        k.shape[:2],
        _THREADS,
        pool=_pool(planes, layer, table),
        k=k,
        v=v,
        key_dim=k.shape[2],
        value_dim=v.shape[2],
        **_by_row(cells, "sequence", "own", "copy"),
        tickets=tickets,
        ticket_count=tickets.shape[0],
    )
    return jax.tree.map(lambda plane: plane.value, planes)


def _by_row(cells: Cells, *names: str) -> dict[str, Any]:
    return {name: [array := getattr(cells, name), cells.own.size // array.size] for name in names}


def _pool(pool: Pool, layer: Index, table: Table) -> dict[str, Any]:
    layers, pages, heads, key_codes, _ = pool.keys.shape
    per_run = RUN // 2 if pool.format == "q4" else RUN
    return {
        "keys": [pool.keys, pool.key_scales, key_codes // per_run],
        "values": [pool.values, pool.value_scales, pool.values.shape[4] // per_run],
        "layer": layer,
        "table": table,
        "layers": layers,
        "pages": pages,
        "heads": heads,
        "sequences": len(table),
        "width": table.shape[1],
    }


def rope(
    q: Queries,
    k: Keys,
    positions: Int[Array, " rows"],
    frequencies: Frequencies,
    magnitude: Float[Array, ""],
    interleaved: bool,
) -> tuple[Queries, Keys]:
    (rows, heads, head_dim), q_out, k_out = q.shape, Out(q.shape), Out(k.shape)
    launch(
        "rope",
        template("Rope", _THREADS),
        (rows, -(-(heads + k.shape[1]) * head_dim // _THREADS)),
        _THREADS,
        q=q,
        k=k,
        positions=positions,
        frequencies=frequencies,
        magnitude=magnitude,
        frequency_rows=len(frequencies),
        pairs=frequencies.shape[1],
        heads=heads,
        kv_heads=k.shape[1],
        head_dim=head_dim,
        interleaved=interleaved,
        q_out=q_out,
        k_out=k_out,
    )
    return q_out.value, k_out.value
