"""Which tokens are legal next.

A node settles most of the vocabulary by the kinds of character in each token. Of the rest, the first two
bytes rule out nearly all. What remains, of all rows together, is walked a few lanes at a time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxir.ops.backend import XLA, Backend
from jaxir.ops.grammar import layout
from jaxir.ops.grammar.layout import Column, Kind
from jaxir.ops.grammar.walk import Cursor, State, Tables, Tokens, find_move, is_complete, take, walk

LANES = 256

Mask = Bool[Array, "batch vocab"]


class _Rows(NamedTuple):
    """What each row's node says."""

    kinds: Int[Array, " batch"]
    room: Int[Array, " batch"]
    sure: Int[Array, " batch"]
    """A token with more characters than this is not settled by its kinds."""
    suspects_start: Int[Array, " batch"]
    suspects_size: Int[Array, " batch"]
    complete: Bool[Array, " batch"]


def mask(tables: Tables, state: State, backend: Backend = XLA) -> Mask:
    """The legal tokens of each row. End tokens are legal exactly where the output is complete."""
    kernel = backend.kernels.mask
    return kernel(tables, state, backend=backend) if kernel else _mask(tables, state)


@jax.jit
def _mask(tables: Tables, state: State) -> Mask:
    tokens, rows = tables.tokens, _read_rows(tables, state)
    listed, ends = jnp.concatenate([tokens.order, tables.suspects]), _queue(tables, state, rows)

    def body(carry: tuple[Array, Mask]) -> tuple[Array, Mask]:
        done, allowed = carry
        row, token, legal = _decide(tables, state, rows, listed, ends, done)
        return done + LANES, allowed.at[row, token].set(legal, mode="drop", wrap_negative_indices=False)

    settled = _settle(tokens, rows)
    return jax.lax.while_loop(lambda carry: carry[0] < ends[-1], body, (jnp.int32(0), settled))[1]


def _read_rows(tables: Tables, state: State) -> _Rows:
    cursor = Cursor.of(tables, state)
    columns = jnp.arange(Column.KINDS, Column.SUSPECTS_SIZE + 1)[:, None]
    kinds, run, room, slack, headroom, start, size = tables.at(cursor.base[None], cursor.node[None], columns)
    room -= cursor.characters
    return _Rows(
        kinds=jnp.where(cursor.depth < headroom, kinds, 0),
        room=jnp.minimum(run, room),
        sure=jnp.where(slack > 0, room - slack, layout.UNLIMITED),
        suspects_start=start,
        suspects_size=size,
        complete=is_complete(tables, state),
    )


def _settle(tokens: Tokens, rows: _Rows) -> Mask:
    known = tokens.kinds[None] & (~rows.kinds).astype(jnp.uint8)[:, None] == 0
    fits = tokens.characters[None] <= rows.room[:, None]
    return jnp.where(tokens.is_end[None], rows.complete[:, None], known & fits)


def _queue(tables: Tables, state: State, rows: _Rows) -> Int[Array, " runs"]:
    """Where each row's each group ends in the queue of tokens to walk. Its suspects are one more group."""
    tokens, cursor = tables.tokens, Cursor.of(tables, state)

    def sizes() -> Int[Array, "batch groups"]:
        base, node, top = cursor.base[:, None], cursor.node[:, None], cursor.top()[:, None]
        _, moves, _ = find_move(tables, base, node, top, jnp.arange(256)[None])
        first = take(moves.ravel(), 256 * jnp.arange(len(state))[:, None] + tokens.group_first[None])
        second = tables.at(base, first & layout.TARGET, tokens.group_second[None])
        possible = (first != 0) & ((second != 0) | (tokens.group_second[None] == layout.END))
        unsettled = tokens.group_kinds[None] & ~rows.kinds[:, None] != 0
        unsettled |= tokens.group_longest[None] > rows.sure[:, None]
        return jnp.where(possible & unsettled, tokens.group_size[None], 0)

    def ends() -> Int[Array, " runs"]:
        return jnp.cumsum(jnp.concatenate([sizes(), rows.suspects_size[:, None]], 1).ravel())

    idle = ((rows.kinds == Kind.ANY) & (rows.suspects_size == 0)).all()
    return jax.lax.cond(idle, lambda: jnp.zeros(len(state) * (len(tokens.group_size) + 1), jnp.int32), ends)


def _decide(
    tables: Tables,
    state: State,
    rows: _Rows,
    listed: Int[Array, " ids"],
    ends: Int[Array, " runs"],
    done: Int[Array, ""],
) -> tuple[Int[Array, " lanes"], Int[Array, " lanes"], Bool[Array, " lanes"]]:
    """The next tokens of the queue: their rows, their ids, and whether they are legal."""
    tokens, groups = tables.tokens, len(tables.tokens.group_size)
    lane = done + jnp.arange(LANES, dtype=jnp.int32)
    run = jnp.searchsorted(ends, lane, side="right")
    offset = lane - jnp.where(run > 0, take(ends, run - 1), 0)
    row, group = jnp.divmod(run, groups + 1)
    lanes = Cursor(*(take(part, row) for part in Cursor.of(tables, state)))
    suspects_start = len(tokens.order) + lanes.base + take(rows.suspects_start, row)
    start = jnp.where(group == groups, suspects_start, take(tokens.group_start, group))
    token = take(listed, start + offset)
    return row, token, walk(tables, lanes, token, lane < ends[-1])[1]
