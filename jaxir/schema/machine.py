"""A deterministic pushdown automaton under construction."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from jaxir.ops.grammar import layout
from jaxir.ops.grammar.layout import DEPTH
from jaxir.schema.limits import spend
from jaxir.schema.shortcuts import Shortcut

_NO_SHORTCUT = Shortcut()


class Clause(NamedTuple):
    """One reason for a guard to admit a move. Sets of keys are bits."""

    seen: int = 0
    """These keys have all been seen."""
    unseen: int = 0
    """If there are any, one of these has not."""
    way: int | None = None
    """The stack has room for this state, to which the text will lead."""
    turn: int | None = None
    """The state to enter instead of the guarded one."""


class Debt(NamedTuple):
    """A way towards the end of an object, as the states that read the values which it may still lack."""

    readers: list[int]
    enough: int | None = None
    """Room for so many of them will do, if not all are needed."""


@dataclass(slots=True)
class State:
    rule: "Rule | None" = None
    edges: list[tuple[int, int, int, int]] = field(default_factory=list)
    """The first byte, the last, the target and flags."""
    callee: "Rule | None" = None
    returns: list[int] = field(default_factory=list)
    """Where to go on after the callee, for each of its outcomes."""
    mark: int = -1
    """The key whose value the callee reads."""
    outcome: int | None = None
    """If its rule may end here."""
    may_end: bool = False
    guard: tuple[Clause, ...] | None = None
    """The first of these that holds admits a move into the state."""
    debts: Sequence[Debt] | None = None
    """Where guards may bar the shortest way out: the ways, of which one must have room on the stack."""
    shortcut: Shortcut = _NO_SHORTCUT
    room: int = layout.UNLIMITED
    ceiling: int = layout.UNLIMITED


@dataclass(eq=False)
class Rule:
    """One JSON value. Alternatives run in lockstep, and its outcome tells the caller which of them held."""

    start: int = 0
    words: int = 0
    """Of the stack, for the keys that it has seen."""
    private: bool = False
    """It calls nothing, and all its callers go on alike. So it masks outcomes that they lack room for."""
    outcomes: dict[Any, int] = field(default_factory=dict)
    callers: list[tuple[State, Callable[[Any], int]]] = field(default_factory=list)

    def call(self, caller: State, resume: Callable[[Any], int]) -> None:
        spend(2 * len(self.outcomes))
        caller.callee, caller.returns = self, [resume(outcome) for outcome in self.outcomes]
        self.callers.append((caller, resume))

    def end(self, state: State, outcome: Hashable) -> None:
        if outcome not in self.outcomes:
            self.outcomes[outcome] = len(self.outcomes)
            spend(2 * len(self.callers))
            for caller, resume in self.callers:
                caller.returns.append(resume(outcome))
        state.outcome = self.outcomes[outcome]


class Machine:
    """A state is named by its rule, the function that fills it in and its arguments. The first starts."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._names: list[tuple[Any, ...]] = []
        self.states: list[State] = []

    def state(self, *name: Any) -> int:
        number = self._numbers.setdefault(name, len(self._names))
        if number == len(self._names):
            self._names.append(name)
        return number

    def fill(self, most: int) -> bool:
        """Fill in the states that are left, unless there are more than `most`."""
        for rule, fill, *arguments in islice(self._names, len(self.states), None):
            if len(self._names) > most:
                return False
            self.states.append(state := State(rule))
            fill(state, *arguments)
            spend(6 + len(state.edges))
        # The names refer back to this machine: without them, they need not wait for the collector.
        self._names, self._numbers = [], {}
        return True

    def sizes(self) -> Counter[Rule]:
        """The states that each rule has asked for so far."""
        return Counter(name[0] for name in self._names if name[0])


def stack_needs(states: list[State]) -> list[int]:
    """How much more stack each state needs to finish its rule, whatever keys were seen.

    A state of a private rule counts that rule's frame too, and what the caller needs afterwards.
    """
    nothing = len(states)
    sources: list[list[int]] = [[] for _ in range(nothing + 1)]
    waiters: list[list[tuple[list[int], int]]] = [[] for _ in sources]

    def may_finish(number: int, parts: list[tuple[int, int]], enough: int | None = None) -> None:
        """By way of all these states, or `enough` of them, each so much deeper."""
        spend(1 + len(parts))
        way = [number, (enough or len(parts)) + 1, 0]  # with the parts that it waits for, and its need so far
        for part, deeper in [*parts, (nothing, 0)]:
            waiters[part].append((way, deeper))

    def call(state: State, again: int = -1) -> list[tuple[int, int]]:
        """A return to `again` costs nothing more."""
        if not (callee := state.callee):
            return [(again, 0)]
        if callee.private:
            return [(nothing, 1)] if again in state.returns else [(callee.start, 0)]
        return [(callee.start, 1 + callee.words), *((to, 0) for to in state.returns if to != again)]

    for number, state in enumerate(states):
        spend(2)
        if state.debts is not None:
            for readers, enough in state.debts:
                calls = [[(each, 0)] if enough else call(states[each], number) for each in readers]
                may_finish(number, [part for parts in calls for part in parts], enough)
            continue
        for edge in state.edges:
            sources[edge[2]].append(number)
        if state.callee:
            may_finish(number, call(state))
        if state.outcome is not None and state.rule and state.rule.private:
            may_finish(number, [(nothing, 1), (state.rule.callers[0][0].returns[state.outcome], 0)])
        elif state.outcome is not None or state.may_end:
            may_finish(number, [])

    needs = [DEPTH + 1] * len(sources)
    levels: list[list[int]] = [[nothing], *([] for _ in range(DEPTH))]
    for level, ready in enumerate(levels):
        while ready:
            if needs[number := ready.pop()] > level:
                needs[number] = level
                ready += sources[number]
                for way, deeper in waiters[number]:
                    way[1:] = way[1] - 1, max(way[2], level + deeper)
                    if not way[1] and way[2] <= DEPTH:
                        levels[way[2]].append(way[0])
    return needs[:nothing]
