"""Turns a conversation into the ids of a prompt, and says in what format the reply will come."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from jaxir.errors import JaxirError
from jaxir.text import sandbox, tool_formats, tool_history
from jaxir.text.conversation import render_chat
from jaxir.text.harmony import Harmony
from jaxir.text.lengths import refuse_long
from jaxir.text.quoting import Quoting
from jaxir.text.reasoning import REASONINGS, THINK_TAGS, Reasoning
from jaxir.text.record import Record
from jaxir.text.resolution import RECORD_KEY, resolve_record
from jaxir.text.state_tokens import StateTokens
from jaxir.text.tokenizer import Tokenizer
from jaxir.text.tool_formats import Json, ToolFormat
from jaxir.text.vocabulary import Markers, check_text

JINJA_KEY = "tokenizer.chat_template"
IMAGE_MARKER = "<image>"
_IMAGE = "\udfff"  # an image's place in a message's text, which no text that is let in can hold
_TOKEN_VARIABLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_RWKV_NAME = "rwkv-world"  # older files have this name in place of a template
_RWKV_TEMPLATE = (
    "{{ bos_token }}"
    "{% for each in messages %}{{ each.role | capitalize }}: {{ each.content | trim }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class ChatTemplate:
    """A model's chat format: the IR's template record if it has one, or else its Jinja template.

    One that is missing or broken is an error only when it is used.
    """

    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self._metadata = metadata
        self._tokenizer = tokenizer
        self._vocabulary = tokenizer._vocabulary
        self.available = RECORD_KEY in metadata or bool(self._jinja() or self._record)

    @property
    def end_ids(self) -> frozenset[int]:
        """The tokens that end a reply: the tokenizer's, and the markers that open another turn."""
        markers = map(self._vocabulary.marker_id, self._record.stops if self._record else ())
        return self._tokenizer.end_ids.union(token for token in markers if token is not None)

    @property
    def stops(self) -> tuple[str, ...]:
        """The strings that end a reply and are not a token of their own."""
        if not self._record:  # RWKV's turns are plain text
            return ("\n\nUser:",) if self._vocabulary.model == "rwkv" else ()
        stops = self._record.stops
        return tuple(stop for stop in stops if self._vocabulary.marker_id(stop) is None)

    @property
    def reasoning(self) -> Reasoning | None:
        """How a reply sets its reasoning apart, if it may have any."""
        if self._record:
            return THINK_TAGS if self._record.strips_thinking else None
        return next((each for each in (Harmony(), *REASONINGS) if each.is_in(self._jinja())), None)

    @property
    def call_id(self) -> int | None:
        """The token that opens a call under a record with tools."""
        has_tools = self._record and self._record.has_tools
        return self._vocabulary.marker_id(self.tool_format.opener) if has_tools else None

    @property
    def tool_format(self) -> ToolFormat:
        if self._record and self._record.has_tools:
            return tool_formats.of_record(self._record.markup["tool_call"])
        return tool_formats.of_jinja(self._jinja(tools=True))

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        images: Sequence[str] = (),
        ctx: float = math.inf,
        /,
        **variables: Any,
    ) -> list[int]:
        """The prompt that asks for the next reply. Variables, such as `tools`, go to the template.

        `images` has the text that stands for each image in the messages. A prompt far past `ctx` is refused.
        """
        plain = _plain_messages(messages, with_images=bool(images))
        variables = {"messages": plain, "add_generation_prompt": True, **variables}
        jinja = self._jinja(tools=variables.get("tools") is not None)
        try:
            as_text = bool(self._record and self._record.has_tools)
            variables["messages"] = [
                _with_arguments(message, as_text, f"messages[{n}]")
                for n, message in enumerate(variables["messages"])
            ]
            given = json.dumps(variables, ensure_ascii=False)
            quoting = Quoting(self._quotable, context=f"{given}{jinja}{self._record}")
            variables = quoting.hide(variables)
            if not self._record:  # after the quoting, since this may write markers of its own
                variables |= tool_history.adapt(jinja, variables["messages"], variables.get("tools"))
                if self._takes_images(jinja):
                    variables["messages"] = list(map(_in_parts, variables["messages"]))
        except (TypeError, ValueError, RecursionError) as error:
            raise JaxirError(f"messages and template variables must be JSON values: {error}") from None
        check_text(given.replace(_IMAGE, "") if images else given, "the conversation")
        if images and not self._takes_images(jinja):
            raise JaxirError("the model's chat template has no place for an image")
        text = _with_images(self._render(jinja, variables), images)
        refuse_long(self._tokenizer, quoting.restore(text), ctx)
        parts = self._vocabulary.controls.split(text)
        ids = self._tokenizer._encode_parts(
            quoting.restore(part) if isinstance(part, str) else part for part in parts
        )
        return StateTokens(self._metadata, self._tokenizer).insert(ids)

    @cached_property
    def _record(self) -> Record | None:
        return resolve_record(self._metadata, self._vocabulary, has_jinja=bool(self._jinja()))

    @cached_property
    def _quotable(self) -> Markers:
        """The control markers that a message may hold, as plain text. A record refuses those it reserves."""
        reserved = self._record.reserved if self._record else ()
        return Markers({text: n for text, n in self._vocabulary.controls.ids.items() if text not in reserved})

    def _jinja(self, tools: bool = False) -> str:
        keys = [f"{JINJA_KEY}.tool_use", JINJA_KEY] if tools else [JINJA_KEY]
        source = next((found for key in keys if isinstance(found := self._metadata.get(key), str)), "")
        is_rwkv = source == _RWKV_NAME or (not source and self._vocabulary.model == "rwkv")
        return _RWKV_TEMPLATE if is_rwkv else source

    def _takes_images(self, jinja: str) -> bool:
        return not self._record and IMAGE_MARKER in jinja and IMAGE_MARKER in self._vocabulary.controls.ids

    def _render(self, jinja: str, variables: dict[str, Any]) -> str:
        if self._record:
            return render_chat(
                self._record,
                variables["messages"],
                variables["add_generation_prompt"],
                thinking=variables.get("thinking", variables.get("enable_thinking")),
                tools=variables.get("tools"),
            )
        if not jinja:
            raise JaxirError(f"the model has no chat template ({JINJA_KEY}); give it a plain prompt instead")
        ids = {variable: self._vocabulary.token_id(role) for variable, role in _TOKEN_VARIABLES.items()}
        tokens = {variable: self._vocabulary.tokens[n] for variable, n in ids.items() if n is not None}
        text = sandbox.render(jinja, {"tools": None, "documents": None, **tokens, **variables})
        check_text(text, "the chat template's output")
        if not text:
            raise JaxirError("the chat template gave no text for these messages")
        return text


