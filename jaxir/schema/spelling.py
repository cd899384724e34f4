"""From automata over code points to automata over bytes: raw UTF-8, or a string with escapes."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jaxir.ops.grammar.layout import UNLIMITED
from jaxir.schema.automata import Dfa, Edge, distances, explore, reachable_labels
from jaxir.schema.limits import MAX_STATES, check_size, shared, spend
from jaxir.schema.shortcuts import Shortcut, find_shortcuts

Spans = tuple[Edge[int], ...]

_BACKSLASH = ord("\\")
_SHORT_ESCAPES = dict(zip(b'"/\\bfnrt', b'"/\\\b\f\n\r\t', strict=True))
# The first lead byte, the bytes that follow it, and the code points that take this form.
_UTF8 = [(0xC0, 1, 0x80, 0x7FF), (0xE0, 2, 0x800, 0xFFFF), (0xF0, 3, 0x10000, 0x10FFFF)]


class Spelled(NamedTuple):
    """An automaton over bytes. Its first states are those of the original, between characters."""

    dfa: Dfa
    shortcuts: list[Shortcut]
    """For each of those first states, the tokens that need no walk."""
    ceilings: list[int]
    """The most characters that may be complete on entering each state."""


def spell(
    text: Dfa,
    *,
    quote: str = "",
    multiline: bool = False,
    closer: str = "",
    most: float = math.inf,
    only_counted: bool = False,
) -> Spelled:
    """Spell a language in at most `most` characters. With a `quote`, it has JSON's escapes, and that ends it.

    `closer` is the text that the language itself ends with, if any. `only_counted` promises that every text
    short enough is the start of a match.
    """
    quoted, end = bool(quote), ord(quote or "\0")
    bare = [(0x20, end - 1), (end + 1, _BACKSLASH - 1), (_BACKSLASH + 1, 0x7F)] if quoted else [(0, 0x7F)]
    bare = [(ord("\t"), ord("\n"))] * multiline + bare
    needy = [
        (0, 0x1F),
        *sorted({(ord('"'), ord('"')), (end, end)}),
        (_BACKSLASH, _BACKSLASH),
        (0x80, 0x10FFFF),
    ]
    edges: list[list[Edge[int]]] = [[] for _ in text.edges]
    labels = [None] * len(edges) if quoted else list(text.labels)
    ceilings, owed = [UNLIMITED] * len(edges), [0] * len(edges)
    if most < UNLIMITED:
        left = distances(text)
        ceilings = [int(most) - left[state] for state in range(len(edges))]
        owed = owed if only_counted else [left[state] for state in range(len(edges))]
    tails: dict[Spans, list[Edge[int]]] = {}
    closed: dict[Any, int] = {}

    def add(row: list[Edge[int]], label: Any, ceiling: int) -> int:
        edges.append(row)
        labels.append(label)
        ceilings.append(ceiling)
        return len(edges) - 1

    def lead_bytes(spans: Spans) -> list[Edge[int]]:
        """Add the states inside characters of several bytes, and return the edges into them."""
        targets = list(dict.fromkeys(target for *_, target in spans))
        order = {target: index + 1 for index, target in enumerate(targets)}
        template, reach = _template(tuple((low, high, order[to]) for low, high, to in spans), quote)
        place = [0] + [
            targets[label - 1] if label else add([], None, max(ceilings[targets[i - 1]] for i in ends) - 1)
            for label, ends in zip(template.labels[1:], reach[1:], strict=True)
        ]
        spend(len(template.edges) + sum(map(len, template.edges)) // 2)
        rows = [[(low, high, place[to]) for low, high, to in row] for row in template.edges]
        for state, row in zip(place[1:], rows[1:], strict=True):
            edges[state] += row
        return rows[0]

    for state, row in enumerate(text.edges):
        check_size(len(edges), MAX_STATES, "states")
        spend(4 + len(row))
        edges[state] += _within(row, bare)
        # A plain character needs no escape, so it gets one only where any character would do.
        anything = bool(row) and row[0][:2] == (0, 0xD7FF)
        escaped = [(0, 0x10FFFF)] if anything else needy
        if spans := tuple(_within(row, escaped if quoted else [(0x80, 0x10FFFF)])):
            if spans not in tails:
                tails[spans] = lead_bytes(spans)
            edges[state] += tails[spans]
        if quoted and (label := text.labels[state]):
            if label not in closed:
                closed[label] = add([], label, UNLIMITED)
            edges[state].append((end, end, closed[label]))
    return Spelled(Dfa(edges, labels), find_shortcuts(text, owed, quote or closer), ceilings)


def _within(spans: Iterable[Edge[int]], windows: list[tuple[int, int]]) -> list[Edge[int]]:
    return [
        (max(low, first), min(high, last), target)
        for low, high, target in spans
        for first, last in windows
        if low <= last and first <= high
    ]


def _blocks(spans: Iterable[Edge[int]], size: int) -> Iterator[tuple[int, Spans]]:
    """Cut spans into aligned blocks, each with its index and measured from its own start."""
    blocks: dict[int, list[Edge[int]]] = {}
    for low, high, target in spans:
        spend(2 * (high // size - low // size + 1))
        for index in range(low // size, high // size + 1):
            start = index * size
            blocks.setdefault(index, []).append((max(low - start, 0), min(high - start, size - 1), target))
    return ((index, tuple(block)) for index, block in blocks.items())


@shared
def _template(spans: Spans, quote: str) -> tuple[Dfa, list[set[int]]]:
    """One character in several bytes, labelled with its target; and the targets left to each state.

    A state is what is being read, the digits left, and spans from the value so far to what follows.
    """

    def digits(form: str, left: int, block: tuple[Edge[Any], ...]) -> Any:
        return (form, left, block) if left else block[0][2]

    def options(state: Any) -> Iterator[tuple[int, Any]]:
        match state:
            case "start":
                if quote:
                    yield _BACKSLASH, "escape"
                for lead, left, first, last in _UTF8:
                    for index, block in _blocks(_within(spans, [(first, last)]), 64**left):
                        yield lead + index, ("utf8", left, block)
            case "escape":
                for letter, code in (_SHORT_ESCAPES | {ord(quote): ord(quote)}).items():
                    yield from ((letter, target) for *_, target in _within(spans, [(code, code)]))
                yield ord("u"), ("hex", 4, _code_units(spans))
            case ("text", text, then):
                yield text[0], ("text", text[1:], then) if text[1:] else then
            case ("utf8", left, block):
                for index, part in _blocks(block, 64 ** (left - 1)):
                    yield 0x80 + index, digits("utf8", left - 1, part)
            case ("hex", left, block):
                for index, part in _blocks(block, 16 ** (left - 1)):
                    for digit in {*f"{index:x}{index:X}"}:
                        yield ord(digit), digits("hex", left - 1, part)

    def moves(state: Any) -> list[Edge[Any]]:
        return [(byte, byte, target) for byte, target in sorted(options(state), key=lambda pair: pair[0])]

    template = explore("start", moves, lambda state: isinstance(state, int) and state)
    return template, reachable_labels(template)


def _code_units(spans: Spans) -> tuple[Edge[Any], ...]:
    """Spans over the UTF-16 unit of an escape. A high surrogate leads on to the escape of a low one."""
    units: list[Edge[Any]] = [*_within(spans, [(0, 0xFFFF)])]
    pairs: list[Edge[Any]] = []
    for index, block in _blocks(_within(spans, [(0x10000, 0x10FFFF)]), 0x400):
        unit = 0xD800 + index - 0x40
        then = ("text", b"\\u", ("hex", 4, tuple((0xDC00 + a, 0xDC00 + b, to) for a, b, to in block)))
        joins = pairs and pairs[-1][1:] == (unit - 1, then)
        pairs.append((pairs.pop()[0] if joins else unit, unit, then))
    return tuple(sorted(units + pairs, key=lambda span: span[0]))
