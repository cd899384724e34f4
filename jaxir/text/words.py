"""Whole lower-case words, which the IR's exporter calls "word". Case and spacing are lost."""

import re

from jaxir.text.codec import Codec
from jaxir.text.vocabulary import Kind, Vocabulary, stored_bytes

_UNKNOWN = 0
_WORDS = re.compile(rb"[a-z0-9']+|\S")  # in bytes, as these models were trained
_CLOSING = frozenset(".,!?;:)")


class Words(Codec):
    space_at_start = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokens = vocabulary.tokens
        self._ids = {stored_bytes(self._tokens[token]): token for token in vocabulary.of_kind(Kind.NORMAL)}

    def encode(self, text: str) -> list[int]:
        return [self._ids.get(word, _UNKNOWN) for word in _WORDS.findall(text.encode().lower())]

    def token_bytes(self, token: int) -> bytes:
        word = self._tokens[token]
        return stored_bytes(word if word in _CLOSING else " " + word)
