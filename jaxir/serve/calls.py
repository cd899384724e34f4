"""Turns a body into the engine's works, and what they give into OpenAI's replies."""

import json
import secrets
import time
from dataclasses import replace
from itertools import chain
from typing import Any

from jaxir.api import openai_format
from jaxir.api.chat import chat_requests
from jaxir.api.llm import LLM
from jaxir.api.openai_format import Json
from jaxir.engine.options import Options
from jaxir.engine.request import GenerateRequest, Request, ScoreRequest
from jaxir.engine.results import Chunk, Completion, TokenLogprob
from jaxir.errors import ContextError, JaxirError
from jaxir.pacing import pace
from jaxir.serve.bodies import flag
from jaxir.serve.compiler import check_rows
from jaxir.serve.settings import Settings

_DEFAULTS: dict[bool, Json] = {  # OpenAI's, by whether it is a chat
    True: {"temperature": 1.0, "max_tokens": None, "parallel_tool_calls": True},
    False: {"temperature": 1.0, "max_tokens": 16},
}


class Generation:
    """One request to either completion route. Making it is quick; `prepare` may not be."""

    def __init__(self, llm: LLM, settings: Settings, url: str, body: Json) -> None:
        self._llm, self._settings = llm, settings
        self._echo = url == openai_format.COMPLETIONS_URL and flag(body, "echo")
        self.streams = flag(body, "stream")
        options = body.get("stream_options") or {}
        if not isinstance(options, dict):
            raise JaxirError("stream_options must be an object")
        self._reports_usage = flag(options, "include_usage")
        call = openai_format.read_request(url, body | {"echo": None} if self._echo else body)
        self._call = replace(call, model=settings.name)
        self.size = len(call.prompts) * call.n
        if self.size > settings.max_n:
            raise JaxirError(
                f"n times the number of prompts may be at most {settings.max_n}, not {self.size}"
            )
        for name in ("schema", "tools"):
            if (size := len(json.dumps(call.keywords.get(name)))) > settings.max_schema_bytes:
                raise JaxirError(
                    f"the {name} may take at most {settings.max_schema_bytes:,} bytes, not {size:,}"
                )
        self.has_logprobs = "logprobs" in call.keywords
        self._id, self._created = secrets.token_hex(12), int(time.time())
        self._requests: list[GenerateRequest] = []
        self._scorings: dict[int, ScoreRequest] = {}
        self._chunks: list[list[Chunk]] = [[] for _ in range(self.size)]
        self._offsets = [0] * self.size

    def prepare(self) -> list[Request]:
        call = self._call
        keywords = _DEFAULTS[call.chat] | call.keywords
        for number, prompt in enumerate(call.prompts):
            self._requests += self._choices(prompt, keywords)
            request = self._requests[-1]
            self._check(request)
            if self._echo and request.options.logprobs is not None and len(ids := _ids(request)) > 1:
                self._scorings[number] = ScoreRequest(ids[:1], [ids[1:]], request.options.logprobs)
        return [*self._scorings.values(), *self._requests]

    def owes_echo(self, index: int) -> bool:
        return self._echo and not self._chunks[index]

    def add(self, index: int, chunk: Chunk) -> list[Json]:
        """Take a chunk of one choice, and give the events that stream it."""
        if chunk.finish_reason == "error":
            raise JaxirError(chunk.error)
        is_first = not self._chunks[index]
        if self.owes_echo(index):
            chunk = self._echoed(index, chunk)
        self._chunks[index].append(chunk)
        if not self.streams:
            return []
        if self._call.chat:
            choice = openai_format.delta_choice(chunk, self._llm.tokenizer, is_first)
        else:
            choice = openai_format.text_choice(chunk, self._llm.tokenizer, self._offsets[index])
            self._offsets[index] += len(chunk.text)
        return [self._event([{"index": index, **choice, "finish_reason": chunk.finish_reason}], None)]

    def last_events(self) -> list[Json]:
        return (
            [self._event([], openai_format.usage(self._call, self._completions()))]
            if self._reports_usage
            else []
        )

    def body(self) -> Json:
        pace(sum(4 + 4 * len(each.top) for chunk in chain(*self._chunks) for each in chunk.logprobs or ()))
        return openai_format.response_body(
            self._call, self._completions(), self._llm.tokenizer, self._id, self._created
        )

    def _completions(self) -> list[Completion]:
        return list(map(Completion.of, self._chunks))

    def _event(self, choices: list[Json], usage: Json | None) -> Json:
        head = openai_format.heading(self._call, self._id, self._created, streamed=True)
        return head | {"choices": choices} | ({"usage": usage} if self._reports_usage else {})

    def _choices(self, prompt: Any, keywords: Json) -> list[GenerateRequest]:
        prompts, n = self._llm._prompts, self._call.n
        if self._call.chat:
            return chat_requests(prompts, prompt, self.streams, n, **keywords)
        return prompts.requests(prompt, Options.parse(keywords, prompts.model).draws(n), self.streams)

    def _check(self, request: GenerateRequest) -> None:
        wanted, ctx = self._call.keywords.get("max_tokens", 0), self._llm.ctx
        if (total := request.prompt_length + wanted) > ctx:
            raise ContextError(
                f"the prompt's {request.prompt_length:,} tokens and max_tokens of {wanted:,} make {total:,}, "
                f"but the context holds {ctx:,}"
            )
        if grammar := request.options.schema:
            check_rows(self._llm.model.lexicon.vocabulary.rows([grammar, None]), self._settings.grammar_rows)

    def _echoed(self, index: int, chunk: Chunk) -> Chunk:
        number = index // self._call.n
        pace(self._requests[index].prompt_length * (2 + 4 * (self._requests[index].options.logprobs or 0)))
        prompt, ids, scores = self._call.prompts[number], _ids(self._requests[index]), chunk.logprobs
        if scores is not None:
            rest = self._scorings[number].token_logprobs[0] if number in self._scorings else []
            scores = [TokenLogprob(ids[0], openai_format.UNSCORED, {}), *rest, *scores]
        text = (
            prompt
            if isinstance(prompt, str)
            else self._llm.tokenizer.decode([t for t in ids if t < len(self._llm.tokenizer)])
        )
        return replace(chunk, text=text + chunk.text, logprobs=scores)


def _ids(request: GenerateRequest) -> list[int]:
    assert isinstance(request.prompt, list)
    return request.prompt
