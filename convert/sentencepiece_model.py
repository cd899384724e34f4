"""Reads SentencePiece's tokenizer.model, a protocol buffer of which only a few fields matter."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxir.errors import JaxirError
from jaxir.text.vocabulary import PREFIX, Kind

MAX_BYTES = 64 * 2**20

_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3  # of a piece, whose kinds are GGUF's
_ALGORITHM, _BPE = 3, 2
_CHARACTER_MAP, _ADDS_SPACE, _SQUEEZES_SPACES = 2, 3, 4
_FIXED_SIZES = {1: 8, 5: 4}


def read_sentencepiece(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """As `hf_tokenizer_files.describe` gives it."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise JaxirError(f"{path.name} is past the limit of {MAX_BYTES:,} bytes")
        fields = list(_fields(path.read_bytes()))
        pieces = [dict(_fields(value)) for number, value in fields if number == _PIECE]
        trainer, normalizer = (dict(_fields(dict(fields)[number])) for number in (_TRAINER, _NORMALIZER))
        texts = [piece[_TEXT].decode() for piece in pieces]
        scores = [struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0] for piece in pieces]
    except OSError as error:
        raise JaxirError(f"cannot read {path.name}: {error.strerror}") from None
    except (AttributeError, LookupError, TypeError, UnicodeError, struct.error):
        raise JaxirError(f"{path.name} is not a whole SentencePiece model") from None
    if (
        trainer.get(_ALGORITHM) != _BPE
        or normalizer.get(_CHARACTER_MAP)
        or normalizer.get(_SQUEEZES_SPACES, 1)
    ):
        raise JaxirError(f"{path.name} is supported only if it is BPE and leaves text as it is")
    adds_space = normalizer.get(_ADDS_SPACE, 1) and settings.get("add_prefix_space") is not False
    scheme = "never" if not adds_space else "always" if settings.get("legacy", True) else "first"
    kinds = [piece.get(_KIND, Kind.NORMAL) for piece in pieces]
    return {
        "model": {"vocab": {text: n for n, text in enumerate(texts)}, "byte_fallback": Kind.BYTE in kinds},
        "added_tokens": [
            {"id": token, "content": texts[token], "special": kind != Kind.USER_DEFINED}
            for token, kind in enumerate(kinds)
            if kind in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
        ],
        "scores": scores,
        "gguf": {
            PREFIX + "model": "llama",
            PREFIX + "pre": "default",
            PREFIX + "add_space_prefix": np.bool_(adds_space),
            PREFIX + "metaspace.prepend_scheme": scheme,
            PREFIX + "add_bos_token": np.bool_(settings.get("add_bos_token") is not False),
        },
    }


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """The number and value of each field of a message. `LookupError` if it is cut short or is none."""
    at = 0

    def integer() -> int:
        nonlocal at
        value = 0
        for shift in range(0, 70, 7):
            value, at = value | (data[at] & 0x7F) << shift, at + 1
            if data[at - 1] < 0x80:
                return value
        raise LookupError

    while at < len(data):
        number, form = divmod(integer(), 8)
        if form == 0:
            yield number, integer()
            continue
        size = integer() if form == 2 else _FIXED_SIZES[form]
        if (at := at + size) > len(data):
            raise LookupError
        yield number, data[at - size : at]
