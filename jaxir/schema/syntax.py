"""Combinators that describe a format: the text around JSON values, such as a tool call's."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxir.errors import SchemaError
from jaxir.schema.limits import blame
from jaxir.schema.notation import Notation


class Syntax(NamedTuple):
    """A part of a format. Wherever one is expected, a string stands for its literal text.

    It holds only JSON's types, so that another process can compile it.
    """

    kind: str
    arguments: tuple[Any, ...]


def sequence(*parts: Syntax | str) -> Syntax:
    return Syntax("sequence", parts)


def choice(*parts: Syntax | str) -> Syntax:
    if not parts:
        raise SchemaError("there is nothing to choose from")
    return Syntax("choice", parts)


def optional(part: Syntax | str) -> Syntax:
    return choice(part, "")


def repeat(part: Syntax | str) -> Syntax:
    """Any number of times, or none."""
    return Syntax("repeat", (part,))


def regex(pattern: str | re.Pattern[str]) -> Syntax:
    """Text that matches as a whole."""
    source, flags = (pattern, 0) if isinstance(pattern, str) else (pattern.pattern, pattern.flags)
    if not isinstance(source, str):
        raise SchemaError("a regular expression must be over text, not bytes")
    return Syntax("regex", (source, flags))


def commit(part: Syntax | str = "") -> Syntax:
    """Once the text has come this far, every other reading of it is dropped."""
    return Syntax("commit", (part,))


def json_value(
    schema: Mapping[str, Any] | bool | str,
    *,
    closed: bool = False,
    any_order: bool = False,
    notation: Notation | None = None,
) -> Syntax:
    """A value of a JSON Schema, which is its own root for `$ref`.

    With `closed`, an object that lists `properties` has no other keys unless it says that it may. With
    `any_order`, required keys need not keep their declared order. Without a `notation` it is written as JSON.
    """
    return Syntax("json", (schema_text(schema), closed, any_order, notation))


def schema_text(schema: Mapping[str, Any] | bool | str) -> str:
    def plain(value: Any) -> dict[Any, Any]:
        if not isinstance(value, Mapping):
            raise TypeError(f"it holds a {type(value).__name__}")
        return dict(value)

    try:
        with blame("the schema at #"):
            return schema if isinstance(schema, str) else json.dumps(schema, default=plain)
    except (TypeError, ValueError) as error:
        raise SchemaError(f"the schema is not JSON: {error}") from None


def until(marker: str | None, then: Syntax | str = "", *, may_end: bool = False) -> Syntax:
    """Any bytes up to the first `marker`, the marker, and `then`. With no marker the text stays free.

    With `may_end`, the whole output may end before the marker.
    """
    if marker == "":
        raise SchemaError("a marker cannot be empty")
    return Syntax("until", (marker, then, may_end))
