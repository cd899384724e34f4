"""Turns a conversation into the ids of a prompt."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxir.errors import JaxirError
from jaxir.text import sandbox
from jaxir.text.quoting import Quoting
from jaxir.text.tokenizer import Tokenizer
from jaxir.text.vocabulary import check_text

JINJA_KEY = "tokenizer.chat_template"
_TOKEN_VARIABLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


class ChatTemplate:
    """A model's chat format. A template that is missing or broken is an error only when it is used."""

    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self._metadata = metadata
        self._tokenizer = tokenizer
        self.available = bool(self._source(tools=False))

    def encode(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """The prompt that asks for the next reply. Variables, such as `tools`, go to the template."""
        variables = {"messages": _plain_messages(messages), "add_generation_prompt": True, **variables}
        source = self._source(tools=variables.get("tools") is not None)
        if not source:
            raise JaxirError(f"the model has no chat template ({JINJA_KEY}); give it a plain prompt instead")
        vocabulary = self._tokenizer._vocabulary
        try:
            given = json.dumps(variables, ensure_ascii=False)
            quoting = Quoting(vocabulary.controls, context=source + given)
            variables = quoting.hide(variables)
        except (TypeError, ValueError, RecursionError) as error:
            raise JaxirError(f"messages and template variables must be JSON values: {error}") from None
        check_text(given, "the conversation")
        text = sandbox.render(source, {"tools": None, "documents": None, **self._tokens(), **variables})
        check_text(text, "the chat template's output")
        parts = vocabulary.controls.split(text)
        return self._tokenizer._encode_parts(
            quoting.restore(part) if isinstance(part, str) else part for part in parts
        )

    def _source(self, tools: bool) -> str:
        keys = [f"{JINJA_KEY}.tool_use", JINJA_KEY] if tools else [JINJA_KEY]
        return next((source for key in keys if isinstance(source := self._metadata.get(key), str)), "")

    def _tokens(self) -> dict[str, str]:
        vocabulary = self._tokenizer._vocabulary
        ids = {variable: vocabulary.token_id(role) for variable, role in _TOKEN_VARIABLES.items()}
        return {variable: vocabulary.tokens[token] for variable, token in ids.items() if token is not None}


def _plain_messages(messages: Any) -> list[dict[str, Any]]:
    """The messages, checked, with each list of text parts joined into one string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise JaxirError('messages must be a non-empty list like [{"role": "user", "content": "Hello"}]')
    return [_plain_message(message, f"messages[{n}]") for n, message in enumerate(messages)]


def _plain_message(message: Any, name: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"]:
        raise JaxirError(f"{name} must be an object with a role and content")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    elif isinstance(content, list | tuple):
        content = "".join(_part_text(part, f"{name}.content[{n}]") for n, part in enumerate(content))
    check_text(content, f"{name}.content")
    return {**message, "content": content}


def _part_text(part: Any, name: str) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
        raise JaxirError(f'{name} must be a text part like {{"type": "text", "text": "Hello"}}')
    return part["text"]
