"""Checks a conversation against a template record, and renders it (sections 8.1.1, 8.1.3 and 8.1.6)."""

import json
from dataclasses import dataclass, field
from typing import Any

from jaxir.errors import JaxirError
from jaxir.text.record import Record
from jaxir.text.vocabulary import check_text


@dataclass
class _Call:
    id: str | None
    name: str
    arguments: str


@dataclass
class _Turn:
    role: str
    content: str
    calls: list[_Call] = field(default_factory=list)


def render_chat(
    record: Record,
    messages: Any,
    generation_prompt: bool = True,
    thinking: bool | None = None,
    tools: Any = None,
) -> str:
    """The text of a conversation. Whatever the specification refuses is a `JaxirError`."""
    turns = _turns(record, messages, wants_reply=generation_prompt)
    system = turns.pop(0).content if turns[0].role == "system" else record.default_system
    if system is not None and record.system_mode == "none":
        raise JaxirError("this model's chat format has no system message")
    if record.trims:
        for turn in turns:
            turn.content = turn.content.strip()
        if system is not None and record.system_mode == "turn":
            system = system.strip()
    if definitions := _definitions(record, tools):
        system = system + record.markup["tools"]["join"] + definitions if system else definitions
    if system is not None and record.system_mode == "fold":
        turns[0].content = system + record.markup["system"]["join"] + turns[0].content
    elif system is not None:
        turns.insert(0, _Turn("system", system))

    last_user = max(n for n, turn in enumerate(turns) if turn.role == "user")
    text = record.bos + "".join(_render(record, turn, past=n < last_user) for n, turn in enumerate(turns))
    if not generation_prompt:
        return text
    return text + (record.generation_prompt_nothink if thinking is False else record.generation_prompt)


def _render(record: Record, turn: _Turn, past: bool) -> str:
    body = _unreserved(record, turn.content)
    if past and record.strips_thinking and turn.role == "assistant" and "</think>" in body:
        body = body.rpartition("</think>")[2].lstrip("\n")
    for call in turn.calls:
        name, arguments = _unreserved(record, call.name), _unreserved(record, call.arguments)
        body += record.markup["tool_call"]["open"] + name + record.markup["tool_call"]["join"] + arguments
    return record.markup[turn.role]["open"] + body + record.markup[turn.role]["close"]


def _unreserved(record: Record, text: str) -> str:
    for marker in record.reserved:
        if marker in text:
            raise JaxirError(f"the conversation holds {marker!r}, which this model's chat format reserves")
    return text


def _turns(record: Record, messages: Any, wants_reply: bool) -> list[_Turn]:
    """The messages, each checked and in its place: a reply follows a user or the last tool result."""
    if not isinstance(messages, list) or not messages:
        raise JaxirError("messages must be a non-empty list")
    turns: list[_Turn] = []
    unanswered: list[_Call] = []
    expected = "user"
    for n, message in enumerate(messages):
        turn = _turn(record, message, f"messages[{n}]")
        turns.append(turn)
        if n == 0 and turn.role == "system":
            continue
        if turn.role != expected:
            raise JaxirError(
                f"messages[{n}] has the role {turn.role!r}, where this format needs {expected!r}"
            )
        if turn.role == "tool":
            call = unanswered.pop()
            if message.get("tool_call_id", call.id) != call.id:
                raise JaxirError(f"messages[{n}].tool_call_id must be {call.id!r}, the call that it answers")
        unanswered += reversed(turn.calls)
        expected = "tool" if unanswered else "user" if turn.role == "assistant" else "assistant"
    if wants_reply and expected != "assistant":
        raise JaxirError(f"the conversation needs a {expected} message before the model can reply")
    if not wants_reply and turns[-1].role != "assistant":
        raise JaxirError("a conversation with no generation prompt must end on an assistant message")
    return turns


def _turn(record: Record, message: Any, name: str) -> _Turn:
    if not isinstance(message, dict):
        raise JaxirError(f"{name} must be an object with a role and content")
    role: Any = message.get("role")
    content: Any = message.get("content")
    check_text(role, f"{name}.role")
    check_text(content, f"{name}.content")
    if not record.has_tools and (role == "tool" or "tool_calls" in message):
        raise JaxirError(f"{name} uses tools, which this model's chat format does not have")
    for member, owner in {"loss": "assistant", "tool_calls": "assistant", "tool_call_id": "tool"}.items():
        if member in message and role != owner:
            raise JaxirError(f"{name} has {member}, which belongs only on {owner} messages")
    if not isinstance(message.get("loss", True), bool):
        raise JaxirError(f"{name}.loss must be true or false")
    if (calls := message.get("tool_calls")) is None:
        return _Turn(role, content)
    if not isinstance(calls, list) or not calls:
        raise JaxirError(f"{name}.tool_calls must be null or a non-empty list")
    return _Turn(role, content, [_call(call, f"{name}.tool_calls[{n}]") for n, call in enumerate(calls)])


def _call(call: Any, name: str) -> _Call:
    match call:
        case {"function": {"name": str(function_name)} as function} if function_name:
            arguments = function.get("arguments", "")
        case _:
            raise JaxirError(f"{name} must have a function with a name")
    if "\n" in function_name:
        raise JaxirError(f"{name}.function.name must not hold a newline")
    if call.get("type", "function") != "function":
        raise JaxirError(f"{name}.type must be 'function'")
    check_text(call.get("id", ""), f"{name}.id")
    check_text(arguments, f"{name}.function.arguments")
    return _Call(call.get("id"), function_name, arguments)


def _definitions(record: Record, tools: Any) -> str:
    if tools is None or tools == []:
        return ""
    if "tools" not in record.markup:
        raise JaxirError("this model's chat format has no tool definitions")
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise JaxirError("tools must be a list of JSON objects")
    pending = list(tools)
    while pending:
        value = pending.pop()
        if isinstance(value, float):  # two serialisers may write it differently
            raise JaxirError(f"a tool definition holds {value}, but this format allows only integer numbers")
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
    return record.markup["tools"]["sep"].join(json.dumps(tool, ensure_ascii=False) for tool in tools)
