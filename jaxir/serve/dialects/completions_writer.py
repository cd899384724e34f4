"""Replies of OpenAI's two completion routes."""

from itertools import chain

from jaxir.api import openai_format
from jaxir.api.openai_format import Call, Json
from jaxir.engine.results import Chunk, Completion
from jaxir.pacing import pace
from jaxir.serve.dialects.writer import Choices, Writer
from jaxir.serve.settings import HttpError
from jaxir.text import Tokenizer


class CompletionsWriter(Writer):
    names_events = False

    def __init__(self, call: Call, tokenizer: Tokenizer) -> None:
        super().__init__(call, tokenizer)
        self._offsets: dict[int, int] = {}  # of each choice that has begun, the characters so far
        self._begun_calls: set[tuple[int, int]] = set()

    def body(self, choices: Choices) -> Json:
        pace(sum(4 + 4 * len(each.top) for chunk in chain(*choices) for each in chunk.logprobs or ()))
        completions = list(map(Completion.of, choices))
        return openai_format.response_body(self._call, completions, self._tokenizer, self._id, self._created)

    def opening(self, prompt_tokens: int) -> list[Json]:
        return []

    def add(self, index: int, chunk: Chunk) -> list[Json]:
        offset = self._offsets.get(index, 0)
        if self._call.chat:
            choice = self._delta(index, chunk)
        else:
            choice = openai_format.text_choice(chunk, self._tokenizer, offset)
        self._offsets[index] = offset + len(chunk.text)
        return [self._event([{"index": index, **choice, "finish_reason": chunk.finish_reason}], None)]

    def closing(self, choices: Choices) -> list[Json]:
        if not self._call.streams_usage:
            return []
        return [self._event([], openai_format.usage(self._call, list(map(Completion.of, choices))))]

    def failure(self, error: HttpError) -> list[Json]:
        return [error.body]

    def _delta(self, index: int, chunk: Chunk) -> Json:
        calls: dict[int, Json] = {}
        for each in chunk.call_deltas:
            call = calls.setdefault(each.index, {"index": each.index, "function": {"arguments": ""}})
            call["function"]["arguments"] += each.arguments
            if (index, each.index) not in self._begun_calls:  # clients would join a repeated id or name
                self._begun_calls.add((index, each.index))
                call |= {"id": each.id, "type": "function"}
                call["function"]["name"] = each.name
        delta: Json = {} if index in self._offsets else {"role": "assistant", "content": ""}
        parts = {"content": chunk.text, "reasoning_content": chunk.reasoning, "tool_calls": [*calls.values()]}
        return {
            "delta": delta | {name: part for name, part in parts.items() if part},
            "logprobs": openai_format.chat_logprobs(chunk.logprobs, self._tokenizer),
        }

    def _event(self, choices: list[Json], usage: Json | None) -> Json:
        head = openai_format.heading(self._call, self._id, self._created, streamed=True)
        return head | {"choices": choices} | ({"usage": usage} if self._call.streams_usage else {})
