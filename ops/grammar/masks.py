"""Which tokens are legal next.

A node settles most of the vocabulary by the kinds of character in each token. Of the rest, the first two
bytes rule out nearly all. What remains, of all rows together, is walked a few lanes at a time.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxir.ops.grammar import layout
from jaxir.ops.grammar.layout import Column, Kind
from jaxir.ops.grammar.walk import Cursor, State, Tables, find_move, is_complete, take, walk

LANES = 256

Mask = Bool[Array, "batch vocab"]


def mask(tables: Tables, state: State) -> Mask:
    """The legal tokens of each row. End tokens are legal exactly where the output is complete."""
    tokens, cursor = tables.tokens, Cursor.of(tables, state)

    def column(name: Column) -> Int[Array, " batch"]:
        return tables.at(cursor.base, cursor.node, name)

    kinds = jnp.where(cursor.depth < column(Column.HEADROOM), column(Column.KINDS), 0)
    room = column(Column.ROOM) - cursor.characters
    settled = tokens.kinds[None] & (~kinds).astype(jnp.uint8)[:, None] == 0
    settled &= tokens.characters[None] <= room[:, None]
    settled = jnp.where(tokens.is_end[None], is_complete(tables, state)[:, None], settled)
    all_free = ((kinds == Kind.ANY) & (column(Column.SUSPECTS_SIZE) == 0)).all()
    return jax.lax.cond(all_free, lambda: settled, lambda: _walk_rest(tables, cursor, kinds, settled))


def _open_groups(tables: Tables, cursor: Cursor, kinds: Int[Array, " batch"]) -> Bool[Array, "batch groups"]:
    """The groups that `kinds` does not settle, and whose first two bytes may be legal."""
    tokens, base = tables.tokens, cursor.base[:, None]
    _, first, _ = find_move(tables, base, cursor.node[:, None], cursor.top()[:, None], jnp.arange(256)[None])
    first = first.at[:, tokens.group_first].get(mode="clip", wrap_negative_indices=False)
    second = tables.at(base, first & layout.TARGET, tokens.group_second[None])
    unsettled = tokens.group_kinds[None] & ~kinds[:, None] != 0
    return unsettled & (first != 0) & ((second != 0) | (tokens.group_second[None] == layout.END))


def _walk_rest(tables: Tables, cursor: Cursor, kinds: Int[Array, " batch"], settled: Mask) -> Mask:
    tokens, groups = tables.tokens, len(tables.tokens.group_size)
    suspects_start = tables.at(cursor.base, cursor.node, Column.SUSPECTS_START)
    suspects_size = tables.at(cursor.base, cursor.node, Column.SUSPECTS_SIZE)
    sizes = jnp.where(_open_groups(tables, cursor, kinds), tokens.group_size[None], 0)
    # A row's suspects are one more group.
    sizes = jnp.concatenate([sizes, suspects_size[:, None]], 1).ravel()
    ends = jnp.cumsum(sizes)

    def body(carry: tuple[Array, Mask]) -> tuple[Array, Mask]:
        done, allowed = carry
        lane = done + jnp.arange(LANES, dtype=jnp.int32)
        run = jnp.searchsorted(ends, lane, side="right", method="scan_unrolled")
        offset = lane - take(ends, run) + take(sizes, run)
        row, group = jnp.divmod(run, groups + 1)
        lanes = Cursor(*(part.at[row].get(mode="clip") for part in cursor))
        suspect = tables.at(lanes.base, take(suspects_start, row) + offset, Column.SUSPECT)
        token = jnp.where(
            group == groups, suspect, take(tokens.order, take(tokens.group_start, group) + offset)
        )
        _, legal = walk(tables, lanes, token, lane < ends[-1])
        return done + LANES, allowed.at[row, token].set(legal, mode="drop")

    return jax.lax.while_loop(lambda carry: carry[0] < ends[-1], body, (jnp.int32(0), settled))[1]
