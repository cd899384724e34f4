"""Admits one row's requests, and cuts those that are too long if the job says so."""

from functools import partial
from typing import Any, Literal

from jaxir.api.batcher import Batcher, Ticket
from jaxir.api.chat import chat_requests, template_variables
from jaxir.api.llm import LLM
from jaxir.api.pictures import has_images
from jaxir.api.scoring import encode_pair
from jaxir.errors import ContextError
from jaxir.evaluate.batch.rows import Json

Overflow = Literal["error", "left"]


class Admission:
    def __init__(self, llm: LLM, batcher: Batcher, overflow: Overflow) -> None:
        self._llm = llm
        self._batcher = batcher
        self._overflow = overflow
        self.tickets: list[Ticket] = []
        self.cut = 0
        """The most tokens that any of the requests lost."""

    def generate(self, prompt: Any, chat: bool, keywords: Json) -> None:
        try:
            self.tickets.append(
                (self._batcher.admit_chat if chat else self._batcher.admit)(prompt, **keywords)
            )
        except ContextError as error:
            if keywords.get("tools") or (chat and has_images(prompt)):  # which would be the first to go
                raise
            self._check_may_cut(error)
            room = min(keywords.get("max_tokens") or self._llm.ctx, self._llm.ctx // 2)
            prompts, shorten = self._llm._prompts, partial(self._last, count=self._llm.ctx - room)
            self.tickets.append(
                self._batcher._generation(*chat_requests(prompts, prompt, False, 1, shorten, **keywords))
                if chat
                else self._batcher.admit(shorten(prompts.encode(prompt)), **keywords)
            )

    def score(self, context: Any, choices: list[Any], adapter: Any) -> None:
        try:
            self.tickets.append(self._batcher.admit_score(context, choices, adapter=adapter))
        except ContextError as error:
            self._check_may_cut(error)
            pairs = [encode_pair(self._llm._prompts, context, choice) for choice in choices]
            # All lose the same tokens, so that they can still be compared. The last token is never run.
            excess = max(len(before) + len(after) for before, after in pairs) - 1 - self._llm.ctx
            if any(len(before) <= excess for before, _ in pairs):
                raise ContextError(
                    f"a continuation alone fills the context of {self._llm.ctx:,} tokens"
                ) from None
            for before, after in pairs:
                self.tickets.append(
                    self._batcher.admit_score(
                        self._last(before, len(before) - excess), [after], adapter=adapter
                    )
                )

    def conversation(self, messages: Any, variables: Any) -> list[int]:
        return self._llm.model.lexicon.template.encode(messages, **template_variables(variables))

    def _check_may_cut(self, error: ContextError) -> None:
        if self._overflow != "left":
            raise ContextError(f"{error} (--overflow left cuts its start)") from None

    def _last(self, ids: list[int], count: int) -> list[int]:
        """BOS stays."""
        self.cut = max(self.cut, len(ids) - count)
        bos = ids[:1] if self._llm.tokenizer.adds_bos and ids[0] == self._llm.tokenizer.bos_id else []
        return bos + ids[len(ids) - count + len(bos) :]
