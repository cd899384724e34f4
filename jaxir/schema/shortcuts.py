"""Finds, for each state of a text's automaton, the kinds of token that a mask can settle without a walk."""

from bisect import bisect_left
from typing import NamedTuple

from jaxir.ops.grammar.layout import CHARACTER_KINDS, UNLIMITED, WIDE_SPACES, Kind
from jaxir.schema.automata import Dfa, Edge
from jaxir.schema.limits import spend

# Sets of characters are bits: one for each of ASCII, and one for all the others.
_WIDE_BIT = 1 << 0x80
_BITS = {kind: sum(1 << byte for byte in members) for kind, members in CHARACTER_KINDS.items()}
_BITS[Kind.WIDE] = _WIDE_BIT
_SPACES = sorted(map(ord, WIDE_SPACES))
_WIDE_COUNT = 0x110000 - 0x800 - 0x80 - len(_SPACES)


class Shortcut(NamedTuple):
    """Text made of these kinds of character is legal exactly if it has at most `run` of them."""

    kinds: int = 0
    run: int = UNLIMITED
    slack: int = 0
    """The most characters that a match may still need after such text."""


def find_shortcuts(text: Dfa, owed: list[int], closer: str = "") -> list[Shortcut]:
    """`owed` has the characters that each state still needs, as far as they count against a length.

    No shortcut has the kind of the first character of `closer`, which ends the text.
    """
    first = 1 << min(ord(closer[0]), 0x80) if closer else 0
    usable = ~sum(kind for kind, bits in _BITS.items() if bits & first)
    whole, followers = [0] * len(text.edges), {}
    # States are numbered breadth first, so in reverse a chain is settled in one pass.
    for state, row in reversed(list(enumerate(text.edges))):
        spend(2 + len(row))
        if kinds := _covered(row) & usable:
            taken = sum(bits for kind, bits in _BITS.items() if kind & kinds)
            whole[state], followers[state] = kinds, {edge[2] for edge in row if _bits(edge) & taken}

    endless, slack, before = whole.copy(), [0] * len(whole), None
    while (endless, slack) != before:
        spend(1 + len(whole) // 16 + sum(map(len, followers.values())) // 2)
        before = endless.copy(), slack.copy()
        for state, targets in followers.items():
            for target in targets:
                endless[state] &= endless[target]
                slack[state] = max(slack[state], slack[target], owed[target])

    shortcuts = [Shortcut(kinds, UNLIMITED, needed) for kinds, needed in zip(endless, slack, strict=True)]
    for state, targets in followers.items():
        if endless[state]:
            continue
        after = [shortcuts[to] if to in followers else Shortcut(_absent(text.edges[to]), 0) for to in targets]
        kinds = whole[state]
        for shortcut in after:
            kinds &= shortcut.kinds
        if kinds and len({shortcut.run for shortcut in after}) == 1:
            shortcuts[state] = Shortcut(kinds, min(after[0].run + 1, UNLIMITED), slack[state])
    return shortcuts


def _bits(edge: Edge[int]) -> int:
    return (2 << min(edge[1], 0x80)) - (1 << min(edge[0], 0x80))


def _covered(row: list[Edge[int]]) -> int:
    """The kinds of which every character has an edge."""
    if all(low == high != ord(" ") for low, high, _ in row):
        return 0
    present = sum(_bits(edge) & ~_WIDE_BIT for edge in row)
    wide = [range(max(low, 0x80), high + 1) for low, high, _ in row if high >= 0x80]
    if sum(len(span) - _count_spaces(span) for span in wide) == _WIDE_COUNT:
        present |= _WIDE_BIT
    return sum(kind for kind, bits in _BITS.items() if present & bits == bits)


def _count_spaces(span: range) -> int:
    return bisect_left(_SPACES, span.stop) - bisect_left(_SPACES, span.start)


def _absent(row: list[Edge[int]]) -> int:
    """The kinds of which no character has an edge."""
    return sum(kind for kind, bits in _BITS.items() if not any(_bits(edge) & bits for edge in row))
