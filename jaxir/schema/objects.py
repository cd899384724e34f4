"""Which keys may come next. States tell which objects are still possible, and the stack which keys came."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from jaxir.schema.automata import ANY_TEXT, Dfa, product, words
from jaxir.schema.lexemes import Frontier, Writer, goal, joined
from jaxir.schema.limits import MAX_ALTERNATIVES, MAX_KEYS, MAX_MEMBERS, check_size, leave_to_check, spend
from jaxir.schema.regex import compile_regex
from jaxir.schema.shapes import NOTHING, Extras, Node, Object, both, is_inhabited

CLOSE = "close"
"""The goal of a closing bracket."""
_FEW = 4
_UNQUOTED = r"""[^\x00-\x20<>{}\[\](),:="'][^\x00-\x1f<>{}\[\](),:="']*"""


class Key(NamedTuple):
    """A name that some object declares, or else all the keys that match the same patterns."""

    name: str | None
    patterns: frozenset[Dfa] = frozenset()


class Member(NamedTuple):
    """How far one of the possible objects has come."""

    choice: int
    optional: int = 0
    """The keys that it has read and does not require, as far as their number matters."""
    waiting: bool = False
    """Its last required key is yet to come. Until then it takes no undeclared key, or a model that was not
    told of the required ones could write others for ever. In any order, this holds for rivals' names."""


Members = frozenset[Member]


class Plan:
    """One object's keys."""

    def __init__(self, shape: Object, closed: bool, any_order: bool) -> None:
        self.shape, self.known, self.required = shape, set(shape.names), set(shape.required)
        self.names = [name for name in shape.names if is_inhabited(shape.value(name))]
        silent = closed and shape.lists_keys and not shape.extras
        self.open = not silent and Extras((), NOTHING) not in shape.extras
        self.patterns = [pattern for extras in shape.extras for pattern, _ in extras.patterns]
        if shape.keys:
            self.patterns.append(shape.key_language)
        self.any_order = any_order
        ordered = [name for name in self.names if name in shape.ordered]
        self.previous = {} if any_order else {later: earlier for earlier, later in pairwise(ordered)}
        self.last = ordered[-1] if ordered and self.open else None
        bounded = shape.most < (math.inf if self.open else len(self.names))
        self.most = max(min(shape.most, MAX_MEMBERS) - len(self.required), 0) if bounded else math.inf
        self.least = max(shape.least - len(self.required), 0)
        """Like `most`, it counts the keys that are not required."""
        check_size(self.least, MAX_MEMBERS, "members")
        if self.open and self.least > 1:
            leave_to_check()  # two undeclared keys could be the same

    def value(self, key: Key) -> Node | None:
        """That of a key which this object may have."""
        if key.name is not None and (self.open or key.name in self.known):
            node = self.shape.value(key.name)
        elif not self.open or (self.shape.keys and self.shape.key_language not in key.patterns):
            return None
        else:
            node = self.shape.extra_value(key.patterns.__contains__)
        return node if is_inhabited(node) else None


class _Texts(NamedTuple):
    """What some objects may have between their values."""

    first: Frontier
    later: Frontier
    keys: list[Key]


class Keys:
    """The keys of all the objects that one value may be."""

    def __init__(self, plans: dict[int, Plan], writer: Writer) -> None:
        self._plans, self._writer = plans, writer
        names = sorted({name for plan in plans.values() for name in plan.names})
        if len(names) > MAX_KEYS:
            leave_to_check()
        self.indices = {name: index for index, name in enumerate(names[:MAX_KEYS])}
        self._texts: dict[frozenset[int], _Texts] = {}
        self._following: dict[Members, dict[Key, list[tuple[Node, Member]]]] = {}
        self.start = frozenset(
            Member(i, waiting=plan.last is not None and (len(plans) > _FEW or not plan.any_order))
            for i, plan in plans.items()
            if not plan.least or self._can_fill(i)
        )

    def _can_fill(self, choice: int) -> bool:
        """Whether an object has enough keys for its least size."""
        plan, keys = self._plans[choice], self.following(frozenset([Member(choice)]))
        return any(key.name is None for key in keys) or len(keys) >= plan.shape.least

    def bits(self, *names: str | None) -> int:
        return sum(1 << self.indices[name] for name in names if name in self.indices)

    def texts(self, members: Members) -> _Texts:
        if (choices := frozenset(member.choice for member in members)) not in self._texts:
            plans, writer = [self._plans[choice] for choice in sorted(choices)], self._writer
            texts = {quote: _key_text(plans, quote.escaped) for quote in writer.notation.keys}
            keys = list(dict.fromkeys(label for text in texts.values() for label in text.labels if label))
            key = joined(writer.key(quote, text) for quote, text in texts.items())
            self._texts[choices] = _Texts(
                *writer.between(key, writer.notation.close_object, goal(CLOSE)), keys
            )
        return self._texts[choices]

    def following(self, members: Members) -> dict[Key, list[tuple[Node, Member]]]:
        """Each key that may still come, with its possible values and the member that each leads to."""
        if members not in self._following:
            ordered, keys = sorted(members), self.texts(members).keys
            spend(2 * len(keys) * len(members))
            self._following[members] = {key: found for key in keys if (found := self._options(ordered, key))}
        return self._following[members]

    def _options(self, members: list[Member], key: Key) -> list[tuple[Node, Member]]:
        """An object that is waiting stays possible after another's key only if there are few of them.

        Each such key could rule out one of them, so every subset would need states.
        """
        eager: list[tuple[Node, Member]] = []
        patient: list[tuple[Node, Member]] = []
        for choice, optional, waiting in members:
            plan = self._plans[choice]
            if key.name not in plan.required:
                optional = optional + 1 if plan.most < math.inf else min(optional + 1, plan.least)
            if optional <= plan.most and (node := plan.value(key)) is not None:
                waits = waiting and key.name not in plan.known and not (plan.any_order and key.name is None)
                after = Member(choice, optional, waiting and key.name != plan.last)
                (patient if waits else eager).append((node, after))
        return eager + patient if eager and len(self._plans) <= _FEW else eager

    def prerequisites(self, members: Members, key: Key) -> list[int]:
        """The key may come once any of these sets of keys has."""
        plans = [self._plans[member.choice] for _, member in self.following(members)[key]]
        found = sorted(
            {self.bits(plan.previous.get(key.name)) if key.name is not None else 0 for plan in plans}
        )
        return found if found[0] else [0]

    def debts(self, members: Members) -> Iterator[tuple[list[Key], int | None]]:
        """Keys that finish some object, or bring it closer to its least size, as a `Debt` has them."""
        following = self.following(members)
        for member in sorted(members):
            plan = self._plans[member.choice]
            spend(2 + len(plan.required))
            if member.optional >= plan.least or member.waiting:
                if all(Key(name) in following for name in plan.required):
                    yield list(map(Key, plan.required)), None
                continue
            spend(len(following) * len(members))
            own = [
                key
                for key, options in following.items()
                if any(m.choice == member.choice for _, m in options)
            ]
            optional = [key for key in own if key.name not in plan.required]
            yield [key for key in optional if key.name is None], 1
            yield optional, member.optional + 1  # of which one has not been seen

    def endings(self, members: Members, groups: tuple[int, ...]) -> list[tuple[int, frozenset[int]]]:
        """Sets of keys that complete some objects, with their groups. The first that was seen counts."""
        plans = {choice: self._plans[choice] for choice, *_ in sorted(members)}
        sized = [choice for choice, optional, _ in sorted(members) if optional >= plans[choice].least]
        if len({groups[choice] for choice in sized}) > 1:
            sized = [c for c in sized if not any(_rules_out(other, plans[c]) for other in plans.values())]
        needs: dict[int, set[int]] = {}
        for choice in sized:
            needs.setdefault(groups[choice], set()).add(self.bits(*plans[choice].required))
        unions: set[int] = set()
        for sets in needs.values():
            spend(len(unions) * len(sets))
            unions |= sets | {union | keys for union in unions for keys in sets}
            check_size(len(unions), MAX_ALTERNATIVES, "alternatives")
        spend(len(unions) * len(sized))
        endings = [
            (
                union,
                frozenset(group for group, sets in needs.items() if any(union | s == union for s in sets)),
            )
            for union in sorted(unions)
        ]
        return sorted(endings, key=lambda ending: -len(ending[1]))


def _rules_out(rival: Plan, plan: Plan) -> bool:
    """Whether `plan` still lacks a required key for as long as `rival` is possible too."""
    spend(1 + len(plan.required))
    for name in plan.shape.required:
        if (node := rival.value(Key(name))) is None or not is_inhabited(both(node, plan.shape.value(name))):
            return True
    return False


def _key_text(plans: list[Plan], escaped: bool) -> Dfa:
    """The keys of some objects, labelled."""
    names = words(frozenset(name for plan in plans for name in plan.known))
    text = Dfa(names.edges, [label and Key(*label) for label in names.labels])
    if not (opened := [plan for plan in plans if plan.open]):
        return text
    patterns = dict.fromkeys(pattern for plan in opened for pattern in plan.patterns)
    dfas = [text, ANY_TEXT if escaped else compile_regex(_UNQUOTED), *patterns]

    def label(found: dict[int, Any]) -> Key | None:
        if 0 in found:
            return found[0]
        key = Key(None, frozenset(dfas[i] for i in found if i > 1))
        return key if 1 in found and any(plan.value(key) is not None for plan in opened) else None

    return product(dfas, label)
