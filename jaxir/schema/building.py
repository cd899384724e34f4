"""From the description of a format to its table."""

import gc
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from jaxir.errors import SchemaError
from jaxir.ops.grammar.layout import UNLIMITED, VERBATIM, Kind
from jaxir.schema.automata import ANY_BYTES, Dfa, Edge, closed_by, split
from jaxir.schema.keywords import Reader
from jaxir.schema.limits import (
    MAX_STATES,
    AllowanceError,
    SizeError,
    UnenforceableError,
    blame,
    check_size,
    compiling,
    leave_to_check,
    needs_check,
    spend,
    steps_of_a_retry,
)
from jaxir.schema.loosening import loosened
from jaxir.schema.machine import Machine, Rule, State
from jaxir.schema.notation import COMPACT_JSON, JSON, Notation
from jaxir.schema.regex import compile_pattern
from jaxir.schema.shapes import Node, shapes_of
from jaxir.schema.shortcuts import Shortcut
from jaxir.schema.spelling import spell
from jaxir.schema.syntax import Syntax
from jaxir.schema.table import Table, tabulate
from jaxir.schema.values import Option, Style, Values

_STATES_OF_A_RETRY = MAX_STATES // 4  # so that several fit the limit of steps


@dataclass(eq=False)
class _Point:
    """A state of the format, before it is made deterministic."""

    edges: list[Edge["_Point"]] = field(default_factory=list)
    jumps: list["_Point"] = field(default_factory=list)
    value: Option | None = None
    notation: Notation = JSON
    verbatim: bool = False
    """Whether a control token may spell these edges."""
    shortcut: Shortcut = field(default_factory=Shortcut)
    may_end: bool = False
    commits: bool = False


class Compiled(NamedTuple):
    table: Table
    checked: bool
    """Whether the table allows some invalid values, so that a finished one must be checked."""


def compile_syntax(
    syntax: Syntax | str, whitespace: bool, allowance: float = math.inf, most_states: int = MAX_STATES
) -> Compiled:
    """Past an `allowance` of steps, it gives up with `AllowanceError`.

    Past `most_states`, it holds the costliest values to less, and leaves the rest to the check. Past the
    limit of steps, it tries once more with no negation, and no value that is one of several objects.
    """
    with compiling(allowance):
        try:
            with blame("the schema at #"):
                return _Format(syntax, whitespace).compile(min(most_states, MAX_STATES))
        except SchemaError:
            if steps := steps_of_a_retry():
                with suppress(AllowanceError), compiling(steps), blame("the schema at #"):
                    return _Format(syntax, whitespace, lenient=True).compile(
                        min(most_states, _STATES_OF_A_RETRY)
                    )
            raise


