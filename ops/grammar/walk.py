"""Runs the automaton over the bytes of tokens, many at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped, UInt8

from jaxir.ops.backend import XLA, Backend
from jaxir.ops.grammar import layout
from jaxir.ops.grammar.layout import Column

State = Int[Array, "batch state"]
Lanes = Int[Array, "..."]


class Tokens(NamedTuple):
    """A vocabulary. A group is a run of `order` whose tokens share their kinds and first two bytes."""

    data: UInt8[Array, " bytes"]
    start: Int[Array, " vocab"]
    length: Int[Array, " vocab"]
    characters: Int[Array, " vocab"]
    kinds: UInt8[Array, " vocab"]
    is_control: Bool[Array, " vocab"]
    is_end: Bool[Array, " vocab"]
    order: Int[Array, " spelled"]
    group_first: Int[Array, " groups"]
    group_second: Int[Array, " groups"]
    """`END` for tokens of one byte."""
    group_kinds: Int[Array, " groups"]
    group_longest: Int[Array, " groups"]
    group_start: Int[Array, " groups"]
    group_size: Int[Array, " groups"]


class Tables(NamedTuple):
    """The automata of a batch, one after another in `pool`."""

    tokens: Tokens
    pool: Int[Array, "nodes columns"]
    suspects: Int[Array, " nodes"]
    """Lists of tokens, which an automaton points into from its base."""
    base: Int[Array, " batch"]
    """Where each row's automaton starts. Index it to give several states the same one."""

    def at(self, base: Lanes, node: Lanes, column: Lanes | int) -> Lanes:
        return take(self.pool.ravel(), (base + node) * layout.COLUMNS + column)


class Cursor(NamedTuple):
    """States taken apart, each with the base of its automaton."""

    base: Lanes
    node: Lanes
    characters: Lanes
    depth: Lanes
    stack: Int[Array, "... depth"]

    @classmethod
    def of(cls, tables: Tables, state: State) -> "Cursor":
        return cls(
            jnp.broadcast_to(tables.base, len(state)), state[:, 0], state[:, 1], state[:, 2], state[:, 3:]
        )

    def top(self, below: Lanes | int = 0) -> Lanes:
        return take(self.stack.ravel(), jnp.arange(len(self.stack)) * layout.DEPTH + self.depth - 1 - below)


_Carry = tuple[Array, Cursor, Array]


def take(values: Shaped[Array, "size ..."], index: Lanes) -> Shaped[Array, "..."]:
    """A gather that clamps, so that the indices of idle lanes do not matter."""
    return values.at[index].get(mode="clip", wrap_negative_indices=False)


def initial_state(batch: int) -> State:
    """Every automaton starts from zeros. A state holds nothing of the pool, so it outlives a restacking."""
    return jnp.zeros((batch, layout.STATE_SIZE), jnp.int32)


def advance(tables: Tables, state: State, tokens: Int[Array, " batch"], backend: Backend = XLA) -> State:
    """The states after these tokens. An end token, a rejected one or one out of range changes nothing."""
    kernel = backend.kernels.advance
    return kernel(tables, state, tokens, backend=backend) if kernel else _advance(tables, state, tokens)


@jax.jit
def _advance(tables: Tables, state: State, tokens: Int[Array, " batch"]) -> State:
    known = (tokens >= 0) & (tokens < len(tables.tokens.length))
    after, legal = walk(tables, Cursor.of(tables, state), tokens, known)
    moved = jnp.concatenate([jnp.stack([after.node, after.characters, after.depth], 1), after.stack], 1)
    return jnp.where(legal[:, None], moved, state)


def is_complete(tables: Tables, state: State) -> Bool[Array, " batch"]:
    """Whether the output may end here."""
    cursor = Cursor.of(tables, state)
    _, move, popped = find_move(tables, cursor.base, cursor.node, cursor.top(), layout.END)
    return cursor.depth - popped < move >> layout.HEADROOM_SHIFT


