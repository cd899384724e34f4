"""Lays the states of a machine out as the table that the device runs."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Int32

from jaxir.ops.grammar import layout
from jaxir.ops.grammar.layout import DEPTH, Column
from jaxir.schema.limits import MAX_STATES, UnenforceableError, check_size, spend
from jaxir.schema.machine import Clause, State, stack_needs

Table = Int32[np.ndarray, "states columns"]


def tabulate(states: list[State]) -> Table:
    needs = stack_needs(states)
    if needs[0] > DEPTH:
        raise UnenforceableError("it is unsatisfiable, or every value nests too deeply")
    # A move is legal while the stack is shallower than its headroom.
    headroom = [
        DEPTH + 1 - need + bool(need <= DEPTH and state.rule and state.rule.private)
        for need, state in zip(needs, states, strict=True)
    ]
    guards = _Guards(headroom)
    entries = [guards.entry(state.guard, room) for state, room in zip(states, headroom, strict=True)]
    returns = [target for state in states for target in state.returns]
    check_size(size := max(len(states), len(returns), len(guards.tests) + 1), MAX_STATES, "states")
    table = np.zeros((size, layout.COLUMNS), np.int32)
    for row, state in zip(table, states, strict=False):
        _add_moves(row, state, states, headroom)
    rows = table[: len(states)]
    _add_pops(rows[:, : layout.SYMBOLS], states)
    table[: len(returns), Column.RETURN] = returns
    table[1 : len(guards.tests) + 1, Column.TEST_WORD :] = np.reshape(list(guards.tests), (-1, 4))
    rows[:, Column.FRAME] = np.cumsum([0] + [len(state.returns) for state in states])[:-1]
    rows[:, Column.WORDS] = [rule.words if (rule := state.callee or state.rule) else 0 for state in states]
    rows[:, Column.MARK] = [state.mark for state in states]
    rows[:, Column.GUARD] = entries
    rows[:, Column.CEILING] = [state.ceiling for state in states]
    # Text with no opening quote starts in its caller.
    texts = [states[state.callee.start] if state.callee and not state.edges else state for state in states]
    texts = [
        text if text.shortcut.run == layout.UNLIMITED else own
        for text, own in zip(texts, states, strict=True)
    ]
    rows[:, [Column.KINDS, Column.RUN, Column.SLACK]] = [text.shortcut for text in texts]
    rows[:, Column.ROOM] = [text.room for text in texts]
    hasty = [number for number, text in enumerate(texts) if text.shortcut.kinds]
    ways = [
        c.way for number in hasty for c in states[number].guard or () if c.way is not None and not c.unseen
    ]
    rows[:, Column.HEADROOM] = min(headroom[number] for number in [0, *hasty, *ways])
    return table


def _add_moves(
    row: Int32[np.ndarray, " columns"], state: State, states: list[State], headroom: list[int]
) -> None:
    spend(4 + len(state.edges))
    if state.may_end:
        row[layout.END] = 1 << layout.HEADROOM_SHIFT
    for low, high, target, flags in state.edges:
        row[low : high + 1] = target | flags | headroom[target] << layout.HEADROOM_SHIFT
    if callee := state.callee:
        spend(len(states[callee.start].edges))
        after = DEPTH if callee.private else min((headroom[target] for target in state.returns), default=0)
        for low, high, target, flags in states[callee.start].edges:
            if state.edges and row[low : high + 1].any():
                raise UnenforceableError(f"{chr(low)!r} may start both a JSON value and other text")
            room = max(min(after, headroom[target] - 1 - callee.words), 0)
            row[low : high + 1] = target | flags | layout.PUSH | room << layout.HEADROOM_SHIFT


def _add_pops(moves: Int32[np.ndarray, "states symbols"], states: list[State]) -> None:
    """End each rule only on what may follow it somewhere, so that a mask rules out the rest at a glance."""
    follows = {}
    for row, state in zip(moves, states, strict=True):
        if state.outcome is not None and (rule := state.rule):
            if rule not in follows:
                follows[rule] = moves[[to for caller, _ in rule.callers for to in caller.returns]].any(0)
            row[follows[rule] & (row == 0)] = layout.POP | state.outcome


class _Guards:
    """Turns clauses into chains of tests, which share their ends."""

    def __init__(self, headroom: list[int]) -> None:
        self._headroom = headroom
        self.tests: dict[tuple[int, int, int, int], int] = {}

    def entry(self, clauses: tuple[Clause, ...] | None, assured: int) -> int:
        """The guard of a state that is only entered on a stack shallower than `assured`."""
        if clauses is None:
            return layout.ADMIT
        spend(2 * len(clauses))
        merged: dict[tuple[int, int, bool, int | None], int] = {}
        for seen, unseen, way, turn in clauses:
            alike = seen, assured if way is None else min(self._headroom[way], assured), bool(unseen), turn
            merged[alike] = merged.get(alike, 0) | unseen
        order = list(merged)
        if all(turn is None for *_, turn in order):
            order.sort(key=lambda alike: (alike[0], alike[2], -alike[1]))  # the easiest to meet first
        otherwise = layout.REFUSE
        for alike in reversed(order):
            (seen, limit, _, turn), unseen = alike, merged[alike]
            then = layout.ADMIT if turn is None else layout.TURN - turn
            if limit < assured:
                then = self._test(layout.DEPTH_TEST, limit, then, otherwise)
            for word, bits in _words(seen):
                then = self._test(word, bits, then, otherwise)
            for word, bits in _words(unseen):
                otherwise = self._test(word, bits, otherwise, then)
            otherwise = otherwise if unseen else then
        return otherwise

    def _test(self, word: int, bits: int, then: int, otherwise: int) -> int:
        spend(1)
        return (
            then
            if then == otherwise
            else self.tests.setdefault((word, bits, then, otherwise), len(self.tests) + 1)
        )


def _words(keys: int) -> Iterator[tuple[int, int]]:
    while keys:
        word = (keys.bit_length() - 1) // layout.KEYS_PER_WORD
        bits, keys = divmod(keys, 1 << word * layout.KEYS_PER_WORD)
        yield word, bits
