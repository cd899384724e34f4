"""Turns one generation's tokens into text, and says where it stops. It knows nothing of the device."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from jaxir.engine.options import Options
from jaxir.engine.results import Chunk, FinishReason, TokenLogprob, Usage
from jaxir.text import TextStream
from jaxir.text.reply_reader import Phase, ReplyReader

Items = TypeVar("Items", str, tuple[int, ...])


class Stops(Generic[Items]):
    """Passes on text, or ids, up to the earliest stop. What may yet begin one is held back."""

    def __init__(self, stops: Sequence[Items], empty: Items) -> None:
        self._stops: Sequence[Items] = stops
        self._held: Items = empty
        self.found: Items | None = None

    def push(self, new: Items, armed: bool = True) -> Items:
        """What is now certain to come before any stop. Unless `armed`, a stop that ends here is passed on."""
        if not self._stops:
            return new
        if self.found is not None:
            return new[:0]
        items, old = self._held + new, len(self._held)
        for at in range(len(items)) if armed else ():
            for stop in self._stops:
                if at + len(stop) > old and items[at : at + len(stop)] == stop:
                    self.found, self._held = stop, new[:0]
                    return items[:at]
        doubtful = (at for at in range(len(items)) for s in self._stops if items[at:] == s[: len(items) - at])
        certain = next(doubtful, len(items))
        self._held = items[certain:]
        return items[:certain]

    def flush(self) -> Items:
        """What was held back. Call it when no more will come."""
        held, self._held = self._held, self._held[:0]
        return held


@dataclass
class Reply:
    """What a chat adds: a reader for its reasoning and calls, and a budget for the first."""

    reader: ReplyReader
    budget: int | None
    """The tokens of reasoning that are left."""
    closing: list[int]
    """The tokens that end the thinking block by force."""


class Output:
    """`end_ids` are the model's own. Without a tokenizer `text` is None, and chunks have tokens only."""

    def __init__(
        self, options: Options, end_ids: Collection[int], text: TextStream | None, reply: Reply | None = None
    ) -> None:
        self.end_ids = {*options.end_tokens, *(() if options.ignore_eos and not options.schema else end_ids)}
        """The device pauses after each of these, and `push` decides whether it is the end."""
        self.forced: list[int] = []
        """Tokens that must come next, in place of drawn ones."""
        self.stopped = False
        self._until_armed = options.min_tokens
        self._stop_ids = Stops([stop for stop in options.stop if not isinstance(stop, str)], ())
        self._stop_text = Stops([stop for stop in options.stop if isinstance(stop, str)], "")
        self._text = text
        self._reply = reply
        self._reasoning = self._answer = ""
        self._reasoning_tokens = 0
        self._force_if_due()

    @property
    def room(self) -> int:
        """How many tokens may be drawn before it has to see them, because it might force the next."""
        reply = self._reply
        if reply and reply.budget is not None and reply.reader.phase in (Phase.MAY_THINK, Phase.THINKING):
            return max(reply.budget, 1)
        return sys.maxsize

    def push(self, tokens: Sequence[int]) -> int:
        """Take tokens until one stops the output. Gives how many it took, that one included."""
        for count, token in enumerate(tokens, 1):
            del self.forced[:1]
            if self._reply and self._reply.reader.phase is Phase.THINKING:
                self._reasoning_tokens += 1
            armed, self._until_armed = self._until_armed <= 0, self._until_armed - 1
            ends = token in self.end_ids
            self._sort("" if ends else self._show(self._stop_ids.push((token,), armed), armed))
            if ends or self._stop_ids.found or self._stop_text.found:
                self.stopped = True
                return count
        self._force_if_due()
        return len(tokens)

    def chunk(
        self,
        tokens: list[int],
        logprobs: list[TokenLogprob] | None,
        reason: FinishReason | None = None,
        usage: Usage | None = None,
    ) -> Chunk:
        """The text since the last chunk. With a `reason` it is the last, and has what was held back."""
        calls = []
        if reason and self._text:
            armed = self._until_armed < 0
            rest = self._show(self._stop_ids.flush(), armed) + self._stop_text.push(self._text.flush(), armed)
            self._sort(rest + self._stop_text.flush(), final=True)
            reason = "stop" if self._stop_text.found else reason
            calls = self._reply.reader.tool_calls() if self._reply else []
        text, reasoning, self._answer, self._reasoning = self._answer, self._reasoning, "", ""
        return Chunk(
            text=text,
            tokens=tokens,
            logprobs=logprobs,
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            reasoning=reasoning,
            tool_calls=calls,
            usage=usage and replace(usage, reasoning_tokens=self._reasoning_tokens),
        )

    def _show(self, tokens: Sequence[int], armed: bool) -> str:
        return self._stop_text.push("".join(map(self._text.push, tokens)), armed) if self._text else ""

    def _sort(self, text: str, final: bool = False) -> None:
        """Add one token's text to the reasoning or the answer."""
        if reply := self._reply:
            if reply.budget and reply.reader.phase is Phase.THINKING:
                reply.budget -= 1
            reasoning, text = reply.reader.push(text, final)
            self._reasoning += reasoning
        self._answer += text

    def _force_if_due(self) -> None:
        """A call that opened inside the block has left that phase, and so is never cut."""
        if (reply := self._reply) and reply.budget == 0 and reply.reader.phase is Phase.THINKING:
            self.forced, reply.budget = list(reply.closing), None