class _Format:
    def __init__(self, syntax: Syntax | str, whitespace: bool, lenient: bool = False) -> None:
        self._lenient, self._overflows = lenient, 0
        self._plain, self._commits = JSON if whitespace else COMPACT_JSON, False
        self._readers: dict[str, Reader] = {}
        self._first = self._start(syntax, _Point(may_end=True))

    def compile(self, most: int) -> Compiled:
        loose: set[Node] = set()
        while costly := self._attempt(loose, most):
            loose, most = loose.union(costly), min(most, _STATES_OF_A_RETRY)
            del self._values
            gc.collect(0)  # the collector is paused, and the attempt is garbage
        for reader in self._readers.values():
            reader.read_unmasked()
        return Compiled(tabulate(self._values.machine.states), needs_check())

    def _attempt(self, loose: set[Node], most: int) -> list[Node]:
        """Make all the states, or find the nodes to loosen first. Only without any may it pass `most`."""
        self._values = Values(machine := Machine(), loose, merges=self._lenient or self._overflows > 1)
        self._state_of(frozenset([self._first]))
        try:
            if not machine.fill(most) and (costly := _costliest(machine.sizes(), self._loosenable)):
                self._overflows += 1
                return costly
            if not machine.fill(MAX_STATES):
                raise UnenforceableError(f"it needs more than {MAX_STATES:,} states")
        except SizeError as error:
            rule = machine.states[-1].rule
            if costly := self._loosenable(rule):
                return costly
            raise SchemaError(f"the schema at {self._place(rule)}: {error}") from None
        return []

    def _loosenable(self, rule: Rule | None) -> list[Node]:
        nodes = self._values.nodes.get(rule, ()) if rule else ()
        return [
            node for node in nodes if node not in self._values.loose and loosened(node) != shapes_of(node)
        ]

    def _place(self, rule: Rule | None) -> str:
        return next(
            (node[0].place for node in (self._values.nodes.get(rule, ()) if rule else ()) if node), "#"
        )

    def _state_of(self, points: frozenset[_Point]) -> int:
        reached = _closure(points)
        if committed := [point for point in reached if point.commits]:
            reached = _closure(committed)
        live = frozenset(point for point in reached if point.edges or point.value or point.may_end)
        return self._values.machine.state(None, self._fill, live)

    def _fill(self, state: State, points: frozenset[_Point]) -> None:
        edges = [(low, high, (to, point.verbatim)) for point in points for low, high, to in point.edges]
        for low, high, targets in split(edges):
            flags = VERBATIM * any(verbatim for _, verbatim in targets)
            state.edges.append((low, high, self._state_of(frozenset(to for to, _ in targets)), flags))
        if len(notations := {point.notation for point in points if point.value}) > 1:
            raise UnenforceableError("values in two notations may start at one place")
        for notation in notations:
            self._values.expect(
                state, [point.value for point in points if point.value], notation, self._state_of
            )
        state.may_end = any(point.may_end for point in points)
        alone = sum(bool(point.edges or point.value) for point in points) == 1
        # Only free text has its tokens searched for those that reach a commitment.
        shortcuts = [p.shortcut for p in points if p.shortcut.kinds == Kind.ANY or not self._commits]
        state.shortcut = max(
            (each for each in shortcuts if alone or each.run == UNLIMITED), default=Shortcut()
        )

    def _start(self, part: Syntax | str, after: _Point) -> _Point:
        """Given the point that follows a part, make the one at which it starts."""
        spend(2)
        match part:
            case str():
                for byte in reversed(_encoded(part)):
                    after = _Point([(byte, byte, after)], verbatim=True)
                return after
            case "sequence", parts:
                for each in reversed(parts):
                    after = self._start(each, after)
                return after
            case "choice", parts:
                return _Point(jumps=[self._start(each, after) for each in parts])
            case "repeat", (each,):
                loop = _Point(jumps=[after])
                loop.jumps.append(self._start(each, loop))
                return loop
            case "commit", (each,):
                self._commits = True
                return _Point(jumps=[self._start(each, after)], commits=True)
            case "regex", (source, flags):
                return _regex(source, flags, after)
            case "json", (text, closed, any_order, notation):
                if text not in self._readers:
                    self._readers[text] = Reader(_parsed(text), self._lenient)
                option = Option(self._readers[text].root, Style(closed, any_order), after)
                return _Point(value=option, notation=Notation.restore(notation) if notation else self._plain)
            case "until", (marker, then, may_end):
                return _until(marker, may_end, self._start(then, after))
        raise TypeError(f"{part!r} is not a part of a format")


def _closure(points: Iterable[_Point]) -> set[_Point]:
    reached = set(pending := list(points))
    while pending:
        fresh = set(pending.pop().jumps) - reached
        reached |= fresh
        pending += fresh
    spend(2 + len(reached))
    return reached


def _costliest(sizes: Counter[Rule], loosenable: Callable[[Rule], list[Node]]) -> list[Node]:
    """The nodes of the largest rules that could be smaller, up to a third of all the states."""
    nodes: list[Node] = []
    wanted = sizes.total() // 3
    for rule, size in sizes.most_common():
        if wanted > 0 and (found := loosenable(rule)):
            nodes, wanted = nodes + found, wanted - size
    return nodes


def _encoded(text: str) -> bytes:
    check_size(len(text), MAX_STATES, "states")
    spend(2 * len(text))
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise SchemaError(f"{text!r:.60} is not valid Unicode") from None


def _regex(source: str, flags: int, after: _Point) -> _Point:
    with blame("the regular expression"):
        text, exact = compile_pattern(source, flags)
        dfa, shortcuts, _ = spell(text)
    if not exact:
        leave_to_check()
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


def _until(marker: str | None, may_end: bool, after: _Point) -> _Point:
    text = closed_by(ANY_BYTES, _encoded(marker)) if marker else Dfa(ANY_BYTES.edges, [None])
    free = Shortcut(Kind.ANY)
    points = [
        after if label else _Point(verbatim=True, shortcut=free, may_end=may_end) for label in text.labels
    ]
    for point, row in zip(points, text.edges, strict=True):
        point.edges += [(low, high, points[target]) for low, high, target in row]
    return points[0]
