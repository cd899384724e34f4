"""Byte-level BPE, which GGUF calls "gpt2"."""

import re
import warnings

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from jaxir.errors import JaxirError, JaxirWarning
from jaxir.text.codec import Codec
from jaxir.text.pre_tokenizers import PRE_TOKENIZERS
from jaxir.text.vocabulary import PREFIX, Kind, Vocabulary, stored_bytes

# Tokens are spelled with one visible character for each byte: the byte's own, or one from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = [byte for byte in range(0x100) if byte not in _VISIBLE]
_BYTES = {chr(byte): bytes([byte]) for byte in _VISIBLE} | {
    chr(0x100 + n): bytes([byte]) for n, byte in enumerate(_INVISIBLE)
}
_NOT_UTF8 = re.compile("[\ud800-\udfff]")


class BytePairs(Codec):
    def __init__(self, vocabulary: Vocabulary) -> None:
        name = vocabulary.string("pre", default="") or "default"
        if name not in PRE_TOKENIZERS:
            known = ", ".join(sorted(PRE_TOKENIZERS))
            raise JaxirError(f"the pre-tokenizer {name!r} ({PREFIX}pre) is not supported; these are: {known}")
        pre = PRE_TOKENIZERS[name]
        self.adds_bos = pre.adds_bos
        self._tokens = tokens = vocabulary.tokens

        # Control tokens stay out of the model, so that no text can be merged into one.
        ordinary = vocabulary.of_kind(Kind.NORMAL, Kind.BYTE, Kind.USER_DEFINED)
        ids = {tokens[token]: token for token in ordinary if not _NOT_UTF8.search(tokens[token])}
        self._missing_bytes = [byte for character, byte in _BYTES.items() if character not in ids]
        merges = _merges(vocabulary.strings("merges"), ids)
        self._model = Tokenizer(models.BPE(ids, merges, ignore_merges=pre.whole_words))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self._model.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        if vocabulary.flag("normalizer.nfc", default=False):
            self._model.normalizer = normalizers.NFC()

    def encode(self, text: str) -> list[int]:
        data = text.encode()
        for byte in self._missing_bytes:
            if byte in data:
                message = f"the vocabulary has no token for the byte 0x{byte.hex()}, so it is left out"
                warnings.warn(message, JaxirWarning, stacklevel=1)
        return self._model.encode(text).ids

    def token_bytes(self, token: int) -> bytes:
        return b"".join([_BYTES.get(letter) or stored_bytes(letter) for letter in self._tokens[token]])


def _merges(lines: list[str], ids: dict[str, int]) -> list[tuple[str, str]]:
    """The merges that join two tokens into a third. Others can never apply."""
    merges = []
    for line in lines:
        left, space, right = line.partition(" ")
        if not space:
            raise JaxirError(f"{PREFIX}merges holds {line!r}, which is not two tokens with a space between")
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    return merges
