"""Turns one generation's tokens into text, and says where it stops. It knows nothing of the device."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from jaxir.engine.options import Options
from jaxir.engine.results import Chunk, FinishReason, TokenLogprob, Usage
from jaxir.text import TextStream
from jaxir.text.reasoning import Phase
from jaxir.text.reply_reader import ReplyReader
from jaxir.text.tool_calls import CallDelta

Items = TypeVar("Items", str, tuple[int, ...])

_CORNERED = "the schema and the allowed, banned or biased tokens together left no legal token"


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
    stops: Sequence[str] = ()
    """The template's own stop strings, which end a thought too."""


class Output:
    """`end_ids` are the model's own. Without a tokenizer `text` is None, and chunks have tokens only.

    The caller's stops apply to the answer alone. Neither they nor its end tokens cut a call or a JSON value.
    """

    def __init__(
        self, options: Options, end_ids: Collection[int], text: TextStream | None, reply: Reply | None = None
    ) -> None:
        self._own_ends = frozenset(() if options.ignore_eos and not options.schema else end_ids)
        schema = reply.reader.form.schema if reply else options.schema
        # The whole reply's grammar knows: to fit the limit of states, it may hold the schema to less.
        self._checked = schema if options.schema and options.schema._checked else None
        runs_to_its_end = (schema and schema._is_json) or (reply and reply.reader.form.required)
        stops, extra_ends = ((), ()) if runs_to_its_end else (options.stop, options.end_tokens)
        self.end_ids = self._own_ends.union(extra_ends)
        """The device pauses after each of these, and `push` decides whether it is the end."""
        self.forced: list[int] = []
        """Tokens that must come next, in place of drawn ones."""
        self.stopped = False
        self._until_armed = options.min_tokens
        self._stop_ids = Stops([stop for stop in stops if not isinstance(stop, str)], ())
        self._stop_text = Stops([stop for stop in stops if isinstance(stop, str)], "")
        self._stop_thought = Stops(reply.stops if reply and not runs_to_its_end else (), "")
        self._plain = not (stops or reply)
        """Whether only an end token calls for a look at single tokens."""
        self._text = text
        self._reply = reply
        self._reasoning = self._answer = self._whole_answer = ""
        self._deltas: list[CallDelta] = []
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
        if self._plain and self.end_ids.isdisjoint(tokens):
            self._answer += self._text.extend(tokens) if self._text else ""
            return len(tokens)
        reply = self._reply
        for count, token in enumerate(tokens, 1):
            del self.forced[:1]
            armed, self._until_armed = self._until_armed <= 0, self._until_armed - 1
            phase = reply.reader.phase if reply else Phase.ANSWERING
            ends = token in (self._own_ends if phase is Phase.CALLING else self.end_ids)
            if reply and phase is Phase.THINKING:
                self._reasoning_tokens += 1
                reply.budget = reply.budget and reply.budget - 1
            if not ends:
                may_stop = armed and phase is not Phase.THINKING and phase is not Phase.CALLING
                self._sort(self._decode(self._stop_ids.push((token,), may_stop)), armed)
            if ends or self._stop_ids.found or self._stop_text.found or self._stop_thought.found:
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
        if reason and self._text:
            self._sort(
                self._decode(self._stop_ids.flush()) + self._text.flush(), self._until_armed < 0, final=True
            )
            self._reasoning += self._stop_thought.flush()
            self._answer += self._stop_text.flush()
        text, reasoning, self._answer, self._reasoning = self._answer, self._reasoning, "", ""
        deltas, self._deltas = self._deltas, []
        if self._checked:
            self._whole_answer += text
        if not reason:
            return Chunk(text, tokens, logprobs, None, reasoning, [], usage, deltas)
        reason, calls, error = self._outcome(reason)
        usage = usage and replace(usage, reasoning_tokens=self._reasoning_tokens)
        stop = None if self._reply and self._stop_text.found in self._reply.stops else self._stop_text.found
        return Chunk(text, tokens, logprobs, reason, reasoning, calls, usage, deltas, stop, error)

    def _outcome(self, reason: FinishReason) -> tuple[FinishReason, list[dict[str, Any]], str | None]:
        """Why it ended, its calls, and an error's cause. What the masks cannot enforce is checked here."""
        if self._stop_text.found or self._stop_thought.found:
            return "stop", [], None
        calls = self._reply.reader.tool_calls if self._reply else []
        if self._reply and (fault := self._reply.reader.find_fault(may_be_cut=reason != "stop")):
            return "error", [], fault
        if reason != "stop":
            return reason, calls, _CORNERED if reason == "error" else None
        if calls:
            return "tool_calls", calls, None
        if self._checked and (breach := self._checked._breach(self._whole_answer)):
            return "error", [], f"the answer does not satisfy the schema: {breach}"
        return "stop", [], None

    def _decode(self, tokens: Sequence[int]) -> str:
        return "".join(map(self._text.push, tokens)) if self._text else ""

    def _sort(self, text: str, armed: bool, final: bool = False) -> None:
        """Add one token's text to the reasoning, the answer or the calls."""
        if not self._reply:
            self._answer += self._stop_text.push(text, armed)
            return
        piece = self._reply.reader.push(text, final)
        self._reasoning += self._stop_thought.push(piece.reasoning, armed)
        if self._reply.reader.phase is not Phase.THINKING:
            self._reasoning += self._stop_thought.flush()
        self._answer += self._stop_text.push(piece.text, armed)
        if piece.deltas and not self._stop_text.found:
            self._answer += self._stop_text.flush()
            self._deltas += piece.deltas

    def _force_if_due(self) -> None:
        """A call that opened inside the block has left that phase, and so is never cut."""
        if (reply := self._reply) and reply.budget == 0 and reply.reader.phase is Phase.THINKING:
            self.forced, reply.budget = list(reply.closing), None
