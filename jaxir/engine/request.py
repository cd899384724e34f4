"""One generation in progress: takes the tokens that the device drew, and decides where it ends."""

from collections import deque
from collections.abc import Collection, Sequence

from jaxir.engine.context import Context
from jaxir.engine.decode import MAX_BURST
from jaxir.engine.options import Options
from jaxir.engine.results import Chunk, FinishReason, TokenLogprob
from jaxir.text import TextStream

_BURST_WITH_STOPS = 4  # only the host sees a stop, so a burst may run this far past one


class Request:
    """`text` is None for a model without a tokenizer, whose chunks then have tokens only."""

    def __init__(
        self,
        prompt: Sequence[int] | Context,
        options: Options,
        ctx: int,
        end_ids: Collection[int],
        text: TextStream | None,
        streaming: bool,
    ) -> None:
        self.prompt = prompt
        """Ids, or a session's sequence, which the generation extends."""
        self.prompt_length = prompt.length if isinstance(prompt, Context) else len(prompt)
        self.options = options.seeded()
        self.end_ids = {*options.end_tokens, *(() if options.ignore_eos else end_ids)}
        self.remaining = min(
            ctx - self.prompt_length, ctx if options.max_tokens is None else options.max_tokens
        )
        self.burst = 1 if streaming else _BURST_WITH_STOPS if options.stop else MAX_BURST
        self.chunks: deque[Chunk] = deque()
        self.finished = False
        """Anyone may set it, to cancel: the scheduler drops the request at its next step."""
        self._text = text
        self._stop_sequences = [list(stop) for stop in options.stop if not isinstance(stop, str)]
        self._unshown: list[int] = []  # tokens that may turn out to begin a stop sequence
        if not self.remaining:
            self._emit("", [], [], "length")

    def accept(self, tokens: list[int], scores: list[TokenLogprob]) -> int:
        """Queue a chunk of as many of the tokens as belong to the result, and say how many that is."""
        text, count, reason = "", 0, None
        while count < len(tokens) and not reason:
            shown, reason = self._push(tokens[count])
            text, count = text + shown, count + 1
        if reason and self._text:
            text += self._show(len(self._unshown)) + self._text.flush()
            reason = "stop" if self._text.stopped else reason
        self._emit(text, tokens[:count], scores[:count], reason)
        return count

    def _push(self, token: int) -> tuple[str, FinishReason | None]:
        self.remaining -= 1
        if token in self.end_ids:
            return "", "stop"
        unshown = self._unshown
        unshown.append(token)
        if matches := [len(stop) for stop in self._stop_sequences if unshown[-len(stop) :] == stop]:
            del unshown[-max(matches) :]
            return "", "stop"
        doubtful = (
            at
            for at in range(len(unshown))
            for stop in self._stop_sequences
            if unshown[at:] == stop[: len(unshown) - at]
        )
        text = self._show(next(doubtful, len(unshown)))
        return text, "stop" if self._text and self._text.stopped else None if self.remaining else "length"

    def _show(self, count: int) -> str:
        tokens, self._unshown[:count] = self._unshown[:count], []
        return "".join(map(self._text.push, tokens)) if self._text else ""

    def _emit(
        self, text: str, tokens: list[int], scores: list[TokenLogprob], reason: FinishReason | None
    ) -> None:
        self.chunks.append(Chunk(text, tokens, None if self.options.logprobs is None else scores, reason))
        self.finished |= reason is not None
