"""A caller's messages, checked and in one plain form, and the images among them."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from jaxir.errors import JaxirError
from jaxir.text.arguments import Json
from jaxir.text.json_text import dumps
from jaxir.text.vocabulary import check_text

MAX_CALLS = 1_024
IMAGE_MARKER = "<image>"
IMAGE = "\udfff"
"""An image's place in a message's text, which no text that is let in can hold."""


def plain_messages(messages: Any, with_images: bool) -> list[dict[str, Any]]:
    """The messages, checked, with each list of text parts joined into one string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise JaxirError('messages must be a non-empty list like [{"role": "user", "content": "Hello"}]')
    return [_plain_message(message, f"messages[{n}]", with_images) for n, message in enumerate(messages)]


def _plain_message(message: Any, name: str, with_images: bool) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"]:
        raise JaxirError(f"{name} must be an object with a role and content")
    content = message.get("content")
    if not isinstance(message.get("tool_call_id"), str | None):
        raise JaxirError(f"{name}.tool_call_id must be a string")
    if content is None and message["role"] == "assistant":
        content = ""
    elif isinstance(content, list | tuple):
        content = "".join(
            IMAGE if with_images and is_image(part) else _part_text(part, f"{name}.content[{n}]")
            for n, part in enumerate(content)
        )
    else:
        check_text(content, f"{name}.content")
    return {key: value for key, value in message.items() if value is not None} | {"content": content}


def with_arguments(message: Json, as_text: bool, name: str) -> Json:
    """A record takes past calls' arguments as text, and a Jinja template as objects.

    Text that is no JSON object, such as that of a call that was cut short, stays text.
    """
    if not message.get("tool_calls"):
        return {key: value for key, value in message.items() if key != "tool_calls"}
    if not isinstance(message["tool_calls"], list | tuple):
        raise JaxirError(f"{name}.tool_calls must be a list of functions with a name and JSON arguments")
    if len(message["tool_calls"]) > MAX_CALLS:
        raise JaxirError(f"{name} has more than {MAX_CALLS:,} tool calls")
    calls = []
    for call in message["tool_calls"]:
        match call:
            case {"function": {"name": str()} as function} if isinstance(call.get("id"), str | None):
                arguments = _arguments(function.get("arguments"), as_text)
                calls.append({**call, "function": {**function, "arguments": arguments}})
            case _:
                raise JaxirError(
                    f"{name}.tool_calls must be a list of functions with a name and JSON arguments"
                )
    return {**message, "tool_calls": calls}


def _arguments(given: Any, as_text: bool) -> Any:
    text = "" if given is None else given if isinstance(given, str) else dumps(given)
    if not as_text:
        with suppress(ValueError):
            if isinstance(parsed := json.loads(text.strip() or "{}"), dict):
                dumps(parsed).encode()  # an escape may spell half of a surrogate pair
                return parsed
    return text


def _part_text(part: Any, name: str) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
        raise JaxirError(f'{name} must be a text part like {{"type": "text", "text": "Hello"}}')
    check_text(part["text"], name)
    return part["text"]


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def in_parts(message: Json) -> Json:
    """As the template of a model that can see takes it."""
    if not isinstance(message["content"], str | None):
        return message
    pieces = filter(None, re.split(f"({IMAGE})", message["content"] or ""))
    parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return {**message, "content": parts or [{"type": "text", "text": ""}]}


def with_images(text: str, images: Sequence[str]) -> str:
    if not images:
        return text
    first, *others = text.split(IMAGE_MARKER)
    if len(others) != len(images):
        raise JaxirError(f"the chat template wrote {len(others)} of the conversation's {len(images)} images")
    return first + "".join(image + after for image, after in zip(images, others, strict=True))
