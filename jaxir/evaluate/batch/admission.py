"""Admits one row's requests, and cuts those that are too long if the job says so."""

from collections.abc import Mapping
from typing import Any, Literal

from jaxir.api.batcher import Batcher, Ticket
from jaxir.api.llm import LLM
from jaxir.api.pictures import has_images
from jaxir.api.scoring import encode_pair
from jaxir.errors import ContextError, JaxirError
from jaxir.evaluate.batch.rows import CHAT, Json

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
            ids = (
                self.conversation(prompt, keywords.get("template"))
                if chat
                else self._llm._prompts.encode(prompt)
            )
            room = min(keywords.get("max_tokens") or self._llm.ctx, self._llm.ctx // 2)
            kept = self._last(ids, self._llm.ctx - room)
            self.tickets.append(self._batcher.admit(kept, **(self._as_chat(keywords) if chat else keywords)))

    def score(self, context: Any, choices: list[Any]) -> None:
        try:
            self.tickets.append(self._batcher.admit_score(context, choices))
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
                    self._batcher.admit_score(self._last(before, len(before) - excess), [after])
                )

    def conversation(self, messages: Any, variables: Any) -> list[int]:
        if not isinstance(variables, Mapping | None):
            raise JaxirError(f"template must map the chat template's variables to values, not {variables!r}")
        return self._llm.model.lexicon.template.encode(messages, **(variables or {}))

    def _check_may_cut(self, error: ContextError) -> None:
        if self._overflow != "left":
            raise ContextError(f"{error} (--overflow left cuts its start)") from None

    def _last(self, ids: list[int], count: int) -> list[int]:
        """BOS stays."""
        self.cut = max(self.cut, len(ids) - count)
        bos = ids[:1] if self._llm.tokenizer.adds_bos and ids[0] == self._llm.tokenizer.bos_id else []
        return bos + ids[len(ids) - count + len(bos) :]

    def _as_chat(self, keywords: Json) -> Json:
        """What makes a plain generation end where a reply does."""
        template, stop = self._llm.model.lexicon.template, keywords.get("stop") or []
        ends = () if keywords.get("ignore_eos") else template.end_ids
        return {name: value for name, value in keywords.items() if name not in CHAT} | {
            "end_tokens": [*keywords.get("end_tokens", ()), *ends],
            "stop": [*([stop] if isinstance(stop, str) else stop), *template.stops],
        }
