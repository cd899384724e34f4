"""Byte-level BPE, which GGUF calls "gpt2"."""

import warnings

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from jaxir.errors import JaxirError, JaxirWarning
from jaxir.text.codec import Codec, library_ids
from jaxir.text.pre_tokenizers import PreTokenizer
from jaxir.text.vocabulary import PREFIX, Kind, Vocabulary, stored_bytes

# Tokens are spelled with one visible character for each byte: the byte's own, or one from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = [byte for byte in range(0x100) if byte not in _VISIBLE]
_BYTES = {chr(byte): bytes([byte]) for byte in _VISIBLE} | {
    chr(0x100 + n): bytes([byte]) for n, byte in enumerate(_INVISIBLE)
}


class BytePairs(Codec):
    def __init__(self, vocabulary: Vocabulary, pre: PreTokenizer) -> None:
        self._rewrite = pre.rewrite
        self.adds_bos = pre.adds_bos
        self._tokens = vocabulary.tokens

        # Control tokens stay out of the model, so that no text can be merged into one.
        ids = vocabulary.utf8_ids(Kind.NORMAL, Kind.BYTE, Kind.USER_DEFINED)
        self._missing_bytes = [byte for character, byte in _BYTES.items() if character not in ids]
        merges = _merges(vocabulary.strings("merges"), ids)
        self._model = Tokenizer(models.BPE(ids, merges, ignore_merges=pre.whole_words))
        self._model.pre_tokenizer = pre_tokenizers.Sequence(pre.byte_steps())
        if vocabulary.flag("normalizer.nfc", default=False):
            self._model.normalizer = normalizers.NFC()

    def encode(self, text: str) -> list[int]:
        data = text.encode()
        for byte in self._missing_bytes:
            if byte in data:
                message = f"the vocabulary has no token for the byte 0x{byte.hex()}, so it is left out"
                warnings.warn(message, JaxirWarning, stacklevel=1)
        return library_ids(self._model, self._rewrite(text))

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
