"""One generation in progress: takes the tokens that the device drew, and decides where it ends."""

import sys
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from jaxir.engine.burst import MAX_PASSES
from jaxir.engine.context import Context
from jaxir.engine.options import Options
from jaxir.engine.results import Chunk, FinishReason, TokenLogprob, Usage
from jaxir.engine.speculation.pace import Round
from jaxir.engine.steering import NO_LEGAL_TOKEN, NON_FINITE_LOGITS
from jaxir.engine.work import Work
from jaxir.ops.grammar import STATE_SIZE
from jaxir.text import TextStream
from jaxir.text.reply_reader import Phase, ReplyReader

_PASSES_WITH_STOPS = 4  # only the host sees a stop, so a burst may run this far past one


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
        self.prompt_length = self.length = prompt_length
        self.unseeded = options.seed is None
        self.options = options.seeded()
        self.streaming = streaming
        self.end_ids = {*options.end_tokens, *(() if options.ignore_eos and not options.schema else end_ids)}
        self.grammar_state = np.zeros(STATE_SIZE, np.int32)
        self.forced: list[int] = []
        """Tokens that come next, in place of drawn ones."""
        self.chunks: deque[Chunk] = deque()
        self.rounds: list[Round] | None = None
        """Set it to a list to keep a record of the passes."""
        self._passes = self._drafted = self._accepted = 0
        self._remaining = min(ctx - prompt_length, ctx if options.max_tokens is None else options.max_tokens)
        self._text = text
        self._reply = reply
        self._stop_sequences = [list(stop) for stop in options.stop if not isinstance(stop, str)]
        self._unshown: list[int] = []  # tokens that may turn out to begin a stop sequence
        self._force_if_due()
        if not self._remaining or not self.may_pass:
            self._queue([], [], ("", ""), "length")

    @property
    def may_pass(self) -> int:
        """How many passes the device may make before the host has to see their tokens."""
        most = _PASSES_WITH_STOPS if self.options.stop else MAX_PASSES
        return most if self.options.max_passes is None else min(most, self.options.max_passes - self._passes)

    @property
    def may_draft(self) -> int:
        return sys.maxsize if self.options.max_drafted is None else self.options.max_drafted - self._drafted

    def room(self, context: Context) -> int:
        """How many tokens the device may draw before the host has to see them.

        Past a LongRoPE switch, the sequence has to be run again.
        """
        limits = [
            self._remaining,
            *(at - self.length + 1 for at in context.plan.rope_switches if at >= self.length),
        ]
        if (
            (reply := self._reply)
            and reply.budget is not None
            and reply.reader.phase in (Phase.MAY_THINK, Phase.THINKING)
        ):
            limits.append(max(reply.budget, 1))
        return min([*limits, MAX_PASSES] if self.forced else limits)

    def accept(self, rounds: Sequence[Round], scores: list[TokenLogprob]) -> None:
        """Queue a chunk for each token that belongs to the result, which `length` then counts."""
        remaining_scores = iter(scores)
        for each in rounds:
            if self.finished:
                return
            self._passes += 1
            self._drafted += len(each.tokens) - 1
            if self.rounds is not None:
                self.rounds.append(each)
            for index, token in enumerate(each.emitted, 1):
                if token == NON_FINITE_LOGITS:
                    return
                self._accepted += index > 1 and token != NO_LEGAL_TOKEN
                self._take(
                    token, list(islice(remaining_scores, 1)), index == len(each.emitted) and not self.may_pass
                )
                if self.finished:
                    return
        self._force_if_due()

    def _take(self, token: int, scores: list[TokenLogprob], is_last: bool) -> None:
        if token == NO_LEGAL_TOKEN:
            self._queue([], [], ("", ""), "error")
            return
        if self.forced:
            del self.forced[0]
            scores = [TokenLogprob(token, 0.0, {})]
        self.length += 1
        text, reason = self._push(token)
        self._queue([token], scores, self._sort(text), reason or ("length" if is_last else None))

    def _queue(
        self,
        tokens: list[int],
        scores: list[TokenLogprob],
        piece: tuple[str, str],
        reason: FinishReason | None,
    ) -> None:
        pieces, usage = [piece], None
        if reason and self._text:
            pieces.append(self._sort(self._show(len(self._unshown)) + self._text.flush(), final=True))
            reason = "stop" if self._text.stopped else reason
        if reason:
            sizes = self.prompt_length, self.length - self.prompt_length, self.cached_tokens
            usage = Usage(*sizes, self._passes, self._drafted, self._accepted)
        calls = self._reply.reader.tool_calls() if reason and self._reply else []
        self.chunks.append(
            Chunk(
                text="".join(text for _, text in pieces),
                tokens=tokens,
                logprobs=None if self.options.logprobs is None else scores,
                finish_reason="tool_calls" if calls and reason == "stop" else reason,
                reasoning="".join(reasoning for reasoning, _ in pieces),
                tool_calls=calls,
                usage=usage,
            )
        )
        self.finished |= reason is not None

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
