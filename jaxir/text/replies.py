"""Finds the tool calls in a reply under a template record (section 8.1.6)."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

Token = TypeVar("Token")


def parse_reply(
    ids: Iterable[Token], call_id: Token | None, decode: Callable[[list[Token]], str], join: str = "\n"
) -> dict[str, Any] | None:
    """`content` and `tool_calls`, split at the token `call_id` and never on text. None for a bad call."""
    parts: list[list[Token]] = [[]]
    for token in ids:
        if token == call_id:
            parts.append([])
        else:
            parts[-1].append(token)
    calls = []
    for n, text in enumerate(map(decode, parts[1:])):
        if (name_end := text.find(join)) < 1:
            return None
        function = {"name": text[:name_end], "arguments": text[name_end + len(join) :]}
        calls.append({"id": f"call_{n}", "type": "function", "function": function})
    return {"content": decode(parts[0]), "tool_calls": calls}
