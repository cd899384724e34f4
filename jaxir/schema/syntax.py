"""Combinators that describe a format: the text around JSON values, such as a tool call's."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxir.errors import SchemaError
from jaxir.ops.grammar.layout import UNLIMITED, VERBATIM, Kind
from jaxir.schema.automata import Edge, split
from jaxir.schema.keywords import read_schema
from jaxir.schema.limits import MAX_STATES, blame, check_size
from jaxir.schema.machine import Machine, State, Table
from jaxir.schema.regex import compile_regex
from jaxir.schema.shortcuts import Shortcut
from jaxir.schema.spelling import spell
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


@dataclass(frozen=True)
class Syntax:
    """A part of a format. Wherever one is expected, a string stands for its literal text."""

    _before: Callable[[_Point], _Point]
    """Given the point that follows this part, make the one at which it starts."""


def _start(part: Syntax | str, after: _Point) -> _Point:
    return (literal(part) if isinstance(part, str) else part)._before(after)


def _encoded(text: str) -> bytes:
    check_size(len(text), MAX_STATES, "states")
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise SchemaError(f"{text!r:.60} is not valid Unicode") from None


def literal(text: str) -> Syntax:
    def before(after: _Point) -> _Point:
        for byte in reversed(_encoded(text)):
            after = _Point([(byte, byte, after)], verbatim=True)
        return after

    return Syntax(before)


def sequence(*parts: Syntax | str) -> Syntax:
    def before(after: _Point) -> _Point:
        for part in reversed(parts):
            after = _start(part, after)
        return after

    return Syntax(before)


def choice(*parts: Syntax | str) -> Syntax:
    if not parts:
        raise SchemaError("there is nothing to choose from")
    return Syntax(lambda after: _Point(jumps=[_start(part, after) for part in parts]))


def optional(part: Syntax | str) -> Syntax:
    return choice(part, "")


def repeat(part: Syntax | str) -> Syntax:
    """Any number of times, or none."""

    def before(after: _Point) -> _Point:
        loop = _Point(jumps=[after])
        loop.jumps.append(_start(part, loop))
        return loop

    return Syntax(before)


def regex(pattern: str | re.Pattern[str]) -> Syntax:
    """Text that matches as a whole."""
    source, flags = (pattern, 0) if isinstance(pattern, str) else (pattern.pattern, pattern.flags)
    if not isinstance(source, str):
        raise SchemaError("a regular expression must be over text, not bytes")

    def before(after: _Point) -> _Point:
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

    return Syntax(before)


def json_value(schema: Mapping[str, Any] | bool | str, *, closed: bool = False) -> Syntax:
    """A value of a JSON Schema, which is its own root for `$ref`.

    With `closed`, an object that lists `properties` has no other keys unless it says that it may.
    """

    return Syntax(lambda after: _Point(value=Option(read_schema(_parsed(schema)), closed, after)))


def _parsed(schema: Any) -> Any:
    """A private copy that holds only JSON's types."""

    def plain(value: Any) -> dict[Any, Any]:
        if not isinstance(value, Mapping):
            raise TypeError(f"it holds a {type(value).__name__}")
        return dict(value)

    def refuse(constant: str) -> None:
        raise ValueError(f"it holds {constant}")

    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, default=plain)
        return json.loads(text, parse_constant=refuse)
    except (TypeError, ValueError) as error:
        raise SchemaError(f"the schema is not JSON: {error}") from None


def until(marker: str | None, then: Syntax | str = "", *, may_end: bool = False) -> Syntax:
    """Any bytes up to the first `marker`, the marker, and `then`. With no marker the text stays free.

    With `may_end`, the whole output may end before the marker.
    """
    if marker == "":
        raise SchemaError("a marker cannot be empty")

    def before(after: _Point) -> _Point:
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
                point.edges += [(low, byte - 1, points[0])] * (low < byte) + [
                    (byte, byte, targets[row[byte]])
                ]
                low = byte + 1
            point.edges.append((low, 255, points[0]))
        return points[0]

    return Syntax(before)


def compile_syntax(syntax: Syntax | str, whitespace: bool) -> Table:
    machine = Machine()
    values = Values(machine, whitespace)

    def state_of(points: frozenset[_Point]) -> int:
        reached = set(pending := list(points))
        while pending:
            fresh = set(pending.pop().jumps) - reached
            reached |= fresh
            pending += fresh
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
