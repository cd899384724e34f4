"""Regular expressions as automata over code points. Python's own parser reads the syntax."""

import re
import warnings
from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module
from typing import Any

from jaxir.schema.automata import CHARACTERS, Dfa, Edge, explore, split
from jaxir.schema.limits import MAX_STATES, UnenforceableError, check_size, shared, spend

Ranges = list[tuple[int, int]]

_parser = import_module("re._parser")
_LINE_ENDS = [(10, 10), (13, 13), (0x2028, 0x2029)]
_SPACES = " \t\n\v\f\r\xa0\u1680\u2028\u2029\u202f\u205f\u3000"
# What both ECMAScript and Python put in each class.
_CLASSES = {
    "DIGIT": [(48, 57)],
    "WORD": [(48, 57), (65, 90), (95, 95), (97, 122)],
    "SPACE": [(0x2000, 0x200A), *((ord(space), ord(space)) for space in _SPACES)],
}
_WIDEST = {"DIGIT": r"\d+", "WORD": r"\w+", "SPACE": r"[\s\ufeff]+"}
_ANCHORS = {"AT_BEGINNING": "^", "AT_BEGINNING_STRING": "^", "AT_END": "$", "AT_END_STRING": "$"}
_UNSUPPORTED = {
    "AT": "a word boundary",
    "ASSERT": "a look-around",
    "ASSERT_NOT": "a look-around",
    "GROUPREF": "a back-reference",
}


@shared
def compile_regex(pattern: str, flags: int = 0, *, search: bool = False) -> Dfa:
    """The texts that match as a whole, or with `search` those that hold a match."""
    spend(2 * len(pattern))
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = _parser.parse(re.sub(r"(?<!\\)\(\?<(?=\w+>)", "(?P<", pattern), flags)
    except (re.error, OverflowError, ValueError) as error:
        raise UnenforceableError(f"cannot read the regular expression {pattern!r}: {error}") from None
    nfa = _Nfa()
    start, first, final = nfa.add(), nfa.add(), nfa.add()
    nfa.jumps[start].append((first, ""))
    nfa.jumps[nfa.sequence(tree, first, tree.state.flags)].append((final, ""))
    if search:
        for state in start, final:
            nfa.edges[state] += [(low, high, state) for low, high in CHARACTERS]

    @cache
    def settle(states: frozenset[int], anchors: str = "") -> frozenset[int]:
        reached = nfa.closure(states, anchors)
        if search and final in reached:
            return frozenset([final])
        return frozenset(s for s in reached if nfa.edges[s] or s == final or nfa.waits_for_end(s))

    def moves(state: tuple[frozenset[int], str]) -> Iterable[Edge[tuple[frozenset[int], str]]]:
        pieces = split([edge for member in state[0] for edge in nfa.edges[member]])
        return [(low, high, (settle(targets), "$")) for low, high, targets in pieces]

    return explore((settle(frozenset([start]), "^"), "^$"), moves, lambda state: final in nfa.closure(*state))


class _Nfa:
    def __init__(self) -> None:
        self.edges: list[list[Edge[int]]] = []
        self.jumps: list[list[tuple[int, str]]] = []
        """Moves that read nothing, each with the anchor that it needs, if any."""

    def add(self, source: int | None = None, anchor: str = "") -> int:
        check_size(state := len(self.edges), MAX_STATES, "states")
        spend(1)
        self.edges.append([])
        self.jumps.append([])
        if source is not None:
            self.jumps[source].append((state, anchor))
        return state

    def waits_for_end(self, state: int) -> bool:
        return any(anchor == "$" for _, anchor in self.jumps[state])

    def closure(self, states: Iterable[int], anchors: str) -> set[int]:
        reached = set(pending := list(states))
        while pending:
            for target, anchor in self.jumps[pending.pop()]:
                if anchor in anchors and target not in reached:
                    reached.add(target)
                    pending.append(target)
        spend(2 + len(reached))
        return reached

    def sequence(self, items: Any, state: int, flags: int) -> int:
        """Add what follows `state`, and return where it ends."""
        if flags & (re.IGNORECASE | re.MULTILINE):
            raise UnenforceableError("the flags IGNORECASE and MULTILINE are not supported")
        for operation, argument in items:
            state = self._item(operation.name, argument, state, flags)
        return state

    def _item(self, name: str, argument: Any, state: int, flags: int) -> int:
        match name:
            case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
                end = self.add()
                self.edges[state] += [(low, high, end) for low, high in _characters(name, argument, flags)]
                return end
            case "SUBPATTERN":
                _, added, removed, items = argument
                return self.sequence(items, state, (flags | added) & ~removed)
            case "BRANCH":
                return self._join([self.sequence(items, self.add(state), flags) for items in argument[1]])
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, items = argument
                for _ in range(least):
                    state = self.sequence(items, self.add(state), flags)
                if most == _parser.MAXREPEAT:
                    loop = self.add(state)
                    self.jumps[self.sequence(items, self.add(loop), flags)].append((loop, ""))
                    return self.add(loop)
                ends = [state]
                for _ in range(most - least):
                    ends.append(self.sequence(items, self.add(ends[-1]), flags))
                return self._join(ends)
            case "AT" if argument.name in _ANCHORS:
                return self.add(state, _ANCHORS[argument.name])
        raise UnenforceableError(f"{_UNSUPPORTED.get(name, name.lower())} is not supported")

    def _join(self, states: list[int]) -> int:
        end = self.add()
        for state in states:
            self.jumps[state].append((end, ""))
        return end


def _characters(name: str, argument: Any, flags: int) -> Ranges:
    if name == "ANY":
        return _others([] if flags & re.DOTALL else _LINE_ENDS)
    if name != "IN":
        return _others([(argument, argument)] if name == "NOT_LITERAL" else _others([(argument, argument)]))
    # ECMAScript and Python differ on digits, words and spaces. A class keeps what both put in it.
    negated, excluded = argument[0][0].name == "NEGATE", []
    for category in _CLASSES.__getitem__, _widest:
        ranges = [span for kind, value in argument[negated:] for span in _member(kind.name, value, category)]
        excluded += ranges if negated else _others(ranges)
    return _others(excluded)


def _member(name: str, value: Any, category: Callable[[str], Ranges]) -> Ranges:
    if name != "CATEGORY":
        return [(value, value) if name == "LITERAL" else value]
    ranges = category(value.name.rpartition("_")[2])
    return _others(ranges) if "NOT" in value.name else ranges


@cache
def _widest(category: str) -> Ranges:
    assigned = "".join(map(chr, range(0x40000)))  # the planes above hold no letter, digit or space
    return [(found.start(), found.end() - 1) for found in re.finditer(_WIDEST[category], assigned)]


def _others(ranges: Ranges) -> Ranges:
    """The characters outside these ranges."""
    spend(1 + len(ranges) // 2)
    gaps, free = [], 0
    for low, high in sorted([*ranges, (0xD800, 0xDFFF), (0x110000, 0x110000)]):
        if low > free:
            gaps.append((free, low - 1))
        free = max(free, high + 1)
    return gaps
