"""Takes sets of values from one another, for `not`, `if` and `oneOf`."""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

from jaxir.schema.automata import difference
from jaxir.schema.limits import SizeError, spend
from jaxir.schema.numbers import Number
from jaxir.schema.shapes import (
    EVERYTHING,
    NOTHING,
    Array,
    Constant,
    Extras,
    Node,
    Object,
    Shape,
    Shapes,
    String,
    Term,
    as_loose,
    both,
    either,
    is_inhabited,
    is_possible,
    meet,
    overlap,
)


def one_of(shapes: Shapes, branches: list[Shapes]) -> Shapes:
    """The shapes that are in exactly one branch. If they would be too many, that is left to the check."""
    narrowed = [meet(shapes, branch) for branch in branches]
    parts: list[Shape] = []
    try:
        for index, branch in enumerate(narrowed):
            spend(len(branches) // 8)
            parts += subtract(
                branch, tuple(s for other in branches[:index] + branches[index + 1 :] for s in other)
            )
        return either(parts)
    except SizeError:
        return as_loose(either(shape for branch in narrowed for shape in branch))


def subtract(shapes: Shapes, removed: Shapes) -> Shapes:
    """What is in `shapes` and not in `removed`. A part that no shape describes is kept, as loose."""

    def without(a: Shape, b: Shape) -> Iterable[Shape]:
        if not (common := overlap(a, b)) or not is_possible(common):
            return [a]
        return [part for way in _violations(a, b) if (part := overlap(a, way)) and is_possible(part)]

    for b in removed:
        shapes = either([part for a in shapes for part in without(a, b)])
    return shapes


def _violations(a: Any, b: Any) -> Iterator[Shape]:
    """Each way in which a value of `a` can fail to be in `b`, which has the same type."""
    if isinstance(b, Constant):
        return
    if isinstance(b, Number):
        if b.low[0] > -math.inf:
            yield Number(high=(b.low[0], b.low[1] - 1))
        if b.high[0] < math.inf:
            yield Number(low=(b.high[0], b.high[1] + 1))
        for divisor in sorted(b.multiple_of | ({Fraction(1)} if b.integer else set())):
            yield Number(not_multiple_of=frozenset([divisor]))
        yield from (Number(multiple_of=frozenset([divisor])) for divisor in sorted(b.not_multiple_of))
        return
    kind = type(b)
    if b.loose:
        yield kind(loose=True)
        return
    if b.least:
        yield kind(most=b.least - 1)
    if b.most < math.inf:
        yield kind(least=b.most + 1)
    if isinstance(b, String):
        yield String(language=difference(a.language, b.language), loose=b.formatted)
    elif isinstance(b, Array):
        known = max(len(a.prefix), len(b.prefix), a.most == 1)
        for index in range(known):
            for node in _breaches(b.item(index), a.item(index)):
                yield Array(least=index + 1, prefix=((),) * index + (node,))
        if b.rest == NOTHING:
            yield Array(least=known + 1)
        elif any(is_inhabited(both(a.rest, node)) for node in _breaches(b.rest, a.rest)):
            yield Array(least=known + 1, loose=True)
    else:
        yield from (Object(properties=((name, NOTHING),)) for name in b.required)
        closed = Extras((), NOTHING) in a.extras
        if not closed and (set(b.extras) - {*a.extras, Extras((), ())} or _breaches(b.keys, a.keys)):
            yield Object(least=1, loose=True)
            return
        for name in dict.fromkeys(a.names + b.names):
            for node in _breaches(b.value(name), a.value(name)):
                yield Object(properties=((name, node),), required=(name,))


def _breaches(node: Node, known: Node) -> list[Node]:
    """The ways in which a value of `known` can fail `node`."""
    if known == NOTHING:
        return []
    return [()] if node == NOTHING else [(_negation(term),) for term in node if term not in known]


def _negation(term: Term) -> Term:
    if term.negation is None:
        term.negation = Term(term.place, lambda: subtract(EVERYTHING, term.shapes()))
        term.negation.negation = term
    return term.negation
