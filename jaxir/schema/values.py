"""The states that read JSON values."""

import math
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple

from jaxir.ops.grammar.layout import KEYS_PER_WORD, UNLIMITED
from jaxir.schema.lexemes import Frontier, Writer, goal, joined
from jaxir.schema.limits import MAX_MEMBERS, UnenforceableError, blame, check_size, leave_to_check, spend
from jaxir.schema.loosening import loosened
from jaxir.schema.machine import Clause, Debt, Machine, Rule, State
from jaxir.schema.notation import Notation
from jaxir.schema.numbers import Number
from jaxir.schema.objects import CLOSE, Key, Keys, Members, Plan
from jaxir.schema.shapes import Array, Constant, Node, Object, String, is_inhabited, is_possible, shapes_of
from jaxir.schema.shortcuts import Shortcut

_ARRAY, _OBJECT, _ITEM = "array", "object", "item"


class Style(NamedTuple):
    closed: bool = False
    """Whether objects allow no extra keys unless they say so."""
    any_order: bool = False


class Option(NamedTuple):
    """A value that may come next, and what its caller wants back if it does."""

    node: Node
    style: Style
    then: Hashable


class Choice(NamedTuple):
    shape: Any
    style: Style


Items = frozenset[tuple[int, int]]
"""The arrays that are still possible, each with the items that it has read."""


