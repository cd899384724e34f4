"""Attention over the paged cache."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxir.ops.backend import Backend, with_gradient_of
from jaxir.ops.cache import PAGE, Pool
from jaxir.ops.mesh_cache import divided
from jaxir.ops.packed import Index
from jaxir.ops.page_blocks import BLOCK_PAGES, Blocks, all_blocks, own_blocks, seen_blocks

Queries = Float[Array, "rows heads key_dim"]
Keys = Float[Array, "new kv_heads key_dim"]
Values = Float[Array, "new kv_heads value_dim"]
Outputs = Float[Array, "rows heads value_dim"]
LogTotals = Float[Array, "rows heads"]
Table = Int[Array, "sequences table_width"]
Number = Float[Array, ""] | float


class Cells(NamedTuple):
    """Where each row is stored, and what it sees: the cells below `prefix`, and `first` to its own.

    That covers causal masks, windows with sinks, and turns with their state tokens. The rows of a
    group belong to one sequence. An array may have one entry for each group, or one in all.
    """

    sequence: Int[Array, "groups #span"]
    own: Int[Array, "groups span"]
    """Negative for padding, which is not stored and gives zeros."""
    first: Int[Array, "#groups #span"]
    """Past `own` for a row that is only stored, and whose output means nothing."""
    prefix: Int[Array, "#groups #span"]
    copy: Int[Array, "#groups #span"]
    """A second cell to store the row in, or a negative number."""
    chunks: Bool[Array, "groups span chunks"] | None = None
    """Narrows what a row sees to these chunks of cells, and the one that it is in."""

    @staticmethod
    def causal(sequence: Int[Array, " groups"], own: Int[Array, "groups span"]) -> "Cells":
        """Nothing here takes a launch, which XLA would repeat in every layer."""
        zero = jnp.zeros((1, 1), jnp.int32)
        return Cells(sequence[:, None], own, first=zero, prefix=zero, copy=zero - 1)

    def by_row(self) -> "Cells":
        return Cells._make([*jnp.broadcast_arrays(*self[:5]), self.chunks])


class Scoring(NamedTuple):
    scale: Float[Array, ""]
    softcap: Float[Array, ""] | None
    sink_logits: Float[Array, " heads"] | None
    """For each head, a score that joins the softmax, but has no value."""


class Extras(NamedTuple):
    """What few models need, and only the plain definition computes. Tables are indexed by the distance
    from key to query, and their last entry stands for all larger ones."""

    positions: Int[Array, "sequences cells"]
    """The position of the token in each cell."""
    present: Bool[Array, "sequences cells"] | None = None
    relative_keys: Float[Array, "distances heads key_dim"] | None = None
    relative_values: Float[Array, "distances heads value_dim"] | None = None
    bias: Float[Array, "buckets heads"] | None = None


def attention(
    q: Queries,
    k: Keys,
    v: Values,
    pool: Pool,
    layer: Index,
    table: Table,
    cells: Cells,
    scale: Number,
    softcap: Number | None,
    extras: Extras | None,
    backend: Backend,
    sink_logits: Float[Array, " heads"] | None = None,
    chunk: int = 0,
) -> tuple[Outputs, Pool]:
    """Store the rows' keys and values, then attend. The cost follows the cells seen, not the table.

    `k` and `v` have no rows where the pool already holds all that is seen. `chunk` is the length of each of
    `cells.chunks`.
    """
    if (
        (len(q), q.shape[2], q.shape[1] % k.shape[1]) != (cells.own.size, k.shape[2], 0)
        or not k.shape[:2] == v.shape[:2] == (len(k) and len(q), pool.keys.shape[2])
        or not _fits(pool, k.shape[2], v.shape[2])
    ):
        raise ValueError(f"the shapes {q.shape}, {k.shape} and {v.shape} do not fit the rows or the pool")
    kernel = (backend.kernels.attention if extras is None else None) or plain_attention
    compute = with_gradient_of(
        _definition, divided(kernel) if backend.mesh else kernel, chunk=chunk, backend=backend
    )
    scoring = Scoring(jnp.float32(scale), None if softcap is None else jnp.float32(softcap), sink_logits)
    return compute(q, k, v, pool, jnp.int32(layer), table, cells, scoring, extras)


def _fits(pool: Pool, key_dim: int, value_dim: int) -> bool:
    per_code = 2 if pool.format == "q4" else 1
    key_width, value_width = pool.keys.shape[3] * per_code, pool.values.shape[4] * per_code
    return key_dim <= key_width and value_dim <= (value_width or key_width)


def _definition(
    q: Queries,
    k: Keys,
    v: Values,
    pool: Pool,
    layer: Index,
    table: Table,
    cells: Cells,
    scoring: Scoring,
    extras: Extras | None,
    chunk: int,
    backend: Backend,
    skip_unseen: bool = False,
    share: bool = False,
) -> tuple[Outputs | tuple[Outputs, LogTotals], Pool]:
    """`skip_unseen` makes the loop's length depend on the data, which reverse differentiation forbids.

    For `share`, see `mesh_cache.divided`.
    """
    cells = cells.by_row()
    for cell in (cells.own, cells.copy) if len(k) else ():
        pages = jnp.where((cell >= 0) & (cells.own >= 0), table[cells.sequence, cell // PAGE], -1)
        pool = pool.write(layer, pages.ravel(), cell.ravel() % PAGE, k, v)

    def attend(q: Float[Array, "groups span kv_heads sharing key_dim"], cells: Cells) -> tuple[Array, Array]:
        if share:
            blocks = own_blocks(table[cells.sequence[:, 0]], cells.own, cells.first, cells.prefix)
        else:
            blocks = (
                seen_blocks(cells.own, cells.first, cells.prefix)
                if skip_unseen
                else all_blocks(table.shape[1])
            )
        return _attend(q, v.shape[2], pool, layer, table, cells, scoring, extras, chunk, backend, blocks)

    grouped = q.reshape(*cells.own.shape, k.shape[1], -1, q.shape[2])
    if backend.batch_invariant:  # one program for every row, so that its bits do not depend on the batch
        rows = jax.tree.map(lambda a: a.reshape(len(q), 1, 1, *a.shape[2:]), (grouped, cells))
        out, log_totals = jax.lax.map(lambda row: attend(*row), rows)
    else:
        out, log_totals = attend(grouped, cells)
    out = out.reshape(*q.shape[:2], -1)
    return (out, log_totals.reshape(q.shape[:2])) if share else out, pool


plain_attention = partial(_definition, skip_unseen=True)


def _attend(
    q: Float[Array, "groups span kv_heads sharing key_dim"],
    value_dim: int,
    pool: Pool,
    layer: Index,
    table: Table,
    cells: Cells,
    scoring: Scoring,
    extras: Extras | None,
    chunk: int,
    backend: Backend,
    blocks: Blocks,
) -> tuple[
    Float[Array, "groups span kv_heads sharing value_dim"], Float[Array, "groups span kv_heads sharing"]
]:
    """A running softmax over blocks of cells, so that memory does not grow with the length."""
    groups, span, kv_heads, sharing, key_dim = q.shape
    block, sequence, (count, entries_of) = BLOCK_PAGES * PAGE, cells.sequence[:, :1], blocks
    own, first, prefix = (a[..., None] for a in (cells.own, cells.first, cells.prefix))

    def absorb(index: Index, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, out = carry
        entries = entries_of(index)
        cell = (entries[..., None] * PAGE + jnp.arange(PAGE)[None, None]).reshape(-1, block)
        keys, values = (
            a.transpose(0, 1, 3, 2, 4).reshape(groups, block, kv_heads, -1)
            for a in pool.read(layer, table[sequence, entries])
        )
        visible = (cell[:, None] <= own) & ((cell[:, None] < prefix) | (cell[:, None] >= first))
        if cells.chunks is not None:
            flags = jnp.take_along_axis(cells.chunks, cell[:, None] // chunk, 2, fill_value=False)
            visible &= flags | (cell[:, None] // chunk == own // chunk)
        if extras and extras.present is not None:
            visible &= extras.present[sequence, cell][:, None]

        def by_distance(table: Float[Array, "distances heads ..."]) -> Array:
            assert extras
            distance = (
                extras.positions[cells.sequence, cells.own][..., None]
                - extras.positions[sequence, cell][:, None]
            )
            split = table.reshape(len(table), kv_heads, sharing, *table.shape[2:])
            return split[jnp.clip(distance, 0, len(table) - 1)]

        scores = backend.einsum("gthsd,gchd->gtchs", q, keys[..., :key_dim])
        if extras and extras.relative_keys is not None:
            scores += backend.einsum("gthsd,gtchsd->gtchs", q, by_distance(extras.relative_keys))
        scores *= scoring.scale
        if scoring.softcap is not None:
            scores = scoring.softcap * jnp.tanh(scores / scoring.softcap)
        if extras and extras.bias is not None:
            scores += by_distance(extras.bias)
        # A cell that a row does not see may hold anything, and zero times NaN is not zero.
        values, usable = values[..., :value_dim], visible.any(1)[..., None]
        if span > 1:  # so where rows differ, a NaN moves to the scores, which each row masks for itself
            usable = ~jnp.isnan(values).any(3)
            scores = jnp.where(usable[:, None, :, :, None], scores, jnp.nan)
        values = jnp.where(usable[..., None], values, 0)
        scores = jnp.where(visible[..., None, None], scores, -jnp.inf)

        top = jax.lax.stop_gradient(jnp.maximum(peak, scores.max(2)))
        weights, shrink = jnp.exp(scores - top[:, :, None]), jnp.exp(peak - top)
        out = out * shrink[..., None] + backend.einsum("gtchs,gchd->gthsd", weights, values)
        if extras and extras.relative_values is not None:
            out += backend.einsum("gtchs,gtchsd->gthsd", weights, by_distance(extras.relative_values))
        return top, total * shrink + weights.sum(2), out

    zeros = jnp.zeros(q.shape[:-1], jnp.float32)
    carry = (zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros((*zeros.shape, value_dim), jnp.float32))
    if scoring.sink_logits is not None:
        sinks = zeros + scoring.sink_logits.reshape(1, 1, kv_heads, sharing)
        carry = (peak := jax.lax.stop_gradient(sinks), jnp.exp(sinks - peak), carry[2])
    peak, total, out = jax.lax.fori_loop(0, count, absorb, carry)
    return out / jnp.where(total == 0, 1, total)[..., None], peak + jnp.log(total)
