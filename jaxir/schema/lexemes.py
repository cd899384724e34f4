"""The text within a value, as small automata that follow one another and are read in lockstep."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from jaxir.ops.grammar.layout import COUNT, UNLIMITED, VERBATIM, Kind
from jaxir.schema.automata import (
    ANY_BYTES,
    ANY_TEXT,
    Dfa,
    closed_by,
    labelled,
    reachable_labels,
    split,
    words,
)
from jaxir.schema.limits import once, spend
from jaxir.schema.machine import State
from jaxir.schema.notation import COMPACT_JSON, JSON, Notation, Quote, Spellings
from jaxir.schema.numbers import Number, spell_number
from jaxir.schema.regex import compile_regex
from jaxir.schema.shapes import Constant, String
from jaxir.schema.shortcuts import Shortcut
from jaxir.schema.spelling import Spelled, spell

_LONGEST_SCALAR = 128


class Frontier(NamedTuple):
    """Every reading of the text so far."""

    threads: frozenset[tuple["Lexeme", int]] = frozenset()
    """The lexemes that are under way, each with its state."""
    goals: frozenset[Any] = frozenset()
    """What the readings that are complete have led to."""

    @property
    def ahead(self) -> frozenset[Any]:
        """The goals that are reached, or still can be."""
        ahead = self.goals
        for lexeme, at in self.threads:
            ahead = ahead | lexeme.ahead(at) if ahead else lexeme.ahead(at)
        return ahead

    def fill(self, state: State, state_of: Callable[["Frontier"], int | None], endless: bool = True) -> None:
        """Give a state its edges, to the frontiers for which `state_of` has a number.

        `endless` promises that no reading can cut another short.
        """
        moves = [move for lexeme, at in self.threads for move in lexeme.moves(at)]
        if len(self.threads) > 1:
            moves = [
                (low, high, (joined(to for to, _ in targets), sum({*_flags(targets)})))
                for low, high, targets in split(moves)
            ]
        for low, high, (frontier, flags) in moves:
            if (target := state_of(frontier)) is not None:
                state.edges.append((low, high, target, flags))
        if self.threads and not self.goals:
            state.ceiling = max(lexeme.spelled.ceilings[at] for lexeme, at in self.threads)
        for lexeme, at in self.threads:
            shortcut = lexeme.shortcut(at)
            alone = len(self.threads) == 1 and not self.goals
            beside_others = endless and shortcut.run == UNLIMITED and lexeme.room >= _LONGEST_SCALAR
            if shortcut > state.shortcut and (alone or beside_others or shortcut.kinds == Kind.ANY):
                state.shortcut, state.room = shortcut, lexeme.room

    @property
    def is_free(self) -> bool:
        """Whether some reading takes any byte."""
        return any(lexeme.shortcut(at).kinds == Kind.ANY for lexeme, at in self.threads)


def _flags(targets: Iterable[tuple[Frontier, int]]) -> Iterable[int]:
    return (flags & flag for _, flags in targets for flag in (COUNT, VERBATIM))


def goal(name: Hashable) -> Frontier:
    return Frontier(goals=frozenset([name]))


def joined(frontiers: Iterable[Frontier]) -> Frontier:
    if len(parts := list(frontiers)) == 1:
        return parts[0]
    spend(1 + len(parts))
    threads = frozenset(thread for part in parts for thread in part.threads)
    return Frontier(threads, frozenset(name for part in parts for name in part.goals))


class Lexeme:
    """An automaton over bytes, and what follows each of its labels."""

    def __init__(
        self, spelled: Spelled, then: Callable[[Any], Frontier], verbatim: bool = False, room: int = UNLIMITED
    ) -> None:
        self.spelled, self.room, self._then, self._flags = spelled, room, then, VERBATIM * verbatim
        self._frontiers: dict[int, Frontier] = {}
        self._following: dict[Any, Frontier] = {}
        self._ahead: dict[int, frozenset[Any]] = {}

    def at(self, state: int) -> Frontier:
        if (frontier := self._frontiers.get(state)) is None:
            dfa = self.spelled.dfa
            parts = [Frontier(frozenset([(self, state)]))] if dfa.edges[state] else []
            if label := dfa.labels[state]:
                parts.append(self._after(label))
            frontier = self._frontiers[state] = joined(parts)
        return frontier

    def moves(self, state: int) -> list[tuple[int, int, tuple[Frontier, int]]]:
        counted = len(self.spelled.shortcuts) if self.room < UNLIMITED else 0
        return [
            (low, high, (self.at(to), self._flags | COUNT * (to < counted)))
            for low, high, to in self.spelled.dfa.edges[state]
        ]

    def shortcut(self, state: int) -> Shortcut:
        return self.spelled.shortcuts[state] if state < len(self.spelled.shortcuts) else Shortcut()

    def ahead(self, state: int) -> frozenset[Any]:
        if state not in self._ahead:
            labels = reachable_labels(self.spelled.dfa)[state]
            spend(2 * len(labels))
            parts = [self._after(label).ahead for label in labels]
            self._ahead[state] = parts[0] if len(parts) == 1 else frozenset().union(*parts)
        return self._ahead[state]

    def _after(self, label: Any) -> Frontier:
        if label not in self._following:
            self._following[label] = self._then(label)
        return self._following[label]


class Writer:
    """Makes the lexemes of one notation. Each method gives the frontier at the start of what it describes."""

    def __init__(self, notation: Notation) -> None:
        self.notation, self._verbatim = notation, notation not in (JSON, COMPACT_JSON)

    def literal(self, spellings: Spellings, then: Frontier) -> Frontier:
        return Lexeme(_literal(spellings), lambda _: then, self._verbatim).at(0) if spellings else then

    def space(self, then: Frontier) -> Frontier:
        return Lexeme(_pattern(self.notation.space), lambda _: then).at(0) if self.notation.space else then

    def between(self, member: Frontier, closer: Spellings, closed: Frontier) -> tuple[Frontier, Frontier]:
        """What follows an opening bracket, and what follows a member."""
        member, close = self.space(member), self.space(self.literal(closer, closed))
        return joined([member, close]), joined([self.literal(self.notation.comma, member), close])

    def scalars(self, shapes: tuple[tuple[int, Any], ...], then: Callable[[Any], Frontier]) -> Frontier:
        """Numbers and constants. `then` takes the indices of the shapes that held."""
        return Lexeme(_scalars(shapes, self.notation), then).at(0)

    def strings(self, shapes: tuple[tuple[int, String], ...], then: Callable[[Any], Frontier]) -> Frontier:
        def quoted(quote: Quote) -> Frontier:
            spelled, room = _strings(shapes, quote)
            return self.literal(quote.opener, Lexeme(spelled, then, not quote.escaped, room).at(0))

        return joined(map(quoted, self.notation.strings))

    def key(self, quote: Quote, text: Dfa) -> Frontier:
        """A key and its colon, with the key's label as the goal."""

        def then(label: Any) -> Frontier:
            colon = self.literal(self.notation.colon, goal(label))
            return colon if quote.escaped else self.literal(quote.closer, colon)

        spelled = spell(text, quote=quote.closer) if quote.escaped else _unending(spell(text))
        return self.literal(quote.opener, Lexeme(spelled, then).at(0))


