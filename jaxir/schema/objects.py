"""Which keys may come next in an object: the declared ones in their order, then any others."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from jaxir.errors import SchemaError
from jaxir.schema.automata import ANY_TEXT, Dfa, product, reachable_labels, words
from jaxir.schema.limits import MAX_KEY_PAIRS, MAX_MEMBERS, check_size, spend
from jaxir.schema.shapes import NOTHING, Extras, Node, Object, is_inhabited
from jaxir.schema.spelling import spell


class Key(NamedTuple):
    """A name that some object declares, or else all the keys that match the same patterns."""

    name: str | None
    patterns: frozenset[Dfa] = frozenset()


class Member(NamedTuple):
    """How far one of the possible objects has come."""

    choice: int
    position: int
    size: int


class Plan:
    """One object's keys."""

    def __init__(self, shape: Object, closed: bool, place: str) -> None:
        self.shape = shape
        self.names = [name for name in shape.names if is_inhabited(shape.value(name))]
        self.known = set(shape.names)
        silent = closed and shape.lists_keys and not shape.extras
        self.open = not silent and Extras((), NOTHING) not in shape.extras
        self.patterns = [pattern for extras in shape.extras for pattern, _ in extras.patterns]
        if shape.keys:
            self.patterns.append(shape.key_language)
        if self.open and shape.least > len(shape.required) + 1:
            raise SchemaError(f"minProperties at {place}: undeclared keys cannot be kept distinct")
        self.required = set(shape.required)
        backwards = accumulate((name in self.required for name in reversed(self.names)), initial=0)
        self.required_from = list(backwards)[::-1]
        bounded = shape.most < (math.inf if self.open else len(self.names))
        self.most = min(shape.most, MAX_MEMBERS) if bounded else math.inf
        self.extras: dict[Key, Node] = {}

    def extra_value(self, key: Key) -> Node | None:
        """The value of a key that this object does not declare, if it may have that key."""
        if not self.open or key.name in self.known:
            return None
        if key.name is not None:
            node = self.shape.value(key.name)
        elif self.shape.keys and self.shape.key_language not in key.patterns:
            return None
        else:
            node = self.shape.extra_value(key.patterns.__contains__)
        return node if is_inhabited(node) else None

    def can_finish(self, position: int, count: int) -> bool:
        available = len(self.names) - position + bool(self.extras)
        return count + self.required_from[position] <= self.most and count + available >= self.shape.least

    def following(self, member: Member) -> Iterator[tuple[Key, Node, Member]]:
        choice, start, count = member
        count = count + 1 if self.most < math.inf else min(count + 1, self.shape.least)
        for position, name in enumerate(self.names[start:], start + 1):
            spend(2)
            if self.can_finish(position, count):
                yield Key(name), self.shape.value(name), Member(choice, position, count)
            if name in self.required:
                return
        if self.shape.least <= count <= self.most:
            spend(2 * len(self.extras))
            for key, node in self.extras.items():
                yield key, node, Member(choice, len(self.names), count)


class Keys:
    """The keys of all the objects that one value may be, as one automaton."""

    def __init__(self, plans: dict[int, Plan]) -> None:
        self._plans, self._pairs = plans, 0
        names = words(frozenset(name for plan in plans.values() for name in plan.known))
        text = Dfa(names.edges, [label and Key(*label) for label in names.labels])
        if opened := [plan for plan in plans.values() if plan.open]:
            dfas = [text, ANY_TEXT, *dict.fromkeys(pattern for plan in opened for pattern in plan.patterns)]

            def label(found: dict[int, Any]) -> Key | None:
                if 0 in found:
                    return found[0]
                key = Key(None, frozenset(dfas[i] for i in found if i > 1))
                return key if any(plan.extra_value(key) is not None for plan in opened) else None

            text = product(dfas, label)
        keys = list(dict.fromkeys(filter(None, text.labels)))
        for plan in opened:
            spend(len(keys))
            plan.extras = {key: node for key in keys if (node := plan.extra_value(key)) is not None}
        self.extras = {key for key in keys if key.name is None}
        self.spelled = spell(text, quoted=True)
        self.reach = reachable_labels(self.spelled.dfa)
        self.start = frozenset(Member(i, 0, 0) for i, plan in plans.items() if plan.can_finish(0, 0))
        self._following: dict[frozenset[Member], frozenset[tuple[Key, Any]]] = {}

    def following(self, members: frozenset[Member]) -> frozenset[tuple[Key, Any]]:
        """Each key that may come next, with its possible values and the member that each leads to."""
        if members not in self._following:
            options: dict[Key, list[tuple[Node, Member]]] = {}
            for member in sorted(members):
                for key, node, after in self._plans[member.choice].following(member):
                    options.setdefault(key, []).append((node, after))
            self._pairs += sum(map(len, options.values()))
            check_size(self._pairs, MAX_KEY_PAIRS, "pairs of keys that may follow each other")
            self._following[members] = frozenset(
                (key, tuple(values)) for key, values in options.items() if key in self.reach[0]
            )
        return self._following[members]

    def complete(self, members: frozenset[Member]) -> frozenset[int]:
        """The objects that may close here."""
        return frozenset(
            choice
            for choice, position, count in members
            if not self._plans[choice].required_from[position] and count >= self._plans[choice].shape.least
        )
