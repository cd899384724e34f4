"""How each family of models writes a tool call. A format is a few strings, from which both the grammar
and the parser follow."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxir.errors import JaxirError

Json = dict[str, Any]


@dataclass(frozen=True)
class ToolFormat:
    """A call is `opener`, `before_name`, the name, `after_name`, the arguments and `closer`."""

    opener: str
    before_name: str
    after_name: str
    closer: str
    between: str
    """What separates parallel calls."""
    parameter: tuple[str, str, str] | None = None
    """What stands before each argument's name, after it, and after its value. Without, they are JSON."""
    lead: str = ""
    """A marker that may come before the opener, and is not text."""


HERMES = ToolFormat("<tool_call>", '\n{"name": "', '", "arguments": ', "}\n</tool_call>", "\n")
QWEN_XML = ToolFormat(
    "<tool_call>",
    "\n<function=",
    ">\n",
    "</function>\n</tool_call>",
    "\n",
    ("<parameter=", ">\n", "\n</parameter>\n"),
)
LLAMA_3 = ToolFormat('{"name":', ' "', '", "parameters": ', "}", "; ", lead="<|python_tag|>")

_SIGNS = {
    ("<function=", "<parameter="): QWEN_XML,
    ("<tool_call>",): HERMES,
    ("ipython", '"parameters"'): LLAMA_3,
}
_INSTRUCTIONS = (
    "You can call these tools:\n<tools>\n{tools}\n</tools>\n\nTo call one, write:\n"
    '<tool_call>\n{{"name": <its name>, "arguments": <a JSON object>}}\n</tool_call>'
)


def of_record(markup: Mapping[str, str]) -> ToolFormat:
    """The format that an IR template record describes in its `tool_call`."""
    return ToolFormat(markup["open"], "", markup["join"], "", "")


def writes_calls(source: str) -> bool:
    return "tool_calls" in source


def of_jinja(source: str) -> ToolFormat:
    """The format in which a template writes past calls. Hermes's if it has no place for them."""
    if not writes_calls(source):
        return HERMES
    for signs, format in _SIGNS.items():
        if all(sign in source for sign in signs):
            return format
    raise JaxirError("the chat template writes tool calls in a format that is not supported")


def in_plain_messages(messages: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
    """For a template that has no place for tools: the same conversation, spelt out in Hermes's format."""
    listed = _INSTRUCTIONS.format(tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
    result: list[Json] = []
    for message in messages:
        role, parts = message["role"], [message["content"]]
        if role == "tool":
            role, parts = "user", [f"<tool_response>\n{message['content']}\n</tool_response>"]
            if result and result[-1]["role"] == "user":
                parts.insert(0, result.pop()["content"])
        for call in message.get("tool_calls") or ():
            name, arguments = (call["function"][key] for key in ("name", "arguments"))
            written = json.dumps(arguments, ensure_ascii=False)
            parts.append(
                f"{HERMES.opener}{HERMES.before_name}{name}{HERMES.after_name}{written}{HERMES.closer}"
            )
        result.append({"role": role, "content": "\n".join(filter(None, parts))})
    if not tools:
        return result
    system = [result.pop(0)["content"]] if result[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*system, listed])}, *result]