def _bytes(dfa: Dfa, shortcuts: Iterable[Shortcut] = ()) -> Spelled:
    return Spelled(dfa, list(shortcuts), [UNLIMITED] * len(dfa.edges))


def _unending(spelled: Spelled) -> Spelled:
    """Without the shortcuts that rule long tokens out, since those may reach into what follows."""
    return spelled._replace(shortcuts=[s if s.run == UNLIMITED else Shortcut() for s in spelled.shortcuts])


@once
def _literal(spellings: Spellings) -> Spelled:
    return _bytes(spell(words(frozenset([spellings] if isinstance(spellings, str) else spellings))).dfa)


@once
def _pattern(source: str) -> Spelled:
    return _bytes(spell(compile_regex(source)).dfa)


@once
def _scalars(shapes: tuple[tuple[int, Constant | Number], ...], notation: Notation) -> Spelled:
    def spelt(shape: Constant | Number) -> Dfa:
        return (
            spell_number(shape) if isinstance(shape, Number) else _literal(getattr(notation, shape.text)).dfa
        )

    return _bytes(labelled({index: spelt(shape) for index, shape in shapes}))


@once
def _strings(strings: tuple[tuple[int, String], ...], quote: Quote) -> tuple[Spelled, int]:
    """The strings' bytes and their greatest length. The one counter holds that; states hold the others."""
    most = max(string.most for _, string in strings)
    texts = {i: s.text(s.most if s.most < most else math.inf) for i, s in strings}
    if quote.escaped:
        only_counted = any(s.language is ANY_TEXT and s.most == most for _, s in strings)
        spelled = spell(
            labelled(texts),
            quote=quote.closer,
            multiline=quote.multiline,
            most=most,
            only_counted=only_counted,
        )
        return spelled, int(min(most, UNLIMITED))
    if most == math.inf and all(text is ANY_TEXT for text in texts.values()):
        free = closed_by(Dfa(ANY_BYTES.edges, [frozenset(texts)]), quote.closer.encode())
        return _bytes(free, (Shortcut(0 if label else Kind.ANY) for label in free.labels)), UNLIMITED
    most += len(quote.closer)
    text = closed_by(labelled(texts), list(map(ord, quote.closer)))
    return _unending(spell(text, closer=quote.closer, most=most)), int(min(most, UNLIMITED))
