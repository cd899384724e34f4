"""The tools that a reply may call: their grammar, and the calls in a text that obeyed it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jaxir.errors import JaxirError
from jaxir.schema import Syntax, choice, repeat, sequence
from jaxir.schema.limits import blame, compiling
from jaxir.text.layout import Cursor, spelt, syntax_of
from jaxir.text.replies import parse_reply
from jaxir.text.tool_formats import Json, ToolFormat

MAX_TOOLS = 256
CALL_MARK = "\ud800"
"""Stands for a record's call token in a stream's text. No bytes decode to it."""
_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


def read_tools(tools: Any) -> list[Json]:
    """Definitions in OpenAI's form, from that form or from its bare `function` objects."""
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise JaxirError(f"tools must be a list of at most {MAX_TOOLS} definitions")
    functions: dict[str, Json] = {}
    for index, tool in enumerate(tools):
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        if not (function and isinstance(name, str) and _NAME.fullmatch(name)):
            raise JaxirError(
                f"tools[{index}] needs a function whose name is text of 1 to 128 letters, digits or _.:/-"
            )
        if not isinstance(function.get("description"), str | None):
            raise JaxirError(f"the description of the tool {name!r} must be text")
        if name in functions:
            raise JaxirError(f"two tools have the name {name!r}")
        functions[name] = dict(function)
        if hasattr(parameters := function.get("parameters"), "model_json_schema"):
            functions[name]["parameters"] = parameters.model_json_schema()
        elif parameters is not None and not isinstance(parameters, Mapping):
            raise JaxirError(f"the parameters of the tool {name!r} must be a JSON Schema or a Pydantic class")
    return [{"type": "function", "function": function} for function in functions.values()]


class Calls:
    """One call, or with `parallel` several, to any of the tools."""

    def __init__(self, format: ToolFormat, tools: list[Json], parallel: bool) -> None:
        self.format = format
        self._parallel = parallel and format.between is not None
        self.parameters = {
            function["name"]: {"type": "object", **(function.get("parameters") or {"properties": {}})}
            for function in (tool["function"] for tool in tools)
        }

    def after_opener(self) -> Syntax:
        format = self.format
        with compiling(), blame("the schema at #"):
            named = [
                sequence(name, syntax_of(format.after_name), format.arguments.syntax(schema))
                for name, schema in self.parameters.items()
            ]
        call = sequence(syntax_of(format.before_name), choice(*named), syntax_of(format.closer))
        others = repeat(sequence(format.between or "", call)) if self._parallel else ""
        return sequence(syntax_of(format.list_opener), call, others, format.list_closer)

    def parse(self, text: str) -> list[Json]:
        """The whole calls in a text that starts at an opener. One that was cut short is left out."""
        calls: list[Json] = []
        with suppress(ValueError):
            for name, arguments in self._read(Cursor(text)):
                function = {"name": name, "arguments": arguments}
                calls.append({"id": f"call_{len(calls)}", "type": "function", "function": function})
        return calls

    def as_prose(self, text: str) -> str:
        """What to show of a text that starts at an opener and turned out to hold no call."""
        return ""

    def _read(self, cursor: Cursor) -> Iterator[tuple[str, str]]:
        format = self.format
        more = cursor.skip((format.opener, format.list_opener, format.before_name))
        names = sorted(self.parameters, key=len, reverse=True)
        while more and (name := next((each for each in names if cursor.skip((each, format.after_name))), "")):
            arguments = format.arguments.read(cursor, self.parameters[name])
            if cursor.skip(format.closer):
                yield name, arguments
            more = format.between is not None and cursor.skip((format.between, format.before_name))


class UnpromptedCalls(Calls):
    """Calls under a template record when no tools were offered. No grammar holds them, so any name and
    arguments pass, and only the call token opens one, never its text."""

    def __init__(self, format: ToolFormat) -> None:
        super().__init__(replace(format, opener=CALL_MARK), [], parallel=True)

    def parse(self, text: str) -> list[Json]:
        parsed = parse_reply(text, CALL_MARK, "".join, spelt(self.format.after_name))
        return parsed["tool_calls"] if parsed else []

    def as_prose(self, text: str) -> str:
        return "" if self.parse(text) else text.replace(CALL_MARK, "")
