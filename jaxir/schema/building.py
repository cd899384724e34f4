"""From the description of a format to its table."""

import json
import math
from dataclasses import dataclass, field
from typing import Any, NoReturn

from jaxir.errors import SchemaError
from jaxir.ops.grammar.layout import UNLIMITED, VERBATIM, Kind
from jaxir.schema.automata import Edge, split
from jaxir.schema.keywords import read_schema
from jaxir.schema.limits import MAX_STATES, blame, check_size, compiling, spend
from jaxir.schema.machine import Machine, State, Table
from jaxir.schema.regex import compile_regex
from jaxir.schema.shortcuts import Shortcut
from jaxir.schema.spelling import spell
from jaxir.schema.syntax import Syntax
from jaxir.schema.values import Option, Values


@dataclass(eq=False)
class _Point:
    """A state of the format, before it is made deterministic."""

    edges: list[Edge["_Point"]] = field(default_factory=list)
    jumps: list["_Point"] = field(default_factory=list)
    value: Option | None = None
    verbatim: bool = False
    """Whether a control token may spell these edges."""
    shortcut: Shortcut = field(default_factory=Shortcut)
    may_end: bool = False


def compile_syntax(syntax: Syntax | str, whitespace: bool, allowance: float = math.inf) -> Table:
    """Past an `allowance` of steps, it gives up with `AllowanceError`."""
    with compiling(allowance), blame("the schema at #"):
        return _table(syntax, whitespace)


def _table(syntax: Syntax | str, whitespace: bool) -> Table:
    machine = Machine()
    values = Values(machine, whitespace)

    def state_of(points: frozenset[_Point]) -> int:
        reached = set(pending := list(points))
        while pending:
            fresh = set(pending.pop().jumps) - reached
            reached |= fresh
            pending += fresh
        spend(2 + len(reached))
        return machine.state(fill, frozenset(p for p in reached if p.edges or p.value or p.may_end))

    def fill(state: State, points: frozenset[_Point]) -> None:
        edges = [(low, high, (to, point.verbatim)) for point in points for low, high, to in point.edges]
        for low, high, targets in split(edges):
            flags = VERBATIM * any(verbatim for _, verbatim in targets)
            state.edges.append((low, high, state_of(frozenset(to for to, _ in targets)), flags))
        values.expect(state, [point.value for point in points if point.value], state_of)
        state.may_end = any(point.may_end for point in points)
        alone = sum(bool(point.edges or point.value) for point in points) == 1
        shortcuts = [point.shortcut for point in points if alone or point.shortcut.run == UNLIMITED]
        state.shortcut = max(shortcuts, default=Shortcut())

    state_of(frozenset([_start(syntax, _Point(may_end=True))]))
    return machine.table()


def _start(part: Syntax | str, after: _Point) -> _Point:
    """Given the point that follows a part, make the one at which it starts."""
    spend(2)
    match part:
        case str():
            for byte in reversed(_encoded(part)):
                after = _Point([(byte, byte, after)], verbatim=True)
            return after
        case "sequence", parts:
            for each in reversed(parts):
                after = _start(each, after)
            return after
        case "choice", parts:
            return _Point(jumps=[_start(each, after) for each in parts])
        case "repeat", (each,):
            loop = _Point(jumps=[after])
            loop.jumps.append(_start(each, loop))
            return loop
        case "regex", (source, flags):
            return _regex(source, flags, after)
        case "json", (text, closed):
            return _Point(value=Option(read_schema(_parsed(text)), closed, after))
        case "until", (marker, then, may_end):
            return _until(marker, then, may_end, after)
    raise TypeError(f"{part!r} is not a part of a format")


def _encoded(text: str) -> bytes:
    check_size(len(text), MAX_STATES, "states")
    spend(2 * len(text))
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise SchemaError(f"{text!r:.60} is not valid Unicode") from None


def _regex(source: str, flags: int, after: _Point) -> _Point:
    with blame("the regular expression"):
        dfa, shortcuts, _ = spell(compile_regex(source, flags), quoted=False)
    if dfa.is_empty:
        raise SchemaError(f"the regular expression {source!r} matches nothing")
    points = [_Point(jumps=[after] if label else []) for label in dfa.labels]
    for point, row in zip(points, dfa.edges, strict=True):
        point.edges = [(low, high, points[target]) for low, high, target in row]
    for point, shortcut in zip(points, shortcuts, strict=False):
        # A token that outlasts a limited run is illegal only if nothing follows the expression.
        if shortcut.run == UNLIMITED or not (after.edges or after.jumps or after.value):
            point.shortcut = shortcut
    return points[0]


def _parsed(text: str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"it holds {constant}")

    spend(len(text) // 16)
    try:
        return json.loads(text, parse_constant=refuse)
    except ValueError as error:
        raise SchemaError(f"the schema is not JSON: {error}") from None


def _until(marker: str | None, then: Syntax | str, may_end: bool, after: _Point) -> _Point:
    text = _encoded(marker or "")
    points = [_Point(verbatim=True, shortcut=Shortcut(Kind.ANY), may_end=may_end) for _ in text or " "]
    targets = [*points, _start(then, after)]
    # Knuth, Morris and Pratt: a mismatch behaves as it would after the longest border.
    rows: list[dict[int, int]] = []
    border = 0
    for index, byte in enumerate(text):
        rows.append((rows[border] if index else {}) | {byte: index + 1})
        border = rows[border].get(byte, 0) if index else 0
    for point, row in zip(points, rows or [{}], strict=True):
        low = 0
        for byte in sorted(row):
            point.edges += [(low, byte - 1, points[0])] * (low < byte) + [(byte, byte, targets[row[byte]])]
            low = byte + 1
        point.edges.append((low, 255, points[0]))
    return points[0]
