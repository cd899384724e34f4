"""Byte-level BPE whose merges name tokens by id, which the IR's exporter calls "bpe"."""

import re

from jaxir.errors import JaxirError
from jaxir.text.codec import Codec
from jaxir.text.merging import merge
from jaxir.text.vocabulary import PREFIX, Vocabulary, stored_bytes

# The tokens are four specials, the 256 bytes, and then one for each merge.
_FIRST_BYTE = 4
_FIRST_MERGE = _FIRST_BYTE + 256

# Letters with at most one space before them, a digit, white space, or a run of anything else.
_WORDS = re.compile(rb" ?[L]+|[0-9]|(?:(?! [L])\s)+|[^\s0-9L]+".replace(b"L", rb"A-Za-z'\x80-\xff"))
_PAIR = re.compile("([0-9]{1,9}) ([0-9]{1,9})")


class IdPairs(Codec):
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokens = vocabulary.tokens
        lines = vocabulary.strings("merges")
        if len(self._tokens) < _FIRST_MERGE + len(lines):
            raise JaxirError(
                f"{PREFIX}tokens must hold {_FIRST_MERGE + len(lines):,} tokens for {len(lines):,} merges, "
                f"but holds {len(self._tokens):,}"
            )
        self._merges: dict[tuple[int, int], tuple[float, int]] = {}
        for rank, line in enumerate(lines):
            if not (pair := _PAIR.fullmatch(line)):
                raise JaxirError(f"{PREFIX}merges holds {line!r}, which is not two ids with a space between")
            self._merges[int(pair[1]), int(pair[2])] = (rank, _FIRST_MERGE + rank)

    def encode(self, text: str) -> list[int]:
        words = _WORDS.findall(text.encode())
        encoded = {word: merge([_FIRST_BYTE + byte for byte in word], self._rule) for word in set(words)}
        return [token for word in words for token in encoded[word]]

    def token_bytes(self, token: int) -> bytes:
        return stored_bytes(self._tokens[token])

    def _rule(self, left: int, right: int) -> tuple[float, int] | None:
        return self._merges.get((left, right))
