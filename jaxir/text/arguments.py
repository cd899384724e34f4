"""How a call's arguments are written: as a JSON object, or as one element each."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxir.errors import SchemaError
from jaxir.schema import Syntax, choice, json_value, optional, sequence, until
from jaxir.schema.limits import spend
from jaxir.text.layout import Cursor

Json = dict[str, Any]

ANNOTATIONS = {"type", "title", "description", "default", "examples", "deprecated", "$comment"}
OBJECT_KEYWORDS = ANNOTATIONS | {"properties", "required", "additionalProperties"}
ROOT_KEYWORDS = OBJECT_KEYWORDS | {"$defs", "definitions", "$schema"}


@dataclass(frozen=True)
class Notation:
    """Plain JSON, and the base of the others."""

    def syntax(self, schema: Json) -> Syntax:
        return json_value(schema, closed=True)

    def read(self, cursor: Cursor, schema: Json) -> str:
        """The arguments at the cursor, as JSON text."""
        return cursor.json()


@dataclass(frozen=True)
class Elements(Notation):
    """Each argument is `opener`, its key, `before_text` or `before_json`, its value and `closer`."""

    opener: str
    before_text: str
    before_json: str
    closer: str

    def syntax(self, schema: Json) -> Syntax:
        for keyword in schema.keys() - ROOT_KEYWORDS:
            raise SchemaError(f"{keyword!r} at # cannot be enforced in this model's format")
        parts = []
        for key, member in members_of(schema).items():
            if not is_raw(member):
                json_text = json_value(with_root(member, schema), closed=True)
                value = sequence(self.before_json, json_text, self.closer)
            elif "enum" in member:
                value = sequence(self.before_text, choice(*member["enum"]), self.closer)
            else:
                value = sequence(self.before_text, until(self.closer))
            whole = sequence(self.opener, key, value)
            parts.append(whole if key in schema.get("required", ()) else optional(whole))
        return sequence(*parts)

    def read(self, cursor: Cursor, schema: Json) -> str:
        written = []
        for key, member in members_of(schema).items():
            if is_raw(member) and cursor.skip(self.opener + key + self.before_text):
                written.append(f"{quoted(key)}: {quoted(cursor.up_to(self.closer))}")
            elif cursor.skip(self.opener + key + self.before_json):
                written.append(f"{quoted(key)}: {cursor.json()}")
                cursor.up_to(self.closer)
        return f"{{{', '.join(written)}}}"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def members_of(schema: Json) -> Json:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if (
        not isinstance(properties, Mapping)
        or not isinstance(required, list)
        or set(map(type, required)) - {str}
    ):
        raise SchemaError("'properties' at # must be an object, and 'required' a list of names")
    return {
        **properties,
        **{key: schema.get("additionalProperties", True) for key in required if key not in properties},
    }


def is_raw(schema: Any) -> bool:
    """Whether a value is written as bare text. A string with other constraints is quoted, to enforce them."""
    if (
        not isinstance(schema, Mapping)
        or schema.get("type") != "string"
        or schema.keys() - ANNOTATIONS - {"enum"}
    ):
        return False
    options = schema.get("enum", [""])
    return (
        isinstance(options, list)
        and bool(options)
        and all(isinstance(o, str) and "\n" not in o for o in options)
    )


def with_root(member: Any, root: Json) -> Any:
    """A part of a schema as a schema of its own, whose references still lead where they did."""

    def moved(value: Any) -> Any:
        spend(2 + len(value) // 4 if isinstance(value, str) else 2)
        if isinstance(value, list):
            return list(map(moved, value))
        if not isinstance(value, Mapping):
            return value
        result = {
            key: each if key in ("const", "enum") and not isinstance(each, Mapping) else moved(each)
            for key, each in value.items()
        }
        if isinstance(target := value.get("$ref"), str) and (target == "#" or target.startswith("#/")):
            result["$ref"] = f"#/$defs/root{target[1:]}"
        return result

    return {"$defs": {"root": moved(root), "member": moved(member)}, "$ref": "#/$defs/member"}
