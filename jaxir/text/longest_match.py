"""RWKV's tokenizer, which GGUF calls "rwkv": at each point, the longest token that the bytes begin with."""

import re

from jaxir.errors import JaxirError
from jaxir.text.codec import Codec
from jaxir.text.vocabulary import Kind, Vocabulary, stored_bytes

_ESCAPE = re.compile(rb"\\(?:x([0-9a-fA-F]{2})|(.))", re.DOTALL)
_LETTERS = {b"t": b"\t", b"n": b"\n", b"r": b"\r"}


class LongestMatch(Codec):
    """Tokens are spelt as the inside of a Python bytes literal."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._bytes = [_ESCAPE.sub(_unescaped, stored_bytes(token)) for token in vocabulary.tokens]
        self._ids = {self._bytes[token]: token for token in vocabulary.of_kind(Kind.NORMAL, Kind.BYTE)}
        lengths: dict[bytes, set[int]] = {}
        for data in filter(None, self._ids):
            lengths.setdefault(data[:2], {1}).add(len(data))
        self._lengths = {start: sorted(found, reverse=True) for start, found in lengths.items()}

    def encode(self, text: str) -> list[int]:
        data, ids, at = text.encode(), [], 0
        while at < len(data):
            for length in self._lengths.get(data[at : at + 2], (1,)):
                if (piece := data[at : at + length]) in self._ids:
                    break
            else:
                raise JaxirError(f"the vocabulary has no token for the byte 0x{data[at]:02x}")
            ids.append(self._ids[piece])
            at += len(piece)
        return ids

    def token_bytes(self, token: int) -> bytes:
        return self._bytes[token]


def _unescaped(escape: re.Match[bytes]) -> bytes:
    return bytes([int(escape[1], 16)]) if escape[1] else _LETTERS.get(escape[2], escape[2])
