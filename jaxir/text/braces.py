"""Gemma 4's notation for arguments: JSON with bare keys in sorted order, and strings between `<|"|>`.

A value with constraints that this notation has no grammar for is written as JSON, so that they hold.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxir.schema import Syntax, choice, json_value, optional, repeat, sequence, until
from jaxir.schema.limits import spend
from jaxir.text.arguments import (
    ANNOTATIONS,
    ROOT_KEYWORDS,
    Json,
    Notation,
    is_raw,
    members_of,
    quoted,
    with_root,
)
from jaxir.text.layout import Cursor

QUOTE = '<|"|>'
_MAX_DEPTH = 6  # deeper values are JSON, which can also recur
_BARE_KEY = r"[\w$@.-]+"
_LEXEME = re.compile(
    rf'<\|"\|>(?P<text>.*?)<\|"\|>|(?<=[{{,])(?P<key>{_BARE_KEY}):|"(?:[^"\\]|\\.)*"|[^<"]', re.DOTALL
)
_LOCAL_REFERENCE = re.compile(r"#/(\$defs|definitions)/([\w.-]+)")


@dataclass(frozen=True)
class Braces(Notation):
    def syntax(self, schema: Json) -> Syntax:
        return _value(schema, schema, _MAX_DEPTH)

    def read(self, cursor: Cursor, schema: Json) -> str:
        parts: list[str] = []
        depth = 0
        while depth or not parts:
            found = cursor.take(_LEXEME)
            depth += (found[0] == "{") - (found[0] == "}")
            if found["text"] is not None:
                parts.append(quoted(found["text"]))
            else:
                parts.append(f"{quoted(found['key'])}:" if found["key"] else found[0])
        return "".join(parts)


def _value(given: Any, root: Json, depth: int) -> Syntax:
    spend(50)  # references can make the values grow as a power of the depth
    schema = _resolved(given, root)
    if depth and isinstance(schema, Mapping):
        keywords = schema.keys() - ANNOTATIONS
        if is_raw(schema):
            text = sequence(choice(*schema["enum"]), QUOTE) if "enum" in schema else until(QUOTE)
            return sequence(QUOTE, text)
        if not keywords and "type" not in schema:
            return choice(sequence(QUOTE, until(QUOTE)), json_value(True))
        if schema.get("type") == "array" and keywords <= {"items"}:
            if isinstance(items := schema.get("items", {}), Mapping):
                item = _value(items, root, depth - 1)
                return sequence("[", optional(sequence(item, repeat(sequence(",", item)))), "]")
        elif schema.get("type") == "object" and "properties" in schema and keywords <= ROOT_KEYWORDS:
            if schema.get("additionalProperties", False) is False:
                return sequence("{", _members(schema, root, depth - 1), "}")
        elif alternatives := _alternatives(schema, root):
            return choice(*(_value(each, root, depth - 1) for each in alternatives))
    return json_value(root if given is root else with_root(given, root), closed=True)


def _resolved(schema: Any, root: Json) -> Any:
    """What a plain reference leads to."""
    if not isinstance(schema, Mapping) or schema.keys() - (ANNOTATIONS - {"type"}) != {"$ref"}:
        return schema
    found = _LOCAL_REFERENCE.fullmatch(str(schema["$ref"]))
    return root[found[1]].get(found[2], schema) if found and isinstance(root.get(found[1]), dict) else schema


def _alternatives(schema: Mapping[str, Any], root: Json) -> list[Any]:
    """The branches of a union, if each has a type of its own, so that their first bytes tell them apart."""
    keywords, branches = schema.keys() - ANNOTATIONS, []
    if not keywords and isinstance(schema.get("type"), list):
        branches = [{"type": each} for each in schema["type"]]
    elif keywords == {"anyOf"} and "type" not in schema and isinstance(schema["anyOf"], list):
        branches = [_resolved(each, root) for each in schema["anyOf"]]
    types = [each.get("type") if isinstance(each, Mapping) else None for each in branches]
    return branches if len({each for each in types if isinstance(each, str)}) == len(branches) else []


def _members(schema: Mapping[str, Any], root: Json, depth: int) -> Syntax | str:
    members = members_of(dict(schema))
    keys = sorted(members, key=str.lower)
    parts = [
        sequence(key if re.fullmatch(_BARE_KEY, key) else quoted(key), ":", _value(members[key], root, depth))
        for key in keys
    ]
    required = [key in schema.get("required", ()) for key in keys]
    if not any(required):
        return optional(_some_of(parts)) if parts else ""
    first = required.index(True)
    before = (optional(sequence(part, ",")) for part in parts[:first])
    after = (
        sequence(",", part) if needed else optional(sequence(",", part))
        for part, needed in zip(parts[first + 1 :], required[first + 1 :], strict=True)
    )
    return sequence(*before, parts[first], *after)


def _some_of(parts: Sequence[Syntax]) -> Syntax:
    """One or more of the parts, in order and with commas. Halving keeps the size at n log n."""
    if len(parts) == 1:
        return parts[0]
    early, late = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    return choice(
        sequence(_some_of(early), *(optional(sequence(",", part)) for part in late)), _some_of(late)
    )