def find_move(
    tables: Tables, base: Lanes, node: Lanes, top: Lanes, symbol: Lanes | int
) -> tuple[Lanes, Lanes, Lanes]:
    """The node that reads the symbol, its move, and how much of the stack goes if a rule had to end first."""
    move = tables.at(base, node, symbol)
    popped = move & layout.POP != 0
    reader = jnp.where(popped, tables.at(base, top + (move & layout.TARGET), Column.RETURN), node)
    return (
        reader,
        tables.at(base, reader, symbol),
        jnp.where(popped, 1 + tables.at(base, node, Column.WORDS), 0),
    )


def _read_byte(
    tables: Tables, before: Cursor, byte: Int[Array, " lanes"], reading: Bool[Array, " lanes"]
) -> tuple[Cursor, Int[Array, " lanes"], Bool[Array, " lanes"]]:
    """The cursors after a byte, the moves, and whether those were legal."""
    reader, move, popped = find_move(tables, before.base, before.node, before.top(), byte)
    node, depth = move & layout.TARGET, before.depth - popped
    pushed = reading & (move & layout.PUSH != 0)
    characters = jnp.where(pushed | (popped > 0), 0, before.characters) + (move & layout.COUNT != 0).astype(
        jnp.int32
    )
    columns = jnp.arange(Column.FRAME, Column.CEILING + 1)[:, None]
    rows = jnp.stack([reader, reader, reader, node, node])
    frame, words, mark, guard, ceiling = tables.at(before.base[None], rows, columns)
    legal = (depth < move >> layout.HEADROOM_SHIFT) & (characters <= ceiling)

    word, bit = jnp.divmod(mark, layout.KEYS_PER_WORD)
    above = jnp.arange(layout.DEPTH)[None] - depth[:, None]
    marked = before.stack | jnp.where(
        (above == -2 - word[:, None]) & (mark >= 0)[:, None], 1 << bit[:, None], 0
    )
    fresh = jnp.where(above == words[:, None], frame[:, None], 0)
    grown = jnp.where((above >= 0) & (above <= words[:, None]), fresh, marked)
    after = Cursor(
        before.base,
        jnp.where(reading, node, before.node),
        jnp.where(reading, characters, before.characters),
        jnp.where(reading, depth + jnp.where(pushed, 1 + words, 0), before.depth),
        jnp.where(pushed[:, None], grown, before.stack),
    )
    verdict = _run_guard(tables, after, jnp.where(reading & legal, guard, layout.ADMIT))
    after = after._replace(node=jnp.where(verdict <= layout.TURN, layout.TURN - verdict, after.node))
    return after, move, legal & (verdict != layout.REFUSE)


def _run_guard(tables: Tables, cursor: Cursor, guard: Int[Array, " lanes"]) -> Int[Array, " lanes"]:
    def test(row: Lanes) -> Lanes:
        columns = jnp.arange(Column.TEST_WORD, Column.TEST_ELSE + 1)[:, None]
        word, bits, then, otherwise = tables.at(cursor.base[None], row[None], columns)
        holds = jnp.where(word == layout.DEPTH_TEST, cursor.depth < bits, cursor.top(1 + word) & bits == bits)
        return jnp.where(row > 0, jnp.where(holds, then, otherwise), row)

    return jax.lax.while_loop(lambda row: (row > 0).any(), test, guard)


def walk(
    tables: Tables, cursor: Cursor, tokens: Int[Array, " lanes"], wanted: Bool[Array, " lanes"]
) -> tuple[Cursor, Bool[Array, " lanes"]]:
    """Read one token in each wanted lane, and say whether it was legal. It stops once all are decided."""
    vocabulary = tables.tokens
    start, length = take(vocabulary.start, tokens), take(vocabulary.length, tokens)
    needed = jnp.where(take(vocabulary.is_control, tokens), layout.VERBATIM, 0)

    def step(carry: _Carry) -> _Carry:
        index, before, legal = carry
        byte = take(vocabulary.data, start + index).astype(jnp.int32)
        reading = legal & (index < length)
        after, move, fits = _read_byte(tables, before, byte, reading)
        return index + 1, after, legal & (~reading | (fits & (move & needed == needed)))

    def undecided(carry: _Carry) -> Bool[Array, ""]:
        return (carry[2] & (carry[0] < length)).any()

    _, after, legal = jax.lax.while_loop(undecided, step, (jnp.int32(0), cursor, wanted))
    return after, legal
