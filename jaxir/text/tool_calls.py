"""The tools that a reply may call: their grammar, and the calls in a text that obeyed it."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from jaxir.errors import JaxirError, SchemaError
from jaxir.schema import Syntax, choice, json_value, optional, repeat, sequence, until
from jaxir.text.tool_formats import Json, ToolFormat

MAX_TOOLS = 256
_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_ANNOTATIONS = {"type", "title", "description", "default", "examples", "deprecated", "$comment"}
_OBJECT_KEYWORDS = _ANNOTATIONS | {
    "properties",
    "required",
    "additionalProperties",
    "$defs",
    "definitions",
    "$schema",
}


def read_tools(tools: Any) -> list[Json]:
    """Definitions in OpenAI's form, from that form or from its bare `function` objects."""
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise JaxirError(f"tools must be a list of at most {MAX_TOOLS} definitions")
    functions: dict[str, Json] = {}
    for index, tool in enumerate(tools):
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not _NAME.fullmatch(name := str(function.get("name") or "")):
            raise JaxirError(
                f"tools[{index}] needs a function whose name has 1 to 128 letters, digits or _.:/-"
            )
        if name in functions:
            raise JaxirError(f"two tools have the name {name!r}")
        functions[name] = dict(function)
        if hasattr(parameters := function.get("parameters"), "model_json_schema"):
            functions[name]["parameters"] = parameters.model_json_schema()  # type: ignore[union-attr]
        elif parameters is not None and not isinstance(parameters, Mapping):
            raise JaxirError(f"the parameters of the tool {name!r} must be a JSON Schema or a Pydantic class")
    return [{"type": "function", "function": function} for function in functions.values()]


class Calls:
    """One call, or with `parallel` several, to any of the tools."""

    def __init__(self, format: ToolFormat, tools: list[Json], parallel: bool) -> None:
        self.format = format
        self._parallel = parallel
        self.parameters = {
            function["name"]: {"type": "object", **(function.get("parameters") or {"properties": {}})}
            for function in (tool["function"] for tool in tools)
        }

    def after_opener(self) -> Syntax:
        format = self.format
        named = (sequence(name, format.after_name, self._arguments(name)) for name in self.parameters)
        call = sequence(format.before_name, choice(*named), format.closer)
        return (
            sequence(call, repeat(sequence(format.between, format.opener, call))) if self._parallel else call
        )

    def _arguments(self, name: str) -> Syntax:
        schema = self.parameters[name]
        if not self.format.parameter:
            return json_value(schema, closed=True)
        for keyword in schema.keys() - _OBJECT_KEYWORDS:
            raise SchemaError(
                f"{keyword!r} at # in the tool {name!r} cannot be enforced in this model's format"
            )
        before, after, closer = self.format.parameter
        parts = []
        for key, member in _members(schema).items():
            if not _is_raw(member):
                value = sequence(json_value(_with_root(member, schema), closed=True), closer)
            elif "enum" in member:
                value = sequence(choice(*member["enum"]), closer)
            else:
                value = until(closer)
            whole = sequence(before, key, after, value)
            parts.append(whole if key in schema.get("required", ()) else optional(whole))
        return sequence(*parts)

    def parse(self, text: str) -> list[Json]:
        """The whole calls in a text that starts at an opener. One that was cut short is left out."""
        calls: list[Json] = []
        with suppress(ValueError):
            for name, arguments in self._read(_Reader(text)):
                function = {"name": name, "arguments": arguments}
                calls.append({"id": f"call_{len(calls)}", "type": "function", "function": function})
        return calls

    def _read(self, reader: "_Reader") -> Iterator[tuple[str, str]]:
        format, separator = self.format, ""
        while reader.skip(separator + format.opener + format.before_name):
            name, separator = reader.up_to(format.after_name), format.between
            arguments = self._read_parameters(reader, name) if format.parameter else reader.json()
            if reader.skip(format.closer):
                yield name, arguments

    def _read_parameters(self, reader: "_Reader", name: str) -> str:
        assert self.format.parameter
        before, after, closer = self.format.parameter
        members, written = _members(self.parameters[name]), []
        while reader.skip(before):
            key, value = reader.up_to(after), reader.up_to(closer)
            value = json.dumps(value, ensure_ascii=False) if _is_raw(members[key]) else value
            written.append(f"{json.dumps(key, ensure_ascii=False)}: {value}")
        return f"{{{', '.join(written)}}}"


def _members(schema: Json) -> Json:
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


def _is_raw(schema: Any) -> bool:
    """Whether a value is written as bare text. A string with other constraints is quoted, to enforce them."""
    if (
        not isinstance(schema, Mapping)
        or schema.get("type") != "string"
        or schema.keys() - _ANNOTATIONS - {"enum"}
    ):
        return False
    options = schema.get("enum", [""])
    return (
        isinstance(options, list)
        and bool(options)
        and all(isinstance(o, str) and "\n" not in o for o in options)
    )


def _with_root(member: Any, root: Json) -> Any:
    """A part of a schema as a schema of its own, whose references still lead where they did."""

    def moved(value: Any) -> Any:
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


class _Reader:
    """A cursor that raises `ValueError` where the text ends too soon."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def skip(self, expected: str) -> bool:
        found = self._text.startswith(expected, self._at)
        self._at += len(expected) * found
        return found

    def up_to(self, marker: str) -> str:
        start, end = self._at, self._text.index(marker, self._at)
        self._at = end + len(marker)
        return self._text[start:end]

    def json(self) -> str:
        start, (_, self._at) = self._at, json.JSONDecoder().raw_decode(self._text, self._at)
        return self._text[start : self._at]
