"""The tools that a caller offers, and its choice among them, checked."""

import re
from collections.abc import Mapping
from typing import Any

from jaxir.checks import shown
from jaxir.errors import JaxirError
from jaxir.text.arguments import Json

MAX_TOOLS = 256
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


def choose_tools(tools: list[Json], tool_choice: Any) -> tuple[list[Json], bool]:
    """The tools that may be called, and whether one must be."""
    if not isinstance(tool_choice, str | Mapping | None):
        raise JaxirError(
            f"tool_choice must be text, or an object that names a tool, not {shown(tool_choice)}"
        )
    if tool_choice in (None, "auto", "none"):
        return [] if tool_choice == "none" else tools, False
    if isinstance(tool_choice, Mapping) and tool_choice.get("type") == "allowed_tools":
        match tool_choice.get("allowed_tools", tool_choice):
            case {"tools": [*allowed], **others} if others.get("mode", "auto") in ("auto", "required"):
                names = {_named(tools, each) for each in allowed}
                tools = [tool for tool in tools if tool["function"]["name"] in names]
                return choose_tools(tools, others.get("mode"))
        raise JaxirError('allowed_tools needs a list of tools, and the mode "auto" or "required"')
    if tool_choice == "required":
        if not tools:
            raise JaxirError('tool_choice is "required", but there are no tools')
        return tools, True
    name = _named(tools, tool_choice)
    return [tool for tool in tools if tool["function"]["name"] == name], True


def _named(tools: list[Json], choice: Any) -> str:
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else choice
    if not any(tool["function"]["name"] == name for tool in tools):
        raise JaxirError(
            f'tool_choice must be "auto", "required", "none" or one of the tools, not {shown(name)}'
        )
    return str(name)
