"""Replies of OpenAI's Responses API."""

from itertools import count
from typing import Any

from jaxir.api.openai_format import Call, Json
from jaxir.engine.results import Chunk
from jaxir.serve.dialects.blocks import Block, BlockWriter, blocks_of
from jaxir.serve.dialects.writer import Choices
from jaxir.serve.settings import HttpError
from jaxir.text import Tokenizer

_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponsesWriter(BlockWriter):
    def __init__(self, call: Call, tokenizer: Tokenizer) -> None:
        super().__init__(call, tokenizer)
        self._numbers = count()

    def body(self, choices: Choices) -> Json:
        return self._finished(blocks_of(choices[0]), choices[0][-1])

    def opening(self, prompt_tokens: int) -> list[Json]:
        response = self._response("in_progress")
        return [self._event(name, response=response) for name in ("created", "in_progress")]

    def closing(self, choices: Choices) -> list[Json]:
        response = self._finished(self._blocks, choices[0][-1])
        return [self._event(response["status"], response=response)]

    def failure(self, error: HttpError) -> list[Json]:
        """OpenAI's own client raises only for an event that has an `error`."""
        details = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return [
            self._event("failed", response=self._response("failed", error=details)),
            self._event("", **details, param=None) | error.body | {"type": "error"},
        ]

    def _opened(self, block: Block) -> list[Json]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind == "call":
            return [self._event("output_item.added", output_index=block.index, item=item)]
        return [
            self._event("output_item.added", output_index=block.index, item=item | {"content": []}),
            self._event("content_part.added", **self._place(block), part=_part(block)),
        ]

    def _extended(self, block: Block, piece: str) -> Json:
        return self._text_event(block, "delta", delta=piece)

    def _closed(self, block: Block) -> list[Json]:
        if block.kind == "call":
            events = [self._text_event(block, "done", name=block.name, arguments=block.text)]
        else:
            events = [
                self._text_event(block, "done", text=block.text),
                self._event("content_part.done", **self._place(block), part=_part(block)),
            ]
        return [*events, self._event("output_item.done", output_index=block.index, item=self._item(block))]

    def _text_event(self, block: Block, stage: str, **fields: Any) -> Json:
        scores: Json = {"logprobs": []} if block.kind == "text" else {}
        return self._event(f"{_STREAMS[block.kind]}.{stage}", **self._place(block), **fields, **scores)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item_id(self, block: Block) -> str:
        return f"{_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": "incomplete" if block.is_cut else "completed"}
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}
        call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
        return {"type": "function_call", **item, **call}

    def _finished(self, blocks: list[Block], last: Chunk) -> Json:
        counts, is_cut = last.usage, last.finish_reason == "length"
        assert counts
        usage = {
            "input_tokens": counts.prompt_tokens,
            "input_tokens_details": {"cached_tokens": counts.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": counts.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning_tokens},
            "total_tokens": counts.total_tokens,
        }
        return self._response(
            "incomplete" if is_cut else "completed",
            incomplete_details={"reason": "max_output_tokens"} if is_cut else None,
            output=list(map(self._item, blocks)),
            usage=usage,
        )

    def _response(self, status: str, **fields: Any) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._call.model,
            "status": status,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            "store": False,
            **self._call.repeated,
            **fields,
        }


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
