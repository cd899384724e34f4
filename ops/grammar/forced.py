"""The text that a grammar leaves no choice about, as tokens."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxir.ops.backend import XLA, Backend
from jaxir.ops.grammar import layout
from jaxir.ops.grammar.masks import mask
from jaxir.ops.grammar.walk import State, Tables, Tokens, advance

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
        _forced_bytes(tables, state, wanted, backend),
        state,
        jnp.full((len(state), count), -1, jnp.int32),
    )
    return jax.lax.while_loop(lambda carry: (carry[0] < count) & carry[1].any(), spell, start)[3]


def _forced_bytes(tables: Tables, state: State, wanted: Bool[Array, " batch"], backend: Backend) -> _Lanes:
    tables, symbols = tables._replace(tokens=_symbols()), jnp.arange(layout.SYMBOLS)[None]

    def read(carry: tuple[State, Array, _Lanes]) -> tuple[State, Array, _Lanes]:
        state, going, count = carry
        # JSON may escape any character, but no model does.
        options = mask(tables, state, backend) & (symbols != ord("\\"))
        byte = jnp.where(options, symbols, 0).max(1)
        going &= (options.sum(1) == 1) & (byte != layout.END) & (count < _LONGEST)
        return advance(tables, state, byte, backend), going, count + going.astype(jnp.int32)

    return jax.lax.while_loop(
        lambda carry: carry[1].any(), read, (state, wanted, jnp.zeros(len(state), jnp.int32))
    )[2]


def _symbols() -> Tokens:
    """A vocabulary of each byte and `END`, all of a kind that needs a walk."""
    ids = np.arange(layout.SYMBOLS, dtype=np.int32)
    length, byte, ones = (ids < layout.END).astype(np.int32), ids[: layout.END], np.ones(layout.END, np.int32)
    kinds, is_control = np.full(layout.SYMBOLS, layout.Kind.SPECIAL, np.uint8), np.zeros(layout.SYMBOLS, bool)
    by_token = byte.astype(np.uint8), ids, length, length, kinds, is_control, ids == layout.END
    by_group = byte, byte, ones * layout.END, ones * layout.Kind.SPECIAL.value, ones, byte, ones
    return Tokens(*map(jnp.asarray, by_token + by_group))
