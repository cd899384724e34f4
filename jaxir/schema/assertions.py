"""Reads the keywords that hold no subschema."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from jaxir.schema.automata import ANY_TEXT, words
from jaxir.schema.formats import FORMATS, LONGEST, NOT_REGULAR
from jaxir.schema.limits import SizeError, UnenforceableError
from jaxir.schema.numbers import Number
from jaxir.schema.regex import Pattern, compile_pattern, compile_regex
from jaxir.schema.shapes import (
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
    either,
)

SIZES: dict[str, Callable[..., Shape]] = {"Length": String, "Items": Array, "Properties": Object}


def read_pattern(source: str) -> Pattern:
    try:
        return compile_pattern(source, search=True)
    except SizeError:
        return Pattern(ANY_TEXT, exact=False)


def read_scalar(keyword: str, schema: dict[str, Any]) -> Shape | None:
    """The shape that a keyword without subschemas asks for."""
    value = schema[keyword]
    match keyword:
        case "minimum":
            return Number(low=(value, int(schema.get("exclusiveMinimum") is True)))
        case "maximum":
            return Number(high=(value, -(schema.get("exclusiveMaximum") is True)))
        case "exclusiveMinimum" if not isinstance(value, bool):
            return Number(low=(value, 1))
        case "exclusiveMaximum" if not isinstance(value, bool):
            return Number(high=(value, -1))
        case "multipleOf":
            if not 0 < value < math.inf:
                raise UnenforceableError("it must be positive")
            return Number(multiple_of=frozenset([Fraction(repr(value))]))
        case "pattern":
            language, exact = read_pattern(value)
            return String(language=language, loose=not exact)
        case "format" if value in FORMATS:
            language = compile_regex(FORMATS[value])
            return String(most=LONGEST.get(value, math.inf), language=language, formatted=True)
        case "format" if value in NOT_REGULAR:
            return String(loose=True)
        case _ if keyword[3:] in SIZES:
            return SIZES[keyword[3:]](**{"least" if keyword.startswith("min") else "most": read_count(value)})
    return None


def read_count(value: Any) -> int:
    if type(value) not in (int, float) or value < 0 or value % 1:
        raise UnenforceableError("it must be a count")
    return int(value)


def read_names(values: list[Any]) -> tuple[str, ...]:
    if not all(isinstance(value, str) for value in values):
        raise UnenforceableError("it must list strings")
    return tuple(dict.fromkeys(values))


def read_enum(values: list[Any], place: str) -> Shapes:
    def node(value: Any) -> Node:
        return (Term(place, lambda: read_enum([value], place)),)

    shapes: list[Shape] = []
    if texts := frozenset(value for value in values if isinstance(value, str)):
        shapes.append(String(most=max(map(len, texts)), language=words(texts)))
    for value in values:
        match value:
            case None | bool():
                shapes.append(Constant("null" if value is None else str(value).lower()))
            case int() | float():
                shapes.append(Number((value, 0), (value, 0), integer=isinstance(value, int)))
            case list():
                shapes.append(Array(len(value), len(value), prefix=tuple(map(node, value))))
            case dict():
                properties = tuple((name, node(member)) for name, member in value.items())
                shapes.append(
                    Object(properties=properties, required=(*value,), extras=(Extras((), NOTHING),))
                )
    return either(shapes)
