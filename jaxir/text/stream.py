"""Turns generated tokens into text as they arrive."""

import codecs
from collections.abc import Iterable, Mapping

from jaxir.text.tokenizer import Tokenizer


class TextStream:
    """What `push` and `flush` return adds up to the tokens' text.

    `after` is the prompt, which decides whether a leading space belongs to the text. With `special`,
    control tokens give their markers. With `verbatim`, the text is the very bytes that a grammar saw.
    `marks` gives some tokens a text of the caller's choice.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        after: Iterable[int] = (),
        special: bool = False,
        verbatim: bool = False,
        marks: Mapping[int, str] | None = None,
    ) -> None:
        self._read = tokenizer.token_bytes if verbatim else tokenizer._reader(special, after)
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._marks = marks or {}

    def push(self, token: int) -> str:
        """The characters that are now whole."""
        data = self._read(token)
        return self.flush() + self._marks[token] if token in self._marks else self._characters.decode(data)

    def extend(self, tokens: Iterable[int]) -> str:
        """What pushing each would add up to."""
        if self._marks:
            return "".join(map(self.push, tokens))
        return self._characters.decode(b"".join(map(self._read, tokens)))

    def flush(self) -> str:
        """What stands for an unfinished character. Call it when no more tokens will come."""
        return self._characters.decode(b"", final=True)
