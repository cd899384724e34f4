"""Sets of JSON values: a union of shapes, each of one type. They intersect exactly."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxir.errors import SchemaError
from jaxir.pacing import cached_property
from jaxir.schema.automata import ANY_TEXT, Dfa, distances, intersection, lengths, union
from jaxir.schema.limits import MAX_ALTERNATIVES, SizeError, blame, check_size, leave_to_check, once, spend
from jaxir.schema.numbers import Number, spell_number


class LoopError(SchemaError):
    """A term that is needed while it is being worked out."""


class Term:
    """One subschema, worked out on first use, so that it may hold itself."""

    def __init__(self, place: str, compute: Callable[[], "Shapes"]) -> None:
        self.place, self._compute, self._busy = place, compute, False
        # Memos for the nodes that start with this term, which go when the schema does.
        self.meets: dict[Node, Shapes] = {}
        self.inhabited: dict[Node, bool] = {}
        self.negation: Term | None = None

    def shapes(self) -> "Shapes":
        if (self,) not in self.meets:
            if self._busy:
                raise LoopError(f"$ref at {self.place}: it leads back to itself with no value in between")
            self._busy = True
            try:
                with blame(f"the schema at {self.place}"):
                    self.meets[self,] = self._compute()
            finally:
                self._busy = False
        return self.meets[self,]


Node = tuple[Term, ...]
"""The values that satisfy all of these terms."""


@dataclass(frozen=True)
class Constant:
    text: str


@dataclass(frozen=True)
class _Sized:
    least: int = 0
    most: float = math.inf
    loose: bool = False
    """Whether the true set is smaller than this shape, so that a finished value must be checked."""


@dataclass(frozen=True)
class String(_Sized):
    language: Dfa = ANY_TEXT
    formatted: bool = False
    """Validators differ on a format, so what lies outside it is not known."""

    def text(self, most: float = math.inf) -> Dfa:
        """The language with its least length built in, and with `most` too."""
        return intersection(self.language, lengths(self.least, most))


@dataclass(frozen=True)
class Array(_Sized):
    prefix: tuple[Node, ...] = ()
    rest: Node = ()

    def item(self, index: int) -> Node:
        return self.prefix[index] if index < len(self.prefix) else self.rest


class Extras(NamedTuple):
    """What one subschema says about the keys that it does not declare."""

    patterns: tuple[tuple[Dfa, Node], ...]
    otherwise: Node


@dataclass(frozen=True)
class Object(_Sized):
    properties: tuple[tuple[str, Node], ...] = ()
    required: tuple[str, ...] = ()
    extras: tuple[Extras, ...] = ()
    keys: Node = ()
    lists_keys: bool = False
    """Whether `properties` was given, even an empty one."""
    ordered: frozenset[str] = frozenset()
    """The keys that `required` itself lists, which keep their declared order."""

    @cached_property
    def declared(self) -> dict[str, Node]:
        return dict(self.properties)

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.declared, *self.required]))

    @property
    def key_language(self) -> Dfa:
        return _language(self.keys)

    def value(self, name: str) -> Node:
        if self.keys and not self.key_language.matches(name):
            return NOTHING
        if name in self.declared:
            return self.declared[name]
        return self.extra_value(lambda pattern: pattern.matches(name))

    def extra_value(self, matches: Callable[[Dfa], bool]) -> Node:
        nodes = []
        spend(2 + len(self.extras))
        for patterns, otherwise in self.extras:
            nodes += [node for pattern, node in patterns if matches(pattern)] or [otherwise]
        return both(*nodes)


Shape = Constant | Number | String | Array | Object
Shapes = tuple[Shape, ...]

EVERYTHING: Shapes = (*map(Constant, ["null", "true", "false"]), Number(), String(), Array(), Object())
NOTHING: Node = (Term("#", tuple),)
NOTHING[0].shapes()  # every thread shares it, so none may find it busy


@once
def _language(node: Node) -> Dfa:
    strings = [shape for shape in shapes_of(node) if isinstance(shape, String)]
    if any(string.loose for string in strings):
        leave_to_check()
    return union([string.text(string.most) for string in strings])


def both(*nodes: Node) -> Node:
    terms = tuple(dict.fromkeys(term for node in nodes for term in node))
    return NOTHING if NOTHING[0] in terms else terms


def either(shapes: Iterable[Shape]) -> Shapes:
    found: dict[Shape, None] = {}
    for shape in shapes:
        found[shape] = None
        spend(1)
        check_size(len(found), MAX_ALTERNATIVES, "alternatives")
    return tuple(found)


def as_loose(shapes: Shapes) -> Shapes:
    """The same shapes, where some constraint on them is left to the check."""
    leave_to_check()
    return either(replace(shape, loose=True) if isinstance(shape, _Sized) else shape for shape in shapes)


def shapes_of(node: Node) -> Shapes:
    if not node:
        return EVERYTHING
    if node not in node[0].meets:
        shapes = EVERYTHING
        for term in node:
            try:
                shapes = meet(shapes, term.shapes())
            except SizeError:
                shapes = as_loose(shapes)
        node[0].meets[node] = shapes
    return node[0].meets[node]


def meet(first: Shapes, second: Shapes) -> Shapes:
    if first is EVERYTHING or second is EVERYTHING:
        return second if first is EVERYTHING else first
    spend(len(first) * len(second) // 4)
    return either(shape for a in first for b in second if (shape := overlap(a, b)))


def overlap(a: Any, b: Any) -> Shape | None:
    """The intersection, or None if a glance shows it to be empty."""
    if type(a) is not type(b) or isinstance(a, Constant):
        return a if a == b else None
    spend(4)
    if isinstance(a, Number):
        low, high = max(a.low, b.low), min(a.high, b.high)
        divisors = a.multiple_of | b.multiple_of, a.not_multiple_of | b.not_multiple_of
        return Number(low, high, a.integer or b.integer, *divisors) if low <= high else None
    sized = max(a.least, b.least), min(a.most, b.most), a.loose or b.loose
    if sized[0] > sized[1]:
        return None
    if isinstance(a, String):
        language = intersection(a.language, b.language)
        return None if language.is_empty else String(*sized, language, a.formatted or b.formatted)
    if isinstance(a, Array):
        spend(len(a.prefix) + len(b.prefix))
        prefix = tuple(both(a.item(i), b.item(i)) for i in range(max(len(a.prefix), len(b.prefix))))
        return Array(*sized, prefix, both(a.rest, b.rest))
    spend(len(a.properties) + len(b.properties) + (len(a.required) + len(b.required)) // 4)
    properties = {name: both(a.value(name), b.value(name)) for name in a.declared | b.declared}
    required = tuple(dict.fromkeys(a.required + b.required))
    if any(properties.get(name) == NOTHING for name in required):
        return None
    extras, keys = tuple(dict.fromkeys(a.extras + b.extras)), both(a.keys, b.keys)
    listed, ordered = a.lists_keys or b.lists_keys, a.ordered | b.ordered
    return Object(*sized, tuple(properties.items()), required, extras, keys, listed, ordered)


def is_inhabited(node: Node, path: dict[Node, bool] | None = None) -> bool:
    """Whether some finite value may satisfy the node. `path` notes which enclosing nodes recurred."""
    spend(1)
    if not node:
        return True
    path = {} if path is None else path
    if node in path:
        path[node] = True
        return False
    if node in node[0].inhabited:
        return node[0].inhabited[node]
    spend(5)
    try:
        shapes = shapes_of(node)
    except LoopError:
        return True
    path[node] = False
    with blame(f"multipleOf, pattern or minLength at {node[0].place}"):
        found = any(is_possible(shape, path) for shape in shapes)
    del path[node]
    if found or not any(path.values()):
        node[0].inhabited[node] = found
    return found


def is_possible(shape: Shape, path: dict[Node, bool] | None = None) -> bool:
    """False only for a shape that has no value."""
    spend(1)
    match shape:
        case Number():
            with suppress(SizeError):
                return shape.is_extreme or not spell_number(shape).is_empty
        case String(language=language) if language is not ANY_TEXT:
            with suppress(SizeError):
                text = shape.text()
                return not text.is_empty and (shape.most == math.inf or distances(text)[0] <= shape.most)
        case Array():
            needed = range(min(shape.least, len(shape.prefix) + 1))
            return all(is_inhabited(shape.item(index), path) for index in needed)
        case Object():
            closed = shape.least and Extras((), NOTHING) in shape.extras
            if closed and sum(is_inhabited(shape.value(name), path) for name in shape.names) < shape.least:
                return False
            values = map(shape.value, shape.required)
            return len(shape.required) <= shape.most and all(is_inhabited(node, path) for node in values)
    return True


def restricted(shape: Shape) -> Shapes:
    """Every value, except that those of this shape's type must have this shape."""
    return tuple(shape if type(other) is type(shape) else other for other in EVERYTHING)
