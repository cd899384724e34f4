"""Turns a call into the engine's requests, and hands what they give to the writer of its reply."""

import json
from dataclasses import replace
from typing import Any

from jaxir.api import openai_format
from jaxir.api.chat import chat_requests
from jaxir.api.llm import LLM
from jaxir.api.openai_format import Call, Json
from jaxir.convert.recommended import with_recommended
from jaxir.engine.options import Options
from jaxir.engine.request import GenerateRequest, Request, ScoreRequest
from jaxir.engine.results import Chunk, TokenLogprob
from jaxir.errors import JaxirError
from jaxir.pacing import pace
from jaxir.serve.compiler import check_rows
from jaxir.serve.dialects.writer import Writer
from jaxir.serve.settings import HttpError, Settings

_DEFAULTS: dict[bool, Json] = {  # OpenAI's, by whether it is a chat
    True: {"temperature": 1.0, "max_tokens": None, "parallel_tool_calls": True},
    False: {"temperature": 1.0, "max_tokens": 16},
}


class Generation:
    """One request to any route that generates. Making it is quick; `prepare` may not be."""

    def __init__(self, llm: LLM, settings: Settings, call: Call, writer: type[Writer]) -> None:
        self._llm, self._settings, self._call = llm, settings, call
        self._adapter = adapter_named(call.model, llm, settings)
        self.writer = writer(replace(call, model=self._adapter or settings.name), llm.tokenizer)
        self.size = len(call.prompts) * call.n
        if self.size > settings.max_n:
            raise JaxirError(
                f"n times the number of prompts may be at most {settings.max_n}, not {self.size}"
            )
        self._requests: list[GenerateRequest] = []
        self._scorings: dict[int, ScoreRequest] = {}
        self._chunks: list[list[Chunk]] = [[] for _ in range(self.size)]

    def prepare(self) -> list[Request]:
        call, lexicon = self._call, self._llm.model.lexicon
        check_sizes(call, self._settings.max_schema_bytes)
        keywords = _DEFAULTS[call.chat] | with_recommended(lexicon._metadata, call.compiled())
        keywords["adapter"] = self._adapter
        for number, prompt in enumerate(call.prompts):
            self._requests += self._choices(prompt, keywords)
            request = self._requests[-1]
            if grammar := request.options.schema:
                check_rows(lexicon.vocabulary.rows([grammar, None]), self._settings.grammar_rows)
            if call.echo and request.options.logprobs is not None and len(ids := _ids(request)) > 1:
                self._scorings[number] = ScoreRequest(ids[:1], [ids[1:]], request.options.logprobs)
                self._scorings[number].sequence.adapter = request.sequence.adapter
        return [*self._scorings.values(), *self._requests]

    def owes_echo(self, index: int) -> bool:
        return self._call.echo and not self._chunks[index]

    def first_events(self) -> list[Json]:
        return self.writer.opening(self._requests[0].prompt_length) if self._call.streams else []

    def add(self, index: int, chunk: Chunk) -> list[Json]:
        """Take a chunk of one choice, and give the events that stream it."""
        if chunk.finish_reason == "error":
            raise JaxirError(chunk.error)
        if self.owes_echo(index):
            chunk = self._echoed(index, chunk)
        self._chunks[index].append(chunk)
        return self.writer.add(index, chunk) if self._call.streams else []

    def last_events(self) -> list[Json]:
        return self.writer.closing(self._chunks) if self._call.streams else []

    def body(self) -> Json:
        return self.writer.body(self._chunks)

    def _choices(self, prompt: Any, keywords: Json) -> list[GenerateRequest]:
        prompts, n, streams = self._llm._prompts, self._call.n, self._call.streams
        if self._call.chat:
            return chat_requests(prompts, prompt, streams, n, **keywords)
        return prompts.requests(prompt, Options.parse(keywords, prompts.model).draws(n), streams)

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


def adapter_named(model: Any, llm: LLM, settings: Settings) -> str | None:
    """Where there is a choice, a misspelt name must not pass for the base model's."""
    if not llm.adapters or model in (None, settings.name):
        return None
    if model not in llm.adapters:
        names = ", ".join(map(repr, (settings.name, *llm.adapters)))
        raise HttpError(404, "model_not_found", f"model must be one of {names}")
    return model


def check_sizes(call: Call, most: int) -> None:
    for name in ("schema", "tools"):
        if (size := len(json.dumps(call.keywords.get(name)))) > most:
            raise JaxirError(f"the {name} may take at most {most:,} bytes, not {size:,}")


def _ids(request: GenerateRequest) -> list[int]:
    assert isinstance(request.prompt, list)
    return request.prompt