class Values:
    """Makes one rule for each set of shapes that a value may have. It holds the `loose` nodes to less,
    and if it `merges`, also those that may be one of several arrays or objects."""

    def __init__(self, machine: Machine, loose: set[Node], merges: bool) -> None:
        self.machine, self.loose, self._merges = machine, loose, merges
        self.nodes: dict[Rule, dict[Node, None]] = {}
        """What each rule reads."""
        self._rules: dict[Hashable, Rule] = {}
        self._choices: dict[tuple[Node, Style], list[Choice]] = {}

    def expect(
        self,
        state: State,
        options: Iterable[Option],
        notation: Notation,
        resume: Callable[[frozenset[Any]], int],
    ) -> None:
        """Let `state` read a value, then go to the state that `resume` gives for the options that held."""
        wanted: dict[Choice, list[Hashable]] = {}
        nodes: dict[Node, None] = {}
        for node, style, then in options:
            nodes[node] = None
            for choice in self._choices_of(node, style):
                spend(2 + len(getattr(choice.shape, "properties", ())) // 8)
                wanted.setdefault(choice, []).append(then)
        if not wanted:
            return
        # Choices after which the caller goes on alike are one group.
        numbers: dict[frozenset[Hashable], int] = {}
        groups = tuple(numbers.setdefault(frozenset(thens), len(numbers)) for thens in wanted.values())
        choices, thens = tuple(wanted), tuple(numbers)
        private = len(thens) > 1 and not any(isinstance(shape, Array | Object) for shape, _ in choices)
        name = choices, groups, notation, (state.rule, thens) if private else None
        if (rule := self._rules.get(name)) is None:
            rule = self._rules[name] = Rule(private=private)
            _Value(self, rule, choices, groups, notation)
        self.nodes.setdefault(rule, {}).update(nodes)
        rule.call(state, lambda held: resume(frozenset().union(*(thens[group] for group in held))))

    def _choices_of(self, node: Node, style: Style) -> list[Choice]:
        if (node, style) not in self._choices:
            with blame(f"the schema at {node[0].place if node else '#'}"):
                if self._merges and any(
                    [*map(type, shapes_of(node))].count(kind) > 1 for kind in (Array, Object)
                ):
                    self.loose.add(node)
                shapes = list(filter(is_possible, loosened(node) if node in self.loose else shapes_of(node)))
            if node in self.loose or any(getattr(shape, "loose", False) for shape in shapes):
                leave_to_check()
            self._choices[node, style] = [
                Choice(shape, style if isinstance(shape, Array | Object) else Style()) for shape in shapes
            ]
        return self._choices[node, style]


class _Value:
    """The states of one rule. Its outcome is the set of the groups of the choices that held."""

    def __init__(
        self,
        values: Values,
        rule: Rule,
        choices: tuple[Choice, ...],
        groups: tuple[int, ...],
        notation: Notation,
    ) -> None:
        self.values, self.rule, self.choices, self.groups = values, rule, choices, groups
        self.writer, self.inner = Writer(notation), notation.inner or notation
        self.state = partial(values.machine.state, rule)
        self._finishes: dict[frozenset[int], Frontier] = {}
        self._guards: dict[Members, dict[Any, list[Clause]]] = {}
        rule.start = self.state(self.start)

    def of_type(self, *types: type) -> tuple[tuple[int, Any], ...]:
        return tuple((i, shape) for i, (shape, _) in enumerate(self.choices) if isinstance(shape, types))

    def grouped(self, choices: Iterable[int]) -> frozenset[int]:
        return frozenset(self.groups[choice] for choice in choices)

    def finish(self, groups: frozenset[int]) -> Frontier:
        """What ends a value that is not a string."""
        if groups not in self._finishes:
            self._finishes[groups] = self.writer.literal(self.writer.notation.after, goal(groups))
        return self._finishes[groups]

    def start(self, state: State) -> None:
        writer, parts = self.writer, []
        self.nests = bool(self.of_type(Array, Object))
        if scalars := self.of_type(Constant, Number):
            parts.append(writer.scalars(scalars, lambda held: self.finish(self.grouped(held))))
        if self.of_type(Array):
            self.first_item, self.later_item = writer.between(goal(_ITEM), "]", goal(CLOSE))
            parts.append(writer.literal("[", goal(_ARRAY)))
        if objects := self.of_type(Object):
            self.keys = Keys({i: Plan(shape, *self.choices[i].style) for i, shape in objects}, writer)
            self.rule.words = -(-len(self.keys.indices) // KEYS_PER_WORD)
            parts.append(writer.literal(writer.notation.open_object, goal(_OBJECT)))
        parts = [writer.literal(writer.notation.before, joined(parts))] if parts else []
        if strings := self.of_type(String):
            parts.append(writer.strings(strings, lambda held: goal(self.grouped(held))))
        self.text(state, joined(parts))

    def text(self, state: State, frontier: Frontier) -> None:
        """Before any bracket has opened, or after it has closed. A bracket gives way only to free text."""
        if _ARRAY in frontier.goals and not frontier.is_free:
            self.array(state, frozenset((i, 0) for i, _ in self.of_type(Array)), self.first_item)
        elif _OBJECT in frontier.goals and not frontier.is_free:
            self.object(state, self.keys.start, first=True)
        else:
            frontier.fill(state, lambda after: self.state(self.text, after), endless=not self.nests)
            if held := frontier.goals - {_ARRAY, _OBJECT}:
                self.rule.end(state, frozenset().union(*held))

    def array(self, state: State, items: Items, frontier: Frontier) -> None:
        """Between items."""
        options = self.next_items(items)
        complete = self.grouped(i for i, count in items if count >= self.choices[i].shape.least)
        possible = {name for name, found in ((_ITEM, options), (CLOSE, complete)) if found}

        def state_of(after: Frontier) -> int | None:
            if possible.isdisjoint(after.ahead):
                return None
            if CLOSE in after.goals:
                return self.state(self.text, self.finish(complete))
            return self.state(self.array, items, after)

        frontier.fill(state, state_of)
        if _ITEM in frontier.goals:
            self.values.expect(
                state, options, self.inner, lambda held: self.state(self.array, held, self.later_item)
            )

    def next_items(self, items: Items) -> list[Option]:
        options = []
        spend(2 * len(items))
        for i, count in sorted(items):
            array, style = self.choices[i]
            check_size(array.least, MAX_MEMBERS, "items")
            counted = array.most < math.inf or count < max(array.least, len(array.prefix))
            if count < min(array.most, MAX_MEMBERS + (not counted)) and is_inhabited(array.item(count)):
                options.append(Option(array.item(count), style, (i, count + counted)))
        return options

    def object(self, state: State, members: Members, first: bool) -> None:
        """After the opening bracket, or after a value."""
        texts = self.keys.texts(members)
        self.key(state, members, texts.first if first else texts.later)
        state.guard = None
        state.debts = [
            Debt([self.state(self.key, members, goal(key)) for key in keys], enough)
            for keys, enough in self.keys.debts(members)
        ]

    def key(self, state: State, members: Members, frontier: Frontier) -> None:
        """On the way to a value or to the closing bracket, with a guard that asks for either."""
        guards = self.guards(members)

        def state_of(after: Frontier) -> int | None:
            if guards.keys().isdisjoint(after.ahead):
                return None
            return (
                self.state(self.close, members)
                if CLOSE in after.goals
                else self.state(self.key, members, after)
            )

        frontier.fill(state, state_of)
        ahead = frontier.ahead
        spend(2 + len(ahead))
        state.guard = tuple(clause for name in ahead for clause in guards.get(name, ()))
        # Endless text leaves every name behind, so it is legal if all the other keys are.
        barred = any(name not in guards and name != CLOSE and name.name is None for name in ahead)
        if barred or state.shortcut.run != UNLIMITED:
            state.shortcut = Shortcut()
        if len(keys := [key for key in frontier.goals if key in guards]) > 1:
            raise UnenforceableError("two of its keys are written alike")
        for key in keys:
            state.mark = self.keys.indices.get(key.name, -1)
            options = [
                Option(node, self.choices[m.choice].style, m) for node, m in self.keys.following(members)[key]
            ]
            self.values.expect(state, options, self.inner, lambda held: self.state(self.object, held, False))

    def guards(self, members: Members) -> dict[Key | str, list[Clause]]:
        """When each key may come, and when the closing bracket."""
        if members not in self._guards:
            guards = self._guards[members] = {}
            for key in self.keys.following(members):
                reader, bit = self.state(self.key, members, goal(key)), self.keys.bits(key.name)
                guards[key] = [Clause(seen, bit, reader) for seen in self.keys.prerequisites(members, key)]
            if endings := self.keys.endings(members, self.groups):
                guards[CLOSE] = [Clause(seen) for seen, _ in endings]
        return self._guards[members]

    def close(self, state: State, members: Members) -> None:
        """After the closing bracket, where the keys that were seen decide the outcome."""
        (_, most), *_ = endings = self.keys.endings(members, self.groups)
        self.text(state, self.finish(most))
        state.guard = tuple(
            Clause(seen, turn=None if held == most else self.state(self.text, self.finish(held)))
            for seen, held in endings
        )
