"""The object that `load` returns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal, Unpack, overload

import numpy as np
from jaxtyping import Float

from jaxir.api.prompts import Ids, Prompt, Prompts
from jaxir.api.session import Session
from jaxir.convert.checkpoint import Metadata
from jaxir.engine import session_file
from jaxir.engine.options import Keywords, Options
from jaxir.engine.results import Chunk, Completion
from jaxir.engine.runner import Runner
from jaxir.engine.scheduler import Scheduler
from jaxir.errors import JaxirError
from jaxir.text import Tokenizer
from jaxir.trace.model import Model

Messages = Sequence[Mapping[str, Any]]


class LLM:
    """A loaded model with its cache. Make one with `jaxir.load`. Threads may share it, and then batch."""

    def __init__(self, runner: Runner, metadata: Metadata) -> None:
        self._scheduler = Scheduler(runner)
        self._prompts = Prompts(runner, metadata)
        self._fingerprint = cache(partial(session_file.fingerprint, runner.model))

    def __repr__(self) -> str:
        return f"<LLM of {self.model.plan.document!r}, ctx {self.ctx}>"

    @property
    def model(self) -> Model:
        """The pytree that `jaxir.forward` and `jaxir.decode` take."""
        return self._scheduler.runner.model

    @property
    def tokenizer(self) -> Tokenizer:
        return self._prompts.tokenizer

    @property
    def ctx(self) -> int:
        """The most tokens that a sequence can have, prompt included."""
        return self._scheduler.runner.ctx

    @property
    def can_chat(self) -> bool:
        """Whether the model has a chat template."""
        return self._prompts.template.available

    def generate(self, prompt: Prompt, **keywords: Unpack[Keywords]) -> Completion:
        """Continue a text or a list of ids."""
        request = self._prompts.request(
            self._prompts.encode(prompt), self._options(keywords), streaming=False
        )
        return self._scheduler.complete([request])[0]

    def generate_batch(self, prompts: Iterable[Prompt], **keywords: Unpack[Keywords]) -> list[Completion]:
        """What `generate` gives for each prompt, computed together. All are checked before any is run."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise JaxirError(f"prompts must be a list of prompts, not {type(prompts).__name__}")
        options, requests = self._options(keywords), []
        for index, prompt in enumerate(prompts):
            try:
                requests.append(self._prompts.request(self._prompts.encode(prompt), options, streaming=False))
            except JaxirError as error:
                raise JaxirError(f"prompts[{index}]: {error}") from None
        return self._scheduler.complete(requests)

    def stream(self, prompt: Prompt, **keywords: Unpack[Keywords]) -> Iterator[Chunk]:
        """As `generate`, a token at a time. Dropping the iterator cancels the rest."""
        request = self._prompts.request(self._prompts.encode(prompt), self._options(keywords), streaming=True)
        return self._scheduler.stream(request)

    @overload
    def chat(
        self,
        messages: Messages,
        *,
        stream: Literal[False] = False,
        template: Mapping[str, Any] | None = None,
        **keywords: Unpack[Keywords],
    ) -> Completion: ...

    @overload
    def chat(
        self,
        messages: Messages,
        *,
        stream: Literal[True],
        template: Mapping[str, Any] | None = None,
        **keywords: Unpack[Keywords],
    ) -> Iterator[Chunk]: ...

    def chat(
        self,
        messages: Messages,
        *,
        stream: bool = False,
        template: Mapping[str, Any] | None = None,
        **keywords: Unpack[Keywords],
    ) -> Completion | Iterator[Chunk]:
        """The next reply in a conversation. `template` holds variables for the model's chat template."""
        chat = self._prompts.template
        ids = self._prompts.ids(chat.encode(messages, **template or {}), "the encoded conversation")
        request = self._prompts.request(ids, self._options(keywords), streaming=stream, reply=True)
        if stream:
            return self._scheduler.stream(request)
        (completion,) = self._scheduler.complete([request])
        reply = chat.reply(completion.tokens)
        return (
            replace(completion, text=reply["content"], tool_calls=reply["tool_calls"])
            if reply["tool_calls"]
            else completion
        )

    def logits(self, ids: Ids) -> Float[np.ndarray, "length vocab"]:
        """The logits after each of the ids."""
        with self.session() as session:
            return session.forward(ids)

    def session(self, *, evict: bool = True) -> Session:
        """An empty sequence that keeps its state between calls.

        `evict=False` keeps the finished turns that a model with state tokens would drop.
        """
        return Session(self._scheduler, self._prompts, self._fingerprint, evict)

    def _options(self, keywords: Mapping[str, Any]) -> Options:
        return Options.parse(keywords, self.model)
