"""Turns generated tokens into text as they arrive, up to a stop string."""

import codecs
from collections.abc import Iterable, Mapping

from jaxir.errors import JaxirError
from jaxir.text.tokenizer import Tokenizer
from jaxir.text.vocabulary import check_text


class TextStream:
    """What `push` and `flush` return adds up to the tokens' text, cut before the earliest stop string.

    `after` is the prompt, which decides whether a leading space belongs to the text. With `special`,
    control tokens give their markers. With `verbatim`, the text is the very bytes that a grammar saw.
    `marks` gives some tokens a text of the caller's choice.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Iterable[str] = (),
        after: Iterable[int] = (),
        special: bool = False,
        verbatim: bool = False,
        marks: Mapping[int, str] | None = None,
    ) -> None:
        self._stops = [stops] if isinstance(stops, str) else list(stops)
        for stop in self._stops:
            check_text(stop, "a stop string")
            if not stop:
                raise JaxirError("a stop string must not be empty")
        self._read = tokenizer.token_bytes if verbatim else tokenizer._reader(special, after)
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._marks = marks or {}
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        """The text that is now safe to show: whole characters that cannot be part of a stop string."""
        data = self._read(token)
        if token in self._marks:
            return self._release(self._characters.decode(b"", final=True) + self._marks[token], final=False)
        return self._release(self._characters.decode(data), final=False)

    def flush(self) -> str:
        """The text that was held back. Call it when no more tokens will come."""
        return self._release(self._characters.decode(b"", final=True), final=True)

    def _release(self, new: str, final: bool) -> str:
        if self.stopped:
            return ""
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        safe = len(text) if final else self._possible_stop(text)
        self._held = text[safe:]
        return text[:safe]

    def _possible_stop(self, text: str) -> int:
        """Where the longest ending starts that more text could turn into a stop string."""
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        return next(starts, len(text))
