"""Prepares a vocabulary for the device, and grammars for that vocabulary."""

import codecs
from collections.abc import Collection, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxir.ops.grammar import Tables, Tokens, layout
from jaxir.ops.grammar.layout import Column, Kind
from jaxir.schema.grammar import Grammar
from jaxir.schema.syntax import until
from jaxir.schema.table import Table

SMALLEST_BUCKET = 4096

_BYTE_KINDS = np.array([Kind.SPECIAL] * 0x80 + [Kind.WIDE] * 0x80, np.uint8)
for _kind, _members in layout.CHARACTER_KINDS.items():
    _BYTE_KINDS[list(_members)] = _kind


class Bound(NamedTuple):
    table: Table
    suspects: list[int]

    @property
    def rows(self) -> int:
        return max(len(self.table), len(self.suspects))


class Vocabulary:
    """A model's tokens as grammars see them. Make one for each model: it uploads them once."""

    def __init__(
        self, token_bytes: Sequence[bytes], control_ids: Collection[int], end_ids: Collection[int], size: int
    ) -> None:
        ends = set(end_ids)
        texts = [b"" if i in ends else text for i, text in enumerate(token_bytes[:size])]
        texts += [b""] * (size - len(texts))
        self._lengths = lengths = np.array([len(text) for text in texts], np.int32)
        self._starts = starts = np.cumsum(lengths, dtype=np.int32) - lengths
        self._data = data = np.frombuffer(b"".join(texts) + b"\0\0", np.uint8)
        self._owners = owners = np.repeat(np.arange(size), lengths)
        is_control, is_end = np.isin(np.arange(size), [*control_ids]), np.isin(np.arange(size), [*ends])

        characters = np.bincount(owners[data[:-2] & 0xC0 != 0x80], minlength=size).astype(np.int32)
        kinds = np.zeros(size, np.uint8)
        np.bitwise_or.at(kinds, owners, _BYTE_KINDS[data[:-2]])
        odd = [i for i in np.flatnonzero(kinds & Kind.WIDE) if not _is_plain(texts[i])]
        kinds[odd] |= Kind.SPECIAL.value
        kinds[is_control | (lengths == 0)] |= Kind.SPECIAL.value

        second = np.where(lengths > 1, data[starts + 1].astype(np.int32), layout.END)
        keys = data[starts].astype(np.int32) << 17 | second << 8 | kinds
        order = np.flatnonzero(lengths)[np.argsort(keys[lengths > 0], kind="stable")]
        groups, group_starts, group_sizes = np.unique(keys[order], return_index=True, return_counts=True)
        longest = np.maximum.reduceat(characters[order], group_starts)
        columns = [groups >> 17, groups >> 8 & 0x1FF, groups & 0xFF, longest, group_starts, group_sizes]
        by_token = data, starts, lengths, characters, kinds, is_control, is_end
        by_group = [array.astype(np.int32) for array in [order, *columns]]
        with jax.ensure_compile_time_eval():  # a vocabulary outlives any trace that first asks for it
            self._tokens = Tokens(*jax.device_put([*by_token, *by_group]))
        self._free = Grammar(until(None, may_end=True))
        self._bound: WeakKeyDictionary[Grammar, Bound] = WeakKeyDictionary()

    def bind(self, grammar: Grammar) -> Bound:
        """Find the tokens that may overrun the grammar's markers. The result lasts as long as the grammar."""
        if grammar not in self._bound:
            self._bound[grammar] = self._bind(grammar._table)
        return self._bound[grammar]

    def rows(self, grammars: Sequence[Grammar | None]) -> int:
        """That a batch's tables need."""
        return sum(self.bind(grammar or self._free).rows for grammar in set(grammars))

    def stack(self, grammars: Sequence[Grammar | None], smallest: int | None = None) -> Tables:
        """The device tables for a batch, with None for a free row. It binds what is not bound yet.

        Rows with the same grammar share its table. The size is `smallest` times a power of four.
        """
        rows = [grammar or self._free for grammar in grammars]
        bases, size = {}, 0
        for grammar in dict.fromkeys(rows):
            bases[grammar] = size
            size += self.bind(grammar).rows
        bucket = smallest or SMALLEST_BUCKET
        while bucket < size:
            bucket *= 4
        pool, suspects = np.zeros((bucket, layout.COLUMNS), np.int32), np.zeros(bucket, np.int32)
        for grammar, base in bases.items():
            table, listed = self.bind(grammar)
            pool[base : base + len(table)] = table
            suspects[base : base + len(listed)] = listed
        row_bases = np.array([bases[row] for row in rows], np.int32)
        return Tables(self._tokens, *jax.device_put((pool, suspects, row_bases)))

    def _bind(self, table: Table) -> Bound:
        is_free = table[:, Column.KINDS] == Kind.ANY
        free = np.flatnonzero(is_free)
        exits = (~is_free[table[free, :256] & layout.TARGET]).any(0)
        if not exits.any():
            return Bound(table, [])
        overruns = exits[self._data[:-2]]
        overruns[(self._starts + self._lengths - 1)[self._lengths > 0]] = False
        tokens = np.unique(self._owners[overruns])
        blocks = np.array_split(free, len(free) // 256 + 1)
        lists = [tuple(tokens[row]) for block in blocks for row in self._leaving(table, block, tokens)]
        starts, suspects = {}, list[int]()
        for listed in dict.fromkeys(lists):
            starts[listed] = len(suspects)
            suspects += listed
        table = table.copy()
        table[free, Column.SUSPECTS_START] = [starts[listed] for listed in lists]
        table[free, Column.SUSPECTS_SIZE] = [len(listed) for listed in lists]
        return Bound(table, suspects)

    def _leaving(
        self, table: Table, states: Int[np.ndarray, " states"], tokens: Int[np.ndarray, " tokens"]
    ) -> Bool[np.ndarray, "states tokens"]:
        """Whether each token leaves free text from each state, with bytes to spare."""
        leaving = np.zeros((len(states), len(tokens)), bool)
        nodes = np.repeat(states[:, None], len(tokens), 1)
        is_free = table[:, Column.KINDS] == Kind.ANY
        for index in range(self._lengths[tokens].max(initial=0) - 1):
            going = np.flatnonzero(self._lengths[tokens] > index + 1)
            moves = table[nodes[:, going], self._data[self._starts[tokens[going]] + index][None]]
            nodes[:, going] = after = moves & layout.TARGET
            leaving[:, going] |= ~is_free[after]
        return leaving


def _is_plain(data: bytes) -> bool:
    """Whether these bytes are the start of valid UTF-8, and hold none of the wide spaces."""
    try:
        text, used = codecs.utf_8_decode(data, "strict", False)
    except UnicodeDecodeError:
        return False
    surrogate = b"\xed\xa0" <= data[used:] < b"\xee"  # the decoder would refuse it only at its last byte
    return not surrogate and set(text).isdisjoint(layout.WIDE_SPACES)
