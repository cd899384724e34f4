"""Fits tools, past calls and their results, which have OpenAI's shapes, to what a Jinja template expects."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from jaxir.text import tool_formats
from jaxir.text.layout import spelt
from jaxir.text.tool_formats import DEEPSEEK_V3, MISTRAL_ID, PHI_4, Json, ToolFormat

_INSTRUCTIONS = "You can call these tools:\n<tools>\n{tools}\n</tools>\n\nTo call one, write:\n{call}"
_READS_TOOLS = re.compile(r"\{[{%][^}]*\btools\b")
_JOINS_ARGUMENTS = re.compile(r"\['arguments'\] *\+")
_JOINS_DESCRIPTION = re.compile(r"\btool\.description *\+")
_CHECKS_IDS = re.compile(r"id *\| *length *!= *9")


def adapt(source: str, messages: Sequence[Json], tools: Any) -> Json:
    """The variables `messages` and, where it has to change, `tools`."""
    messages = [{key: each[key] for key in each if key != "tool_calls" or each[key]} for each in messages]
    format = tool_formats.find(source)
    if not format or not (tools or any(each["role"] == "tool" or "tool_calls" in each for each in messages)):
        return {"messages": messages}
    if tool_formats.writes_calls(source):
        messages = [_as_expected(source, format, message) for message in _with_result_ids(messages)]
    else:
        messages = _in_plain_messages(format, messages)
    if tools and format == PHI_4:
        system, others = _system(messages)
        listed = _json([tool.get("function", tool) for tool in tools])
        messages = [{"role": "system", "content": "\n\n".join(system), "tools": listed}, *others]
    elif tools and not _READS_TOOLS.search(source):
        system, others = _system(messages)
        call = _written(format, [("<its name>", "<a JSON object>")])
        listed = _INSTRUCTIONS.format(tools="\n".join(map(_json, tools)), call=call)
        if others and not system and "System role not supported" in source:  # Gemma 2's
            messages = [{**others[0], "content": f"{listed}\n\n{others[0]['content']}"}, *others[1:]]
        else:
            messages = [{"role": "system", "content": "\n\n".join([*system, listed])}, *others]
    elif tools and _JOINS_DESCRIPTION.search(source):
        tools = [{**tool, "function": {"description": "", **tool.get("function", tool)}} for tool in tools]
        return {"messages": messages, "tools": tools}
    return {"messages": messages}


def _with_result_ids(messages: Sequence[Json]) -> list[Json]:
    """A result that does not name its call answers the first that is still open."""
    result, unanswered = [], []
    for message in messages:
        if message["role"] != "tool":
            unanswered = [call["id"] for call in message.get("tool_calls", ()) if "id" in call]
        elif unanswered:
            message = {"tool_call_id": unanswered[0], **message}
            unanswered = [each for each in unanswered if each != message["tool_call_id"]]
        result.append(message)
    return result


def _as_expected(source: str, format: ToolFormat, message: Json) -> Json:
    """Mistral's templates want ids of nine characters. DeepSeek's first ones want arguments as text, and
    know a call by its lack of content."""
    message, short_ids = dict(message), _CHECKS_IDS.search(source)
    if short_ids and message["role"] == "tool":
        message["tool_call_id"] = _short_id(message.get("tool_call_id"))
    if "tool_calls" not in message:
        return message
    message["tool_calls"] = calls = [{"type": "function", **call} for call in message["tool_calls"]]
    for call in calls:
        if short_ids:
            call["id"] = _short_id(call.get("id"))
        if _JOINS_ARGUMENTS.search(source):
            call["function"] = {**call["function"], "arguments": _json(call["function"]["arguments"])}
    if format == DEEPSEEK_V3:
        message["content"] = None
    return message


def _short_id(given: Any) -> str:
    if isinstance(given, str) and MISTRAL_ID.fullmatch(given):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _in_plain_messages(format: ToolFormat, messages: Sequence[Json]) -> list[Json]:
    """For a template that has no place for calls and results: the same conversation, spelt out."""
    result: list[Json] = []
    for message in messages:
        role, parts = message["role"], [message["content"]]
        if role == "tool" and format == PHI_4:
            role = "tool_response"
        elif role == "tool":
            role, parts = "user", [f"<tool_response>\n{message['content']}\n</tool_response>"]
            if result and result[-1]["role"] == "user":
                parts.insert(0, result.pop()["content"])
        if functions := [call["function"] for call in message.get("tool_calls", ())]:
            parts.append(_written(format, [(each["name"], _json(each["arguments"])) for each in functions]))
        result.append({"role": role, "content": "\n".join(filter(None, parts))})
    return result


def _written(format: ToolFormat, calls: Sequence[tuple[str, str]]) -> str:
    texts = (
        spelt((format.before_name, name, format.after_name, text, format.closer)) for name, text in calls
    )
    return spelt((format.opener, format.list_opener, (format.between or "").join(texts), format.list_closer))


def _system(messages: Sequence[Json]) -> tuple[list[str], Sequence[Json]]:
    """The system message's text, if there is one, and the other messages."""
    return ([messages[0]["content"]], messages[1:]) if messages[0]["role"] == "system" else ([], messages)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
