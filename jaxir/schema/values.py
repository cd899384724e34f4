"""The states that read JSON values."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from jaxir.errors import SchemaError
from jaxir.ops.grammar.layout import COUNT, UNLIMITED
from jaxir.schema.automata import ANY_TEXT, Dfa, product, words
from jaxir.schema.limits import MAX_MEMBERS, blame, once, spend
from jaxir.schema.machine import Machine, Rule, State
from jaxir.schema.numbers import Number, spell_number
from jaxir.schema.objects import Keys, Member, Plan
from jaxir.schema.shapes import (
    Array,
    Constant,
    Node,
    Object,
    Shape,
    String,
    is_inhabited,
    is_possible,
    shapes_of,
)
from jaxir.schema.spelling import Spelled, spell


class Option(NamedTuple):
    """A value that may come next, and what its caller wants back if it does."""

    node: Node
    closed: bool
    """Whether its objects allow no extra keys unless they say so."""
    then: Hashable


class Choice(NamedTuple):
    shape: Any
    closed: bool


Items = frozenset[tuple[int, int]]
"""The arrays that are still possible, each with the items that it has read."""


class Values:
    """Makes one rule for each set of shapes that a value may have."""

    def __init__(self, machine: Machine, whitespace: bool) -> None:
        self.machine, self.whitespace = machine, whitespace
        self._rules: dict[tuple[Choice, ...], Rule] = {}
        self._choices: dict[tuple[Node, bool], list[Choice]] = {}

    def expect(
        self, state: State, options: Iterable[Option], resume: Callable[[frozenset[Any]], int]
    ) -> None:
        """Let `state` read a value, then go to the state that `resume` gives for the options that held."""
        wanted: dict[Choice, list[Hashable]] = {}
        place = "#"
        for node, closed, then in options:
            place = node[0].place if node else place
            for choice in self._choices_of(node, closed):
                spend(2 + len(getattr(choice.shape, "properties", ())) // 8)
                wanted.setdefault(choice, []).append(then)
        if not wanted:
            return
        if (choices := tuple(wanted)) not in self._rules:
            self._rules[choices] = _Value(self, choices, place).rule
        thens = list(wanted.values())
        self._rules[choices].call(state, lambda held: resume(frozenset(t for i in held for t in thens[i])))

    def _choices_of(self, node: Node, closed: bool) -> list[Choice]:
        if (node, closed) not in self._choices:
            with blame(f"the schema at {node[0].place if node else '#'}"):
                shapes = list(filter(is_possible, shapes_of(node)))
            for shape in shapes:
                if refusal := getattr(shape, "refusal", ""):
                    raise SchemaError(refusal)
            self._choices[node, closed] = [
                Choice(s, closed and isinstance(s, Array | Object)) for s in shapes
            ]
        return self._choices[node, closed]


class _Value:
    """The states of one rule. Its outcome is the set of the indices of the choices that held."""

    def __init__(self, values: Values, choices: tuple[Choice, ...], place: str) -> None:
        self.values, self.choices, self.place, self.state = values, choices, place, values.machine.state
        self.rule = Rule(self.state(self.start))

    def of_type(self, *types: type) -> tuple[tuple[int, Any], ...]:
        return tuple((i, shape) for i, (shape, _) in enumerate(self.choices) if isinstance(shape, types))

    def start(self, state: State) -> None:
        if bare := self.of_type(Constant, Number):
            with blame(f"minimum, maximum or multipleOf at {self.place}"):
                self.bare(state, _bare(bare), 0)
        if strings := self.of_type(String):
            with blame(f"pattern, enum, minLength or maxLength at {self.place}"):
                self.spelled, self.room = _strings(strings)
            state.on('"', self.state(self.string, 0))
        if arrays := self.of_type(Array):
            state.on("[", self.state(self.array, frozenset((i, 0) for i, _ in arrays)))
        if objects := self.of_type(Object):
            with blame(f"properties at {self.place}"):
                self.keys = Keys({i: Plan(shape, self.choices[i].closed, self.place) for i, shape in objects})
            state.on("{", self.state(self.object, self.keys.start))

    def finished(self, state: State, held: frozenset[int]) -> None:
        self.rule.end(state, held)

    def spaced(self, state: State, fill: Callable[..., None], argument: Hashable) -> None:
        """What follows a comma or a colon."""
        fill(state, argument)
        if self.values.whitespace:
            state.on(" ", self.state(fill, argument))

    def bare(self, state: State, dfa: Dfa, at: int) -> None:
        state.edges += [(low, high, self.state(self.bare, dfa, to), 0) for low, high, to in dfa.edges[at]]
        if dfa.labels[at]:
            self.finished(state, dfa.labels[at])

    def string(self, state: State, at: int) -> None:
        dfa, shortcuts, ceilings = self.spelled
        for low, high, to in dfa.edges[at]:
            counts = self.room < UNLIMITED and to < len(shortcuts)
            state.edges.append((low, high, self.state(self.string, to), COUNT * counts))
        state.room, state.ceiling = self.room, ceilings[at]
        if at < len(shortcuts):
            state.shortcut = shortcuts[at]
        if dfa.labels[at]:
            self.finished(state, dfa.labels[at])

    def array(self, state: State, items: Items) -> None:
        self.item(state, items)
        self.close_array(state, items)

    def item(self, state: State, items: Items) -> None:
        self.values.expect(state, self.next_items(items), lambda held: self.state(self.after_item, held))

    def after_item(self, state: State, items: Items) -> None:
        if self.next_items(items):
            state.on(",", self.state(self.spaced, self.item, items))
        self.close_array(state, items)

    def close_array(self, state: State, items: Items) -> None:
        if held := frozenset(i for i, count in items if count >= self.choices[i].shape.least):
            state.on("]", self.state(self.finished, held))

    def next_items(self, items: Items) -> list[Option]:
        options = []
        spend(2 * len(items))
        for i, count in sorted(items):
            array, closed = self.choices[i]
            if array.least > MAX_MEMBERS:
                raise SchemaError(f"minItems at {self.place}: it is more than {MAX_MEMBERS:,}")
            counted = array.most < math.inf or count < max(array.least, len(array.prefix))
            if count < min(array.most, MAX_MEMBERS + (not counted)) and is_inhabited(array.item(count)):
                options.append(Option(array.item(count), closed, (i, count + counted)))
        return options

    def object(self, state: State, members: frozenset[Member]) -> None:
        self.open_key(state, members)
        self.close_object(state, members)

    def open_key(self, state: State, members: frozenset[Member]) -> None:
        if ends := self.keys.following(members):
            state.on('"', self.state(self.key, 0, ends))

    def key(self, state: State, at: int, ends: frozenset[tuple[Any, Any]]) -> None:
        """`ends` pairs each key that this one may yet become with the options for its value."""
        (dfa, shortcuts, _), reach, options = self.keys.spelled, self.keys.reach, dict(ends)
        spend(2 + len(ends) // 4)
        if dfa.labels[at]:
            state.on(":", self.state(self.spaced, self.member, options[dfa.labels[at]]))
        for low, high, to in dfa.edges[at]:
            if left := reach[to] & options.keys():
                kept = ends if len(left) == len(ends) else frozenset((key, options[key]) for key in left)
                state.edges.append((low, high, self.state(self.key, to, kept), 0))
        # Endless text leaves every name behind, so it is legal if all the other keys are.
        endless = at < len(shortcuts) and shortcuts[at].kinds and shortcuts[at].run == UNLIMITED
        if endless and (reach[at] & self.keys.extras) <= options.keys():
            state.shortcut = shortcuts[at]

    def member(self, state: State, options: tuple[tuple[Node, Member], ...]) -> None:
        expected = [Option(node, self.choices[member.choice].closed, member) for node, member in options]
        self.values.expect(state, expected, lambda held: self.state(self.after_member, held))

    def after_member(self, state: State, members: frozenset[Member]) -> None:
        if self.keys.following(members):
            state.on(",", self.state(self.spaced, self.open_key, members))
        self.close_object(state, members)

    def close_object(self, state: State, members: frozenset[Member]) -> None:
        if held := self.keys.complete(members):
            state.on("}", self.state(self.finished, held))


def _labelled(languages: dict[int, Dfa]) -> Dfa:
    """The union, labelled with the keys of the languages that match."""
    indices, dfas = list(languages), list(languages.values())
    if len(dfas) == 1:
        return Dfa(dfas[0].edges, [frozenset(indices) if label else None for label in dfas[0].labels])
    return product(dfas, lambda found: frozenset(indices[i] for i in found))


@once
def _bare(shapes: tuple[tuple[int, Shape], ...]) -> Dfa:
    constants = {i: words(frozenset([shape.text])) for i, shape in shapes if isinstance(shape, Constant)}
    return _labelled(constants | {i: spell_number(shape) for i, shape in shapes if isinstance(shape, Number)})


@once
def _strings(strings: tuple[tuple[int, String], ...]) -> tuple[Spelled, int]:
    """The strings' bytes and their greatest length. The one counter holds that; states hold the others."""
    most = max(string.most for _, string in strings)
    text = _labelled({i: s.text(s.most if s.most < most else math.inf) for i, s in strings})
    only_counted = any(s.language is ANY_TEXT and s.most == most for _, s in strings)
    return spell(text, quoted=True, most=most, only_counted=only_counted), int(min(most, UNLIMITED))
