"""One generation in progress: takes the tokens that the device drew, and decides where it ends."""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from jaxir.engine.context import Context
from jaxir.engine.decode import MAX_BURST
from jaxir.engine.options import Options
from jaxir.engine.results import Chunk, FinishReason, TokenLogprob, Usage
from jaxir.engine.work import Work
from jaxir.ops.grammar import STATE_SIZE
from jaxir.text import TextStream
from jaxir.text.reply_reader import Phase, ReplyReader

_BURST_WITH_STOPS = 4  # only the host sees a stop, so a burst may run this far past one


@dataclass
class Reply:
    """What a chat's request adds: a reader for its reasoning and calls, and a budget for the first."""

    reader: ReplyReader
    budget: int | None
    """The tokens of reasoning that are left."""
    closing: list[int]
    """The tokens that end the thinking block by force."""


class Request(Work):
    """`text` is None for a model without a tokenizer, whose chunks then have tokens only."""

    def __init__(
        self,
        prompt: Sequence[int] | Context,
        prompt_length: int,
        options: Options,
        ctx: int,
        end_ids: Collection[int],
        streaming: bool,
        text: TextStream | None,
        reply: Reply | None,
    ) -> None:
        super().__init__(prompt)
        self.prompt_length = prompt_length
        self.options = options.seeded()
        self.streaming = streaming
        self.end_ids = {*options.end_tokens, *(() if options.ignore_eos and not options.schema else end_ids)}
        self.grammar_state = np.zeros(STATE_SIZE, np.int32)
        self.forced: list[int] = []
        """Tokens that come next, in place of drawn ones."""
        self.chunks: deque[Chunk] = deque()
        self._generated = 0
        self._remaining = min(ctx - prompt_length, ctx if options.max_tokens is None else options.max_tokens)
        self._burst = _BURST_WITH_STOPS if options.stop else MAX_BURST
        self._text = text
        self._reply = reply
        self._stop_sequences = [list(stop) for stop in options.stop if not isinstance(stop, str)]
        self._unshown: list[int] = []  # tokens that may turn out to begin a stop sequence
        self._force_if_due()
        if not self._remaining:
            self.accept([], [], "length")

    @property
    def steps(self) -> int:
        """How many tokens the device may draw before the host has to see them."""
        reply, steps = self._reply, min(self._burst, self._remaining)
        if reply and reply.budget is not None and reply.reader.phase in (Phase.MAY_THINK, Phase.THINKING):
            return min(steps, max(reply.budget, 1))
        return steps

    def accept(
        self, tokens: list[int], scores: list[TokenLogprob], otherwise: FinishReason | None = None
    ) -> int:
        """Queue a chunk of as many of the tokens as belong to the result, and say how many that is.

        If they do not end the generation, it ends for the reason `otherwise`, if there is one.
        """
        pieces, reason = [], None
        for index, token in enumerate(tokens):
            if self.forced:
                del self.forced[0]
                scores[index : index + 1] = [TokenLogprob(token, 0.0, {})]
            text, reason = self._push(token)
            pieces.append(self._sort(text))
            if reason:
                break
        count, reason = len(pieces), reason or otherwise
        if reason and self._text:
            pieces.append(self._sort(self._show(len(self._unshown)) + self._text.flush(), final=True))
            reason = "stop" if self._text.stopped else reason
        self._generated += count
        calls = self._reply.reader.tool_calls() if reason and self._reply else []
        self.chunks.append(
            Chunk(
                text="".join(text for _, text in pieces),
                tokens=tokens[:count],
                logprobs=None if self.options.logprobs is None else scores[:count],
                finish_reason="tool_calls" if calls and reason == "stop" else reason,
                reasoning="".join(reasoning for reasoning, _ in pieces),
                tool_calls=calls,
                usage=Usage(self.prompt_length, self._generated, self.cached_tokens, self._generated)
                if reason
                else None,
            )
        )
        self.finished |= reason is not None
        self._force_if_due()
        return count

    def _push(self, token: int) -> tuple[str, FinishReason | None]:
        self._remaining -= 1
        if token in self.end_ids:
            return "", "stop"
        unshown, stops = self._unshown, self._stop_sequences
        unshown.append(token)
        if matches := [len(stop) for stop in stops if unshown[-len(stop) :] == stop]:
            del unshown[-max(matches) :]
            return "", "stop"
        doubtful = (at for at in range(len(unshown)) for s in stops if unshown[at:] == s[: len(unshown) - at])
        text = self._show(next(doubtful, len(unshown)))
        return text, "stop" if self._text and self._text.stopped else None if self._remaining else "length"

    def _show(self, count: int) -> str:
        tokens, self._unshown[:count] = self._unshown[:count], []
        return "".join(map(self._text.push, tokens)) if self._text else ""

    def _sort(self, text: str, final: bool = False) -> tuple[str, str]:
        """One token's text, as reasoning and as answer."""
        if not (reply := self._reply):
            return "", text
        if reply.budget and reply.reader.phase is Phase.THINKING:
            reply.budget -= 1
        return reply.reader.push(text, final)

    def _force_if_due(self) -> None:
        """A call that opened inside the block has left that phase, and so is never cut."""
        if (reply := self._reply) and reply.budget == 0 and reply.reader.phase is Phase.THINKING:
            self.forced, reply.budget = list(reply.closing), None
