"""SentencePiece's BPE with byte fallback, which GGUF calls "llama"."""

import heapq
import re

from jaxir.errors import JaxirError
from jaxir.text.codec import Codec
from jaxir.text.vocabulary import Kind, Vocabulary, stored_bytes

BYTE_TOKENS = {f"<0x{byte:02X}>": byte for byte in range(256)}


class SentencePieces(Codec):
    adds_bos = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.space_at_start = vocabulary.flag("add_space_prefix", default=True)
        scheme = vocabulary.string("metaspace.prepend_scheme", default="always")
        self.space_after_marker = self.space_at_start and scheme != "first"
        self._tokens = vocabulary.tokens
        self._scores = vocabulary.per_token("scores", default=0).tolist()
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
        words = self._word_starts.split(text)
        encoded = {word: self._encode_word(word) for word in set(words)}
        return [token for word in words for token in encoded[word]]

    def token_bytes(self, token: int) -> bytes:
        piece = self._tokens[token]
        return bytes([BYTE_TOKENS[piece]]) if piece in BYTE_TOKENS else stored_bytes(piece.replace("▁", " "))

    def _encode_word(self, word: str) -> list[int]:
        ids = []
        for piece in self._merge(word):
            if piece in self._ids:
                ids.append(self._ids[piece])
            elif all(byte in self._byte_ids for byte in piece.encode()):
                ids.extend(self._byte_ids[byte] for byte in piece.encode())
            elif self._unknown is not None:
                ids.append(self._unknown)
            else:
                raise JaxirError(f"the vocabulary has no token for {piece!r}")
        return ids

    def _merge(self, word: str) -> list[str]:
        """Join neighbours for as long as any make a piece: the best score first, then the leftmost."""
        pieces = list(word)  # each at the index where it starts; the rest of its span is empty strings
        previous = list(range(-1, len(word)))
        candidates: list[tuple[float, int, int]] = []

        def consider(left: int, right: int) -> None:
            if left >= 0 and right < len(word):
                pair = pieces[left] + pieces[right]
                if pair in self._ids:
                    heapq.heappush(candidates, (-self._scores[self._ids[pair]], left, left + len(pair)))

        for right in range(1, len(word)):
            consider(right - 1, right)
        while candidates:
            _, left, end = heapq.heappop(candidates)
            right = left + len(pieces[left])
            if not left < right < end or right + len(pieces[right]) != end:
                continue  # one of the two has since been joined to another
            pieces[left], pieces[right] = word[left:end], ""
            previous[end] = left
            consider(previous[left], left)
            consider(left, end)
        return [piece for piece in pieces if piece]
