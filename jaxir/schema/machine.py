"""A deterministic pushdown automaton under construction, and its table."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Int32

from jaxir.ops.grammar import layout
from jaxir.ops.grammar.layout import DEPTH, Column
from jaxir.schema.limits import MAX_STATES, UnenforceableError, check_size, spend
from jaxir.schema.shortcuts import Shortcut

Table = Int32[np.ndarray, "states columns"]

_NO_SHORTCUT = Shortcut()


@dataclass(slots=True)
class State:
    edges: list[tuple[int, int, int, int]] = field(default_factory=list)
    """The first byte, the last, the target and flags."""
    callee: "Rule | None" = None
    returns: list[int] = field(default_factory=list)
    """Where to go on after the callee, for each of its outcomes."""
    ends: "Rule | None" = None
    """The rule that may end here, with `outcome`."""
    outcome: int = 0
    may_end: bool = False
    shortcut: Shortcut = _NO_SHORTCUT
    room: int = layout.UNLIMITED
    ceiling: int = layout.UNLIMITED

    def on(self, byte: str, target: int) -> None:
        self.edges.append((ord(byte), ord(byte), target, 0))


@dataclass(eq=False)
class Rule:
    """One JSON value. Alternatives run in lockstep, and its outcome tells the caller which of them held."""

    start: int = 0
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
        state.ends, state.outcome = self, self.outcomes[outcome]


class Machine:
    """A state is named by the function that fills it in and that function's arguments. The first starts."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._names: list[tuple[Any, ...]] = []

    def state(self, *name: Any) -> int:
        number = self._numbers.setdefault(name, len(self._names))
        if number == len(self._names):
            self._names.append(name)
        return number

    def table(self) -> Table:
        states = []
        for fill, *arguments in self._names:
            check_size(len(self._names), MAX_STATES, "states")
            states.append(state := State())
            fill(state, *arguments)
            spend(4 + len(state.edges))
        # The names refer back to this machine: without them, they need not wait for the collector.
        self._names, self._numbers = [], {}
        needs = _stack_needs(states)
        if needs[0] > DEPTH:
            raise UnenforceableError(f"it is unsatisfiable, or every value nests deeper than {DEPTH}")
        return _tabulate(states, needs)


def _stack_needs(states: list[State]) -> list[int]:
    """How much more stack each state needs to finish its rule, whatever the outcomes of its calls."""
    sources: list[list[int]] = [[] for _ in states]
    resumers: list[list[int]] = [[] for _ in states]
    callers: list[list[int]] = [[] for _ in states]
    for number, state in enumerate(states):
        spend(2)
        for edge in state.edges:
            sources[edge[2]].append(number)
        for target in state.returns:
            resumers[target].append(number)
        if state.callee:
            callers[state.callee.start].append(number)
    waiting = [len(state.returns) + 1 for state in states]

    def released(numbers: list[int]) -> list[int]:
        for number in numbers:
            waiting[number] -= 1
        return [number for number in numbers if not waiting[number]]

    needs = [DEPTH + 1] * len(states)
    ready = [number for number, state in enumerate(states) if state.ends or state.may_end]
    for level in range(DEPTH + 1):
        deeper = []
        while ready:
            if needs[number := ready.pop()] > level:
                needs[number] = level
                ready += sources[number]
                ready += released(resumers[number])
                deeper += callers[number]
        ready = released(deeper)
    return needs


def _tabulate(states: list[State], needs: list[int]) -> Table:
    returns = [target for state in states for target in state.returns]
    check_size(len(returns), MAX_STATES, "states")
    table = np.zeros((max(len(states), len(returns)), layout.COLUMNS), np.int32)
    # A move is legal while the stack is shallower than its headroom.
    headroom = [DEPTH + 1 - need for need in needs]
    for row, state in zip(table, states, strict=False):
        spend(4 + len(state.edges) + (len(states[state.callee.start].edges) if state.callee else 0))
        if state.may_end:
            row[layout.END] = 1 << layout.HEADROOM_SHIFT
        for low, high, target, flags in state.edges:
            row[low : high + 1] = target | flags | headroom[target] << layout.HEADROOM_SHIFT
        if state.callee:
            after = min((headroom[target] for target in state.returns), default=0)
            for low, high, target, _ in states[state.callee.start].edges:
                if state.edges and row[low : high + 1].any():
                    raise UnenforceableError(f"{chr(low)!r} may start both a JSON value and other text")
                room = max(min(after, headroom[target] - 1), 0)
                row[low : high + 1] = target | layout.PUSH | room << layout.HEADROOM_SHIFT
    rows = table[: len(states)]
    _add_pops(rows[:, : layout.SYMBOLS], states)
    rows[:, Column.FRAME] = np.cumsum([0] + [len(state.returns) for state in states])[:-1]
    table[: len(returns), Column.RETURN] = returns
    rows[:, Column.CEILING] = [state.ceiling for state in states]
    rows[:, [Column.KINDS, Column.RUN, Column.SLACK]] = [state.shortcut for state in states]
    rows[:, Column.ROOM] = [state.room for state in states]
    rows[:, Column.HEADROOM] = min(
        headroom[number] for number, state in enumerate(states) if number == 0 or state.shortcut.kinds
    )
    return table


def _add_pops(moves: Int32[np.ndarray, "states symbols"], states: list[State]) -> None:
    """End each rule only on what may follow it somewhere, so that a mask rules out the rest at a glance."""
    follows = {}
    for row, state in zip(moves, states, strict=True):
        if rule := state.ends:
            if rule not in follows:
                follows[rule] = moves[[to for caller, _ in rule.callers for to in caller.returns]].any(0)
            row[follows[rule] & (row == 0)] = layout.POP | state.outcome
