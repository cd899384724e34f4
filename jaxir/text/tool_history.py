"""Fits tools, past calls and their results, which have OpenAI's shapes, to what a Jinja template takes."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from jaxir.text import tool_formats
from jaxir.text.arguments import Braces
from jaxir.text.history import with_system
from jaxir.text.json_text import dumps
from jaxir.text.probing.prober import Dialect, Json, Prober
from jaxir.text.tool_formats import ToolFormat

_INSTRUCTIONS = "You can call these tools:\n<tools>\n{tools}\n</tools>\n\nTo call one, write:\n{call}"
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


def fit_calls(prober: Prober, format: ToolFormat | None, messages: Sequence[Json]) -> list[Json]:
    """Past calls and results in the template's dialect, or spelt out where it has no place for them."""
    messages = _paired(messages)
    if not (dialect := prober.dialect):
        return _spelt_out(prober, format, messages)
    ids, numbers, result = dict[Any, Any](), count(), list[Json]()
    for message in _one_call_each(prober, messages):
        if message["role"] == "tool":
            answers_a_call = message.get("tool_call_id") in ids
            if prober.loses("user call tool" if answers_a_call else "user tool"):
                message = _as_user(message)
            else:
                given = message.get("tool_call_id")
                message = {**message, "tool_call_id": ids.get(given) or _id(dialect, given, "", 0)}
        elif "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                name, arguments = call["function"]["name"], call["function"]["arguments"]
                if isinstance(arguments, str) and not prober.takes_cut_arguments:
                    arguments = {"arguments": arguments}
                if format and isinstance(arguments, dict):
                    arguments = format.escaped(arguments)
                ids[call["id"]] = _id(dialect, call["id"], name, next(numbers))
                calls.append((ids[call["id"]], name, arguments))
            text = message["content"]
            if (
                text
                and prober.loses("user text+call tool")
                and prober.shows("user assistant call tool assistant user")
            ):
                result.append({"role": "assistant", "content": text})
                text = ""
            message = message | dialect.message(calls, text)
        result.append(message)
    return result


def offer_tools(prober: Prober, format: ToolFormat | None, messages: list[Json], tools: Any) -> Json:
    """The variables `messages` and `tools`. A template that lists none gets them in the system message."""
    if prober.lists_tools or not format:
        return {
            "messages": messages,
            "tools": list(map(_in_full, tools)) if prober.needs_full_tools else tools,
        }
    if format == tool_formats.PHI_4:
        system, *others = with_system(messages, "")
        listed = dumps([tool.get("function", tool) for tool in tools])
        return {"messages": [{**system, "tools": listed}, *others], "tools": tools}
    example = "<a JSON object>" if isinstance(format.arguments, Braces) else {"<a key>": "<its value>"}
    text = _INSTRUCTIONS.format(
        tools="\n".join(map(dumps, tools)), call=format.written([("<its name>", example)])
    )
    return {"messages": with_system(messages, text), "tools": tools}


def _in_full(tool: Json) -> Json:
    function = tool.get("function", tool)
    parameters = {"type": "object", "properties": {}, "required": [], **(function.get("parameters") or {})}
    if isinstance(parameters["properties"], dict):
        parameters["properties"] = {
            key: each | {"description": each.get("description", "")} if isinstance(each, dict) else each
            for key, each in parameters["properties"].items()
        }
    filled = {"description": function.get("description") or "", "parameters": parameters}
    return {**tool, "function": function | filled}


def _paired(messages: Sequence[Json]) -> list[Json]:
    """Give each call an id, and each result its call's id and name: by default the first open call's."""
    result, unanswered, numbers = [], list[Json](), count()
    for message in messages:
        if "tool_calls" in message:
            unanswered = [
                call | {"id": call.get("id") or f"call_{next(numbers)}"} for call in message["tool_calls"]
            ]
            message = {**message, "tool_calls": list(unanswered)}
        elif message["role"] == "tool":
            id = message.get("tool_call_id")
            if call := next((each for each in unanswered if not id or each["id"] == id), None):
                unanswered.remove(call)
                message = {
                    **message,
                    "tool_call_id": call["id"],
                    "name": message.get("name") or call["function"]["name"],
                }
        result.append(message)
    return result


def _one_call_each(prober: Prober, messages: Sequence[Json]) -> Iterator[Json]:
    """For a template that writes one call a message: each further call goes just before its result."""
    waiting: list[Json] = []
    for message in [*messages, {"role": None}]:
        due = [
            call for call in waiting if message["role"] != "tool" or call["id"] == message.get("tool_call_id")
        ]
        due = due[:1] if message["role"] == "tool" else due
        yield from ({"role": "assistant", "content": "", "tool_calls": [call]} for call in due)
        waiting = [call for call in waiting if not any(call is each for each in due)]
        if len(message.get("tool_calls", ())) > 1 and not prober.takes_many_calls:
            first, *waiting = message["tool_calls"]
            message = {**message, "tool_calls": [first]}
        if message["role"]:
            yield message


def _id(dialect: Dialect, given: Any, name: str, number: int) -> Any:
    if dialect.ids == "named" and name:
        return f"functions.{name}:{number}"
    if dialect.ids != "short" or (isinstance(given, str) and _SHORT_ID.fullmatch(given)):
        return given or ""
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _spelt_out(prober: Prober, format: ToolFormat | None, messages: Sequence[Json]) -> list[Json]:
    """A template that lists tools has a role for their results. In any other, they are the user's."""
    result: list[Json] = []
    for message in messages:
        if message["role"] == "tool" and format == tool_formats.PHI_4:
            message = {**message, "role": "tool_response"}
        elif message["role"] == "tool" and (not prober.lists_tools or prober.loses("user assistant tool")):
            message = _as_user(message)
            if result and result[-1]["role"] == "user":
                message["content"] = f"{result.pop()['content']}\n{message['content']}"
        elif "tool_calls" in message:
            functions = [call["function"] for call in message["tool_calls"]]
            calls = (format or tool_formats.HERMES).written(
                [(each["name"], each["arguments"]) for each in functions]
            )
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            message["content"] = "\n".join(filter(None, [message["content"], calls]))
        result.append(message)
    return result


def _as_user(result: Json) -> Json:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}
