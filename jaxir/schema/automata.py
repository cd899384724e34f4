"""Finite automata whose edges are ranges of symbols: code points or bytes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

from jaxir.schema.limits import MAX_LEXEME_STATES, check_size, once, spend

T = TypeVar("T", bound=Hashable)
Edge = tuple[int, int, T]
"""The first symbol, the last, and where they lead."""

CHARACTERS = ((0, 0xD7FF), (0xE000, 0x10FFFF))


@dataclass(frozen=True, eq=False)
class Dfa:
    """State 0 is the start, a state accepts if its label is true, and every other state can reach one."""

    edges: list[list[Edge[int]]]
    labels: list[Any]

    @property
    def is_empty(self) -> bool:
        return not (self.edges[0] or self.labels[0])

    def matches(self, text: str) -> bool:
        return (state := self.after(0, text)) >= 0 and bool(self.labels[state])

    def after(self, state: int, text: str) -> int:
        """The state that a text leads to, or -1."""
        for symbol in map(ord, text):
            spend(1 + len(self.edges[state]) // 16)
            state = next((target for low, high, target in self.edges[state] if low <= symbol <= high), -1)
            if state < 0:
                break
        return state


ANY_TEXT = Dfa([[(low, high, 0) for low, high in CHARACTERS]], [True])
ANY_BYTES = Dfa([[(0, 255, 0)]], [True])


def explore(
    start: T,
    moves: Callable[[T], Iterable[Edge[T]]],
    label: Callable[[T], Any],
    limit: int = MAX_LEXEME_STATES,
) -> Dfa:
    """The automaton of all that `start` reaches. `moves` gives disjoint ranges in ascending order."""
    states, numbers, edges = [start], {start: 0}, []
    for state in states:
        check_size(len(states), limit, "states")
        row: list[Edge[int]] = []
        for low, high, target in moves(state):
            number = numbers.setdefault(target, len(states))
            if number == len(states):
                states.append(target)
            joins = row and row[-1][1:] == (low - 1, number)
            row.append((row.pop()[0] if joins else low, high, number))
        edges.append(row)
        spend(4 + len(row))
    return _trim(Dfa(edges, [label(state) for state in states]))


def _trim(dfa: Dfa) -> Dfa:
    live = distances(dfa)
    if len(live) == len(dfa.edges):
        return dfa
    kept = {state: number for number, state in enumerate(sorted({0, *live}))}
    edges = [[(low, high, kept[to]) for low, high, to in dfa.edges[state] if to in live] for state in kept]
    return Dfa(edges, [dfa.labels[state] for state in kept])


def _sources(dfa: Dfa) -> list[set[int]]:
    sources: list[set[int]] = [set() for _ in dfa.edges]
    for state, row in enumerate(dfa.edges):
        spend(1 + len(row) // 4)
        for *_, target in row:
            sources[target].add(state)
    return sources


def distances(dfa: Dfa) -> dict[int, int]:
    """The fewest symbols that lead from each state to an accepting one."""
    sources = _sources(dfa)
    queue = [state for state, label in enumerate(dfa.labels) if label]
    found = dict.fromkeys(queue, 0)
    for state in queue:
        for source in sources[state]:
            if source not in found:
                found[source] = found[state] + 1
                queue.append(source)
    return found


@once
def reachable_labels(dfa: Dfa) -> list[set[Any]]:
    """The labels that each state can still end with."""
    sources = _sources(dfa)
    reach: list[set[Any]] = [set() for _ in dfa.edges]
    for end, label in enumerate(dfa.labels):
        pending = [end] if label else []
        while pending:
            if label not in reach[state := pending.pop()]:
                reach[state].add(label)
                pending += sources[state]
                spend(1)
    return reach


def split(edges: Sequence[Edge[T]]) -> list[Edge[frozenset[T]]]:
    """Overlapping ranges as disjoint ones, each with all of its targets."""
    spend(len(edges))
    changes: defaultdict[int, list[int]] = defaultdict(list)
    for index, (low, high, _) in enumerate(edges):
        changes[low].append(index)
        changes[high + 1].append(index)
    active: set[int] = set()
    pieces = []
    for low, after in pairwise(sorted(changes)):
        active.symmetric_difference_update(changes[low])
        if active:
            pieces.append((low, after - 1, frozenset([edges[index][2] for index in active])))
            spend(1 + len(active) // 8)
    return pieces


def product(dfas: Sequence[Dfa], label: Callable[[dict[int, Any]], Any], needed: int = 0) -> Dfa:
    """Run automata side by side, for as long as the first `needed` all live.

    `label` gets the labels of those that accept, by their index.
    """

    def moves(members: frozenset[tuple[int, int]]) -> Iterable[Edge[frozenset[tuple[int, int]]]]:
        pieces = split([(low, high, (i, to)) for i, at in members for low, high, to in dfas[i].edges[at]])
        return [p for p in pieces if sum(i < needed for i, _ in p[2]) == needed] if needed else pieces

    return explore(
        frozenset((i, 0) for i in range(len(dfas))),
        moves,
        lambda members: label({i: dfas[i].labels[at] for i, at in members if dfas[i].labels[at]}),
    )


@once
def intersection(first: Dfa, second: Dfa) -> Dfa:
    if first is ANY_TEXT or first is second:
        return second
    return first if second is ANY_TEXT else product([first, second], lambda found: len(found) == 2, 2)


@once
def difference(first: Dfa, second: Dfa) -> Dfa:
    return product([first, second], lambda found: found.keys() == {0}, 1)


def union(dfas: Sequence[Dfa]) -> Dfa:
    return dfas[0] if len(dfas) == 1 else product(dfas, bool)


@once
def lengths(least: int, most: float) -> Dfa:
    """Any text with a length in this range."""
    if least == 0 and most == float("inf"):
        return ANY_TEXT
    last = least if most == float("inf") else most

    def moves(count: int) -> list[Edge[int]]:
        return [(low, high, count + (count < last)) for low, high in CHARACTERS if count < most]

    return explore(0, moves, lambda count: count >= least)


@once
def words(texts: frozenset[str]) -> Dfa:
    """Exactly these texts. The label of each is a tuple that holds it."""
    trie: list[dict[int, int]] = [{}]
    ends = {}
    for text in sorted(texts):
        if any("\ud800" <= character <= "\udfff" for character in text):
            continue  # UTF-8 cannot spell half of a surrogate pair
        state = 0
        for symbol in map(ord, text):
            state = trie[state].setdefault(symbol, len(trie))
            if state == len(trie):
                trie.append({})
        ends[state] = (text,)
        spend(1 + len(text))
        check_size(len(trie), 5 * MAX_LEXEME_STATES, "states")
    edges = [[(symbol, symbol, target) for symbol, target in row.items()] for row in trie]
    return Dfa(edges, [ends.get(state) for state in range(len(trie))])


def closed_by(text: Dfa, closer: Sequence[int]) -> Dfa:
    """The texts of a language, each followed by the first `closer` in it.

    A state is that of `text` before the symbols that may be the start of the closer, and how many those are.
    """
    marker = "".join(map(chr, closer))

    def moves(state: tuple[int, int]) -> Iterable[Edge[tuple[int, int]]]:
        at, matched = state
        if matched == len(marker):
            return []
        edges, special = [], []
        for symbol in set(marker):
            read = marker[:matched] + symbol
            spend(1 + len(read) // 8)
            if start := next((n for n in range(len(read), 0, -1) if read.endswith(marker[:n])), 0):
                special.append((ord(symbol), ord(symbol), -1))
                if (to := text.after(at, read[:-start])) >= 0:
                    edges.append((ord(symbol), ord(symbol), (to, start)))
        if (at := text.after(at, marker[:matched])) >= 0:
            pieces = split(text.edges[at] + special)
            edges += [(low, high, (min(targets), 0)) for low, high, targets in pieces if -1 not in targets]
        return sorted(edges)

    return explore((0, 0), moves, lambda state: state[1] == len(marker) and text.labels[state[0]])


def labelled(languages: dict[int, Dfa]) -> Dfa:
    """The union, labelled with the keys of the languages that match."""
    indices, dfas = list(languages), list(languages.values())
    if len(dfas) == 1:
        return Dfa(dfas[0].edges, [frozenset(indices) if label else None for label in dfas[0].labels])
    return product(dfas, lambda found: frozenset(indices[i] for i in found))
