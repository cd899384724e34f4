"""Finds that a text is far too long without tokenising all of it."""

from jaxir.errors import ContextError
from jaxir.text.tokenizer import Tokenizer

_WINDOW = 2**14  # characters


def long_start(tokenizer: Tokenizer, text: str, most: float, special: bool = False) -> str | None:
    """A start of the text that has well over `most` tokens, if it has one.

    Windows are counted apart. The margin is for the few tokens that each cut may add.
    """
    if 4 * len(text) <= most:  # a character has at most four bytes
        return None
    count = 0
    for end in range(_WINDOW, len(text), _WINDOW):
        count += len(tokenizer.encode(text[end - _WINDOW : end], special=special)) - 2
        if count > most * 9 / 8 + 256:
            return text[:end]
    return None


def refuse_long(tokenizer: Tokenizer, text: str, ctx: float) -> None:
    """A prompt that passes may still be too long, by so little that counting its tokens costs no more."""
    if start := long_start(tokenizer, text, ctx, special=True):
        raise ContextError(
            f"the prompt is too long: the context holds {ctx:,} tokens, "
            f"and the first {len(start):,} of its {len(text):,} characters make more"
        )
