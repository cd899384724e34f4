"""SentencePiece's BPE with byte fallback, which GGUF calls "llama"."""

import re

from jaxir.errors import JaxirError
from jaxir.text.codec import Codec
from jaxir.text.merging import merge_long
from jaxir.text.vocabulary import Kind, Vocabulary, stored_bytes

BYTE_TOKENS = {f"<0x{byte:02X}>": byte for byte in range(256)}


class SentencePieces(Codec):
    adds_bos = marks_spaces = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.space_at_start = vocabulary.flag("add_space_prefix", default=True)
        scheme = vocabulary.string("metaspace.prepend_scheme", default="always")
        self.space_after_marker = self.space_at_start and scheme != "first"
        self._scores = vocabulary.per_token("scores", default=0).tolist()
        self._read_pieces(vocabulary)

    def _read_pieces(self, vocabulary: Vocabulary) -> None:
        self._tokens = vocabulary.tokens
        self._unknown = vocabulary.token_id("unknown")

        # With real spaces in the pieces, a "▁" in the text falls back to bytes and comes back as itself.
        self._ids: dict[str, int] = {}
        self._byte_ids: dict[int, int] = {}
        for token in vocabulary.of_kind(Kind.NORMAL, Kind.BYTE, Kind.USER_DEFINED):
            if (piece := self._tokens[token]) in BYTE_TOKENS:
                self._byte_ids[BYTE_TOKENS[piece]] = token
            else:
                self._ids[piece.replace("▁", " ")] = token

        # No merge crosses the point before a space, unless some piece has that character before a space.
        spaced = (piece for piece in self._ids if " " in piece[1:])
        joined = {piece[n - 1] for piece in spaced for n in range(1, len(piece)) if piece[n] == " "}
        self._word_starts = re.compile(f"(?<![ {re.escape(''.join(joined - {' '}))}])(?= )")

    def encode(self, text: str) -> list[int]:
        words = self._words(text)
        encoded = {word: self._encode_word(word) for word in set(words)}
        return [token for word in words for token in encoded[word]]

    def token_bytes(self, token: int) -> bytes:
        piece = self._tokens[token]
        return bytes([BYTE_TOKENS[piece]]) if piece in BYTE_TOKENS else stored_bytes(piece.replace("▁", " "))

    def _words(self, text: str) -> list[str]:
        return self._word_starts.split(text)

    def _encode_word(self, word: str) -> list[int]:
        ids: list[int] = []
        for piece in merge_long(word, self._rule):
            if piece in self._ids:
                ids.append(self._ids[piece])
            elif all(byte in self._byte_ids for byte in piece.encode()):
                ids.extend(self._byte_ids[byte] for byte in piece.encode())
            elif self._unknown is not None:
                ids.append(self._unknown)
            else:
                raise JaxirError(f"the vocabulary has no token for {piece!r}")
        return ids

    def _rule(self, left: str, right: str) -> tuple[float, str] | None:
        piece = left + right
        return (-self._scores[self._ids[piece]], piece) if piece in self._ids else None
