"""Reads an argument in bare text, where only its schema can tell a string from another value."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from jaxir.schema import find_breach
from jaxir.text.cursor import Cursor, Emit, Reading
from jaxir.text.json_text import as_json, read_text, read_value

_LONGEST_SCALAR = 48
_STARTS = {
    "null": "nN",
    "boolean": "tTfF",
    "number": "-0123456789",
    "array": "[",
    "object": "{",
    "string": "",
}
_TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", list: "array"}


def read_bare(cursor: Cursor, emit: Emit, closer: str, root: Mapping[str, Any], key: str) -> Reading[None]:
    """It is a string, unless it spells another valid value. While it may, it is held back."""
    try:
        schema = _member(root, root, key, {}) or {}
        types = _types(schema, root, {})
    except (AttributeError, TypeError, RecursionError):  # a malformed part, which the grammar had no use for
        schema, types = {}, set(_STARTS)
    if "string" not in types:
        yield from read_value(cursor, emit)
        yield from cursor.expect(closer)
        return
    first = (yield from cursor.fill(1))[:1]
    if first and any(first in _STARTS[each] for each in types):
        end = yield from cursor.look_for(closer, None if first in "[{" else _LONGEST_SCALAR)
        if end >= 0 and (value := as_json(cursor.text[:end])) and _is_valid(value, schema, root):
            emit(value)
            cursor.advance(end + len(closer))
            return
    yield from read_text(cursor, emit, closer)


def _is_valid(value: str, schema: Any, root: Mapping[str, Any]) -> bool:
    shared = {name: root[name] for name in ("$defs", "definitions", "$schema", "properties") if name in root}
    return find_breach(shared | {"type": "array", "items": schema}, f"[{value}]") is None


def _member(schema: Any, root: Mapping[str, Any], key: str, known: dict[int, Any]) -> Any:
    """What an object's schema, with its parts and branches, says of one key. None if it says nothing."""
    if not isinstance(schema, Mapping) or id(schema) in known:
        return known.get(id(schema))
    known[id(schema)] = None
    parts = [_member(each, root, key, known) for each in (*schema.get("allOf", ()), _target(schema, root))]
    branches = (*schema.get("anyOf", ()), *schema.get("oneOf", ()))
    choices = [[_member(each, root, key, known) for each in branches]]
    if key in schema.get("properties", ()):
        parts.append(schema["properties"][key])
    else:
        choices.append([*schema.get("patternProperties", {}).values(), schema.get("additionalProperties")])
    parts += [{"anyOf": some} for each in choices if (some := [one for one in each if one or one == {}])]
    if parts := list(filter(None, parts)):
        known[id(schema)] = {"allOf": parts}
    return known[id(schema)]


def _types(schema: Any, root: Mapping[str, Any], known: dict[int, set[str]]) -> set[str]:
    """The JSON types that a schema may allow. It can name too many, but never too few."""
    if not isinstance(schema, Mapping):
        return set(_STARTS)
    if id(schema) in known:
        return known[id(schema)]
    known[id(schema)] = types = set(_STARTS)
    if named := schema.get("type"):
        types &= {
            each.replace("integer", "number") for each in ([named] if isinstance(named, str) else named)
        }
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        types &= {_TYPES.get(type(each), "object") for each in values}
    for branches in filter(None, (schema.get("anyOf"), schema.get("oneOf"))):
        types &= set[str]().union(*(_types(each, root, known) for each in branches))
    for part in (*schema.get("allOf", ()), _target(schema, root)):
        types &= _types(part, root, known)
    return types


def _target(schema: Mapping[str, Any], root: Mapping[str, Any]) -> Any:
    """Where a reference by JSON pointer leads."""
    start, *steps = unquote(schema.get("$ref", "")).split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        items = dict(enumerate(target)) if isinstance(target, list) else target
        name = (
            int(step)
            if isinstance(target, list) and step.isdecimal()
            else step.replace("~1", "/").replace("~0", "~")
        )
        target = items.get(name) if isinstance(items, Mapping) else None
    return target
