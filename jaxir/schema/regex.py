"""Regular expressions as automata over code points.

A thread that passes a look-around carries it on as a condition: a set of threads of its own, which reads the
same text until it is decided. Each look-behind is also searched for from the start, so that it is at hand.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

from jaxir.schema.automata import CHARACTERS, Dfa, Edge, explore, split
from jaxir.schema.limits import MAX_PATTERN_STEPS, MAX_STATES, check_size, rationed, shared, spend
from jaxir.schema.patterns import CLASSES, ENDLESS, Ranges, characters, look_around, others, parse

Threads = frozenset[tuple[int, frozenset[tuple[bool, "Threads"]]]]
"""States, each with its conditions: whether some other threads must come to match, or must not."""
_Behind = tuple[Threads, ...]

_DONE = 0  # a match was found, whatever follows
_NONE: frozenset[Any] = frozenset()
_MATCHED: Threads = frozenset([(_DONE, _NONE)])
_FEW_RANGES = 16
_MOST_RANGES = 4096  # beyond ASCII, where each takes a state or two to spell


class Pattern(NamedTuple):
    dfa: Dfa
    exact: bool
    """Otherwise the automaton also has texts that do not match."""


def compile_regex(pattern: str) -> Dfa:
    """The texts that match one of our own expressions as a whole."""
    return compile_pattern(pattern).dfa


@shared
def compile_pattern(pattern: str, flags: int = 0, *, search: bool = False) -> Pattern:
    """The texts that match as a whole, or with `search` those that hold a match."""
    tree = parse(pattern, flags)
    with rationed(MAX_PATTERN_STEPS):
        found = _Nfa(tree, search, coarse=False).determinised()
        rows = (row for row in found.dfa.edges if len(row) > _FEW_RANGES)
        ranges = sum(map(len, {tuple(edge for edge in row if edge[1] > 0x7F) for row in rows}))
        return found if ranges <= _MOST_RANGES else _Nfa(tree, search, coarse=True).determinised()


class _Look(NamedTuple):
    wanted: bool
    start: int
    behind: int | None = None
    """Its number among the look-behinds."""


class _Nfa:
    """With `coarse`, a class of many ranges does not tell the characters beyond ASCII apart."""

    def __init__(self, tree: Any, search: bool, coarse: bool) -> None:
        self.reads: dict[int, tuple[Ranges, int]] = {}
        self.jumps: list[list[tuple[int, _Look | str | None]]] = []
        """Moves that read nothing, each with the look-around or the "^" that it needs."""
        self.behind: list[tuple[int, int]] = []
        """Where each look-behind starts and ends, inner ones first."""
        self.coarse, self.exact = coarse, True
        self.searcher()
        self.start = self.searcher() if search else self.add()
        end = self.sequence(tree, self.add(self.start), tree.state.flags, False)
        end = end if search else self.sequence(look_around("AT_END_STRING", 0, False), end, 0, False)
        self.jumps[end].append((_DONE, None))

    def add(self, source: int | None = None, needs: _Look | str | None = None) -> int:
        check_size(state := len(self.jumps), MAX_STATES, "states")
        spend(1)
        self.jumps.append([])
        if source is not None:
            self.jumps[source].append((state, needs))
        return state

    def searcher(self) -> int:
        state = self.add()
        self.reads[state] = list(CHARACTERS), state
        return state

    def sequence(self, items: Any, state: int, flags: int, negative: bool) -> int:
        """Add what follows `state`, and return where it ends."""
        for operation, argument in items:
            state = self._item(operation.name, argument, state, flags, negative)
        return state

    def _item(self, name: str, argument: Any, state: int, flags: int, negative: bool) -> int:
        def then(items: Any, source: int) -> int:
            return self.sequence(items, self.add(source), flags, negative)

        match name:
            case _ if name in CLASSES:
                self.reads[state] = (
                    self._class(characters(name, argument, flags, negative), negative),
                    self.add(),
                )
                return self.reads[state][1]
            case "SUBPATTERN":
                _, added, removed, items = argument
                return self.sequence(items, state, (flags | added) & ~removed, negative)
            case "BRANCH":
                return self._join([then(items, state) for items in argument[1]])
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, items = argument
                for _ in range(least):
                    state = then(items, state)
                if most == ENDLESS:
                    loop = self.add(state)
                    self.jumps[then(items, loop)].append((loop, None))
                    return self.add(loop)
                ends = [state]
                for _ in range(most - least):
                    ends.append(then(items, ends[-1]))
                return self._join(ends)
            case "AT":
                items = look_around(argument.name, flags, negative)
                return then(items, state) if items else self.add(state, "^")
            case "ASSERT" | "ASSERT_NOT":
                wanted, (direction, items) = name == "ASSERT", argument
                start = self.add() if direction > 0 else self.searcher()
                end = self.add(self.sequence(items, self.add(start), flags, negative == wanted))
                if direction > 0:
                    self.jumps[end].append((_DONE, None))
                    return self.add(state, _Look(wanted, start))
                self.behind.append((start, end))
                return self.add(state, _Look(wanted, start, len(self.behind) - 1))
            case "FAILURE":
                return self.add()
        # What is left is not regular. It matches too much, or too little where a match counts against a text.
        self.exact = False
        if negative:
            return self.add()
        if name == "POSSESSIVE_REPEAT":
            return self._item("MAX_REPEAT", argument, state, flags, negative)
        if name == "ATOMIC_GROUP":
            return then(argument, state)
        self.jumps[state].append((anything := self.searcher(), None))
        return self.add(anything)

    def _class(self, ranges: Ranges, negative: bool) -> Ranges:
        if not self.coarse or sum(high > 0x7F for _, high in ranges) <= _FEW_RANGES:
            return ranges
        self.exact, wide = False, (0x80, 0x10FFFF)
        return others([*others(ranges), wide]) if negative else others(others([*ranges, wide]))

    def _join(self, states: list[int]) -> int:
        end = self.add()
        for state in states:
            self.jumps[state].append((end, None))
        return end

    def determinised(self) -> Pattern:
        kept = {*self.reads, *(end for _, end in self.behind)}

        @cache
        def settle(threads: Threads, behind: _Behind, first: bool = False) -> Threads:
            """With all the jumps taken."""
            reached = set(pending := list(threads))
            while pending:
                state, conditions = pending.pop()
                for target, needs in self.jumps[state]:
                    left: Any = conditions
                    if isinstance(needs, _Look):
                        left = _with(conditions, needs.wanted, looked(needs, behind, first))
                    if left is not None and (first or needs != "^") and (target, left) not in reached:
                        reached.add((target, left))
                        pending.append((target, left))
            spend(2 + len(reached))
            if (_DONE, _NONE) in reached:
                return _MATCHED
            return frozenset((s, c) for s, c in reached if s in kept and not (c and (s, _NONE) in reached))

        def looked(look: _Look, behind: _Behind, first: bool) -> Threads:
            spend(2)
            if look.behind is None:
                return settle(frozenset([(look.start, _NONE)]), behind, first)
            found = frozenset((_DONE, c) for s, c in behind[look.behind] if s == self.behind[look.behind][1])
            return _MATCHED if found >= _MATCHED else found

        def advance(threads: Threads, reading: frozenset[int], behind: _Behind) -> Threads:
            """After a character that the states in `reading` take."""
            moved = set()
            spend(1 + len(threads) // 2)
            for state, conditions in threads:
                left: Any = _NONE if state in reading else None
                for wanted, inner in conditions if left is not None else ():
                    left = _with(left, wanted, advance(inner, reading, behind))
                if left is not None:
                    moved.add((self.reads[state][1], left))
            return settle(frozenset(moved), behind) if moved else _NONE

        def moves(state: tuple[Threads, _Behind]) -> Iterator[Edge[tuple[Threads, _Behind]]]:
            readers = {
                reader for threads in (state[0], *state[1]) for reader in _states(threads)
            } & self.reads.keys()
            targets: dict[frozenset[int], tuple[Threads, _Behind]] = {}
            for low, high, reading in split([(*span, s) for s in readers for span in self.reads[s][0]]):
                if reading not in targets:
                    behind: _Behind = ()
                    for threads in state[1]:
                        behind += (advance(threads, reading, behind),)
                    threads = advance(state[0], reading, behind)
                    targets[reading] = threads, () if threads == _MATCHED else behind
                if targets[reading][0]:
                    yield low, high, targets[reading]

        behind: _Behind = ()
        for start, _ in self.behind:
            behind += (settle(frozenset([(start, _NONE)]), behind, True),)
        first = settle(frozenset([(self.start, _NONE)]), behind, True), behind
        return Pattern(explore(first, moves, lambda state: _match_at_end(state[0])), self.exact)


def _with(conditions: frozenset[Any] | None, wanted: bool, threads: Threads) -> frozenset[Any] | None:
    """One more condition, unless it is decided. None once one has failed."""
    if conditions is None or threads in (_NONE, _MATCHED):
        return conditions if bool(threads) == wanted else None
    return conditions | {(wanted, threads)}


def _states(threads: Threads) -> Iterable[int]:
    spend(len(threads) // 2)
    for state, conditions in threads:
        yield state
        for _, inner in conditions:
            yield from _states(inner)


def _match_at_end(threads: Threads) -> bool:
    return any(
        state == _DONE and all(_match_at_end(inner) == wanted for wanted, inner in conditions)
        for state, conditions in threads
    )
