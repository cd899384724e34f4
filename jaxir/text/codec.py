"""What each kind of vocabulary implements."""

from abc import ABC, abstractmethod

from tokenizers import Tokenizer

_LONG = 2**12  # characters, past which it is worth the call that lets other threads run


class Codec(ABC):
    """Turns a run of text that holds no marker into tokens, and an ordinary token into bytes."""

    adds_bos = False
    """Whether prompts start with BOS when the file does not say."""
    space_at_start = False
    """Whether a text is encoded with a space before it, which decoding takes off."""
    space_after_marker = False
    """The same for a run of text that follows a marker."""
    marks_spaces = False
    """Whether "▁" in a token stands for a space."""

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def token_bytes(self, token: int) -> bytes: ...


def library_ids(model: Tokenizer, text: str) -> list[int]:
    return (model.encode_batch_fast([text])[0] if len(text) > _LONG else model.encode(text)).ids
