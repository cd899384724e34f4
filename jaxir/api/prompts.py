"""Turns what a caller gives, text or ids, into requests for the scheduler."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from jaxtyping import ArrayLike, Int

from jaxir.convert.checkpoint import Metadata
from jaxir.engine.checks import token_ids
from jaxir.engine.context import Context
from jaxir.engine.options import Options
from jaxir.engine.request import Request
from jaxir.engine.runner import Runner
from jaxir.errors import JaxirError, JaxirWarning
from jaxir.text import ChatTemplate, StateTokens, TextStream, Tokenizer

Ids = Sequence[int] | Int[ArrayLike, " length"]
Prompt = str | Ids


class Prompts:
    """A model whose tokenizer is absent or unsupported still runs on ids; its results have no text."""

    def __init__(self, runner: Runner, metadata: Metadata) -> None:
        self._runner = runner
        self._metadata = metadata

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._metadata)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._metadata, self.tokenizer)

    @cached_property
    def _usable_tokenizer(self) -> Tokenizer | None:
        try:
            return self.tokenizer
        except JaxirError as error:
            if "tokenizer.ggml.model" in self._metadata:
                warnings.warn(f"results have no text and no end token: {error}", JaxirWarning, stacklevel=1)
            return None

    def ids(self, ids: Any, what: str) -> list[int]:
        plan = self._runner.model.plan
        return token_ids(what, ids, plan.vocab + plan.state_tokens)

    def encode(self, prompt: Prompt, after: Sequence[int] = ()) -> list[int]:
        """Text is the caller's own, so its control markers count. A sequence starts with one BOS."""
        has_turns = self._runner.model.plan.state_tokens and self._usable_tokenizer
        turns = StateTokens(self._metadata, self.tokenizer) if has_turns else None
        if not isinstance(prompt, str):
            ids = self.ids(prompt, "the prompt")
            if turns:
                turns.check(ids, after)
            return ids
        add_bos = not after and (self.tokenizer.adds_bos or not prompt)
        ids = self.ids(self.tokenizer.encode(prompt, add_bos=add_bos, special=True), "the encoded prompt")
        return turns.insert(ids, after) if turns else ids

    def request(
        self, prompt: list[int] | Context, options: Options, streaming: bool, reply: bool = False
    ) -> Request:
        """With `reply`, the prompt is a conversation, and the template's stops apply too."""
        ids = prompt.ids.tolist() if isinstance(prompt, Context) else prompt
        if not ids:
            raise JaxirError("the prompt is empty")
        self._runner.check_fits(len(ids), "the prompt", room=1)
        if reply:
            options = replace(options, stop=options.stop + self.template.stops)
        stops = [stop for stop in options.stop if isinstance(stop, str)]
        if not (tokenizer := self.tokenizer if stops else self._usable_tokenizer):
            return Request(prompt, options, self._runner.ctx, (), None, streaming)
        text = TextStream(tokenizer, stops, after=() if reply else ids[-2:])
        return Request(
            prompt,
            options,
            self._runner.ctx,
            (self.template if reply else tokenizer).end_ids,
            text,
            streaming,
        )
