"""Replies of Anthropic's Messages API."""

import json
from contextlib import suppress
from typing import Any

from jaxir.api.openai_format import Json
from jaxir.engine.results import Chunk
from jaxir.serve.dialects.blocks import Block, BlockWriter, blocks_of
from jaxir.serve.dialects.writer import Choices
from jaxir.serve.settings import HttpError

_SIGNATURE = "unsigned"  # nothing checks it, but clients send back only the thinking that has one
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesWriter(BlockWriter):
    def body(self, choices: Choices) -> Json:
        last = choices[0][-1]
        return self._message(list(map(_content, blocks_of(choices[0]))), self._ending(last), _usage(last))

    def opening(self, prompt_tokens: int) -> list[Json]:
        ending, usage = dict.fromkeys(("stop_reason", "stop_sequence")), {"input_tokens": prompt_tokens}
        return [{"type": "message_start", "message": self._message([], ending, usage | {"output_tokens": 0})}]

    def closing(self, choices: Choices) -> list[Json]:
        last = choices[0][-1]
        ending = {"type": "message_delta", "delta": self._ending(last), "usage": _usage(last)}
        return [ending, {"type": "message_stop"}]

    def failure(self, error: HttpError) -> list[Json]:
        return [error.anthropic_body]

    def _opened(self, block: Block) -> list[Json]:
        content = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return [_event("start", block, content_block=content)]

    def _extended(self, block: Block, piece: str) -> Json:
        kind, key = _DELTAS[block.kind]
        return _event("delta", block, delta={"type": kind, key: piece})

    def _closed(self, block: Block) -> list[Json]:
        signed = _event("delta", block, delta={"type": "signature_delta", "signature": _SIGNATURE})
        return [*[signed] * (block.kind == "reasoning"), _event("stop", block)]

    def _message(self, content: list[Json], ending: Json, usage: Json) -> Json:
        head = {"id": f"msg_{self._id}", "type": "message", "role": "assistant", "model": self._call.model}
        return {**head, "content": content, **ending, "usage": usage}

    def _ending(self, last: Chunk) -> Json:
        assert last.usage
        if last.finish_reason == "tool_calls":
            reason = "tool_use"
        elif last.finish_reason != "length":
            reason = "stop_sequence" if last.stop_string else "end_turn"
        elif last.usage.completion_tokens == self._call.keywords.get("max_tokens"):
            reason = "max_tokens"
        else:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": last.stop_string}


def _event(stage: str, block: Block, **fields: Any) -> Json:
    return {"type": f"content_block_{stage}", "index": block.index, **fields}


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block)}


def _input(call: Block) -> Json:
    """A number may be too large for a float, and no grammar holds a call that no one asked for."""
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(call.text or "{}"), dict):
            json.dumps(arguments, allow_nan=False)
            return arguments
    raise HttpError(400, "invalid_request", f"the model's arguments for {call.name!r} cannot be read")


def _usage(last: Chunk) -> Json:
    """What was cached is not among Anthropic's `input_tokens`."""
    counts = last.usage
    assert counts
    return {
        "input_tokens": counts.prompt_tokens - counts.cached_tokens,
        "cache_read_input_tokens": counts.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": counts.completion_tokens,
    }
