"""Larger and simpler sets of values, for where the exact ones would need too many states."""

import math
from collections.abc import Iterable, Sequence

from jaxir.schema.limits import once, spend
from jaxir.schema.numbers import Number
from jaxir.schema.shapes import (
    NOTHING,
    Array,
    Extras,
    Node,
    Object,
    Shape,
    Shapes,
    String,
    Term,
    either,
    shapes_of,
)

_FEW = 8
_LONG = 256


@once
def loosened(node: Node) -> Shapes:
    """One array and one object at most, and no pattern, divisor or large count."""
    shapes = shapes_of(node)
    arrays, objects = (
        [s for s in shapes if isinstance(s, Array)],
        [s for s in shapes if isinstance(s, Object)],
    )
    merged = {Array: _array(arrays) if arrays else None, Object: _object(objects) if objects else None}
    return either(merged.get(type(shape)) or _scalar(shape) for shape in shapes)


def _scalar(shape: Shape) -> Shape:
    if isinstance(shape, Number):
        return Number(shape.low, shape.high, shape.integer)
    if isinstance(shape, String):
        return String(min(shape.least, _FEW), shape.most if shape.most <= _LONG else math.inf, shape.loose)
    return shape


def _array(arrays: Sequence[Array]) -> Array:
    length = max(len(array.prefix) for array in arrays)
    prefix = tuple(_any_of(array.item(index) for array in arrays) for index in range(length))
    least, most = min(array.least for array in arrays), max(array.most for array in arrays)
    rest = _any_of(array.rest for array in arrays)
    return Array(min(least, _FEW), most if most <= _FEW else math.inf, arrays[0].loose, prefix, rest)


def _object(objects: Sequence[Object]) -> Object:
    first, names = objects[0], dict.fromkeys(name for each in objects for name in each.declared)
    spend(len(names) * len(objects))
    required = tuple(name for name in first.required if all(name in each.required for each in objects))
    extras = first.extras
    if any(each.extras != extras or any(patterns for patterns, _ in each.extras) for each in objects):
        extras = (Extras((), ()),)
    return Object(
        loose=first.loose,
        properties=tuple((name, _any_of(each.value(name) for each in objects)) for name in names),
        required=required,
        extras=extras,
        lists_keys=all(each.lists_keys for each in objects),
        ordered=first.ordered.intersection(required),
    )


def _any_of(given: Iterable[Node]) -> Node:
    nodes = [node for node in dict.fromkeys(given) if node != NOTHING] or [NOTHING]
    if len(nodes) == 1 or () in nodes:
        return min(nodes, key=len)
    # One term for each set of nodes, or a recursive schema would unfold for ever.
    union = Term(nodes[0][0].place, lambda: either(shape for node in nodes for shape in shapes_of(node)))
    return _unions().setdefault(frozenset(nodes), (union,))


@once
def _unions() -> dict[frozenset[Node], Node]:
    return {}