def _plain_messages(messages: Any, with_images: bool) -> list[dict[str, Any]]:
    """The messages, checked, with each list of text parts joined into one string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise JaxirError('messages must be a non-empty list like [{"role": "user", "content": "Hello"}]')
    return [_plain_message(message, f"messages[{n}]", with_images) for n, message in enumerate(messages)]


def _plain_message(message: Any, name: str, with_images: bool) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"]:
        raise JaxirError(f"{name} must be an object with a role and content")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    elif isinstance(content, list | tuple):
        content = "".join(
            _IMAGE if with_images and is_image(part) else _part_text(part, f"{name}.content[{n}]")
            for n, part in enumerate(content)
        )
    else:
        check_text(content, f"{name}.content")
    return {**message, "content": content}


def _with_arguments(message: Json, as_text: bool, name: str) -> Json:
    """A record takes past calls' arguments as text, and a Jinja template as objects."""
    if not message.get("tool_calls"):
        return message
    try:
        calls = []
        for call in message["tool_calls"]:
            arguments = (function := call["function"]).get("arguments", "")
            if isinstance(arguments, str) != as_text:
                arguments = (
                    json.dumps(arguments, ensure_ascii=False) if as_text else json.loads(arguments or "{}")
                )
            calls.append({**call, "function": {**function, "name": function["name"], "arguments": arguments}})
    except (AttributeError, LookupError, TypeError, ValueError):
        raise JaxirError(
            f"{name}.tool_calls must be a list of functions with a name and JSON arguments"
        ) from None
    return {**message, "tool_calls": calls}


def _part_text(part: Any, name: str) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
        raise JaxirError(f'{name} must be a text part like {{"type": "text", "text": "Hello"}}')
    check_text(part["text"], name)
    return part["text"]


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def _in_parts(message: Json) -> Json:
    """As the template of a model that can see takes it."""
    pieces = filter(None, re.split(f"({_IMAGE})", message["content"] or ""))
    parts = [{"type": "image"} if piece == _IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return {**message, "content": parts or [{"type": "text", "text": ""}]}


def _with_images(text: str, images: Sequence[str]) -> str:
    if not images:
        return text
    first, *others = text.split(IMAGE_MARKER)
    if len(others) != len(images):
        raise JaxirError(f"the chat template wrote {len(others)} of the conversation's {len(images)} images")
    return first + "".join(image + after for image, after in zip(images, others, strict=True))
