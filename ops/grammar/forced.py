"""The text that a grammar leaves no choice about, as tokens."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxir.ops.backend import XLA, Backend
from jaxir.ops.grammar import layout
from jaxir.ops.grammar.masks import mask
from jaxir.ops.grammar.walk import Cursor, State, Tables, advance, find_move, read_byte

_LONGEST = 128  # bytes
_Lanes = Int[Array, " batch"]


def forced_tokens(
    tables: Tables, state: State, wanted: Bool[Array, " batch"], count: int, backend: Backend = XLA
) -> Int[Array, "batch count"]:
    """That text as the longest tokens that spell it, then -1. A model is free to spell it otherwise."""
    lengths = tables.tokens.length

    def spell(carry: tuple[Array, _Lanes, State, Array]) -> tuple[Array, _Lanes, State, Array]:
        index, left, state, tokens = carry
        usable = jnp.where(mask(tables, state, backend) & (lengths[None] <= left[:, None]), lengths[None], 0)
        longest = usable.max(1)
        token = jnp.where(
            (usable == longest[:, None]) & (usable > 0), jnp.arange(len(lengths))[None], -1
        ).max(1)
        left = jnp.where(token >= 0, left - longest, 0)
        return index + 1, left, advance(tables, state, token, backend), tokens.at[:, index].set(token)

    start = (
        jnp.int32(0),
        _forced_bytes(tables, state, wanted),
        state,
        jnp.full((len(state), count), -1, jnp.int32),
    )
    return jax.lax.while_loop(lambda carry: (carry[0] < count) & carry[1].any(), spell, start)[3]


def _forced_bytes(tables: Tables, state: State, wanted: Bool[Array, " batch"]) -> _Lanes:
    symbols = jnp.arange(layout.SYMBOLS)[None]

    def read(carry: tuple[Cursor, Array, _Lanes]) -> tuple[Cursor, Array, _Lanes]:
        cursor, going, count = carry
        _, moves, _ = find_move(
            tables, cursor.base[:, None], cursor.node[:, None], cursor.top()[:, None], symbols
        )
        options = (moves != 0) & (symbols != ord("\\"))  # JSON may escape any character, but no model does
        byte = jnp.where(options, symbols, 0).max(1)
        going &= (options.sum(1) == 1) & (byte != layout.END) & (count < _LONGEST)
        cursor, _, fits = read_byte(tables, cursor, byte, going)
        return cursor, going & fits, count + (going & fits).astype(jnp.int32)

    start = (Cursor.of(tables, state), wanted, jnp.zeros(len(state), jnp.int32))
    return jax.lax.while_loop(lambda carry: carry[1].any(), read, start)[2]
