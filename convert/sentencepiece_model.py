"""Reads SentencePiece's tokenizer.model."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxir.errors import JaxirError
from jaxir.text.vocabulary import PREFIX, Kind

MAX_BYTES = 64 * 2**20


def read_sentencepiece(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """As `hf_tokenizer_files.describe` gives it."""
    model = _read_model(path)
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    changes_text = normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces
    if trainer.model_type != trainer.BPE or changes_text:
        raise JaxirError(f"{path.name} is supported only if it is BPE and leaves text as it is")
    adds_space = normalizer.add_dummy_prefix and settings.get("add_prefix_space") is not False
    scheme = "never" if not adds_space else "always" if settings.get("legacy", True) else "first"
    texts = [piece.piece for piece in model.pieces]
    kinds = [Kind(piece.type) for piece in model.pieces]  # GGUF took its numbers from SentencePiece
    return {
        "model": {"vocab": {text: n for n, text in enumerate(texts)}, "byte_fallback": Kind.BYTE in kinds},
        "added_tokens": [
            {"id": token, "content": texts[token], "special": kind != Kind.USER_DEFINED}
            for token, kind in enumerate(kinds)
            if kind in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
        ],
        "scores": [piece.score for piece in model.pieces],
        "gguf": {
            PREFIX + "model": "llama",
            PREFIX + "pre": "default",
            PREFIX + "add_space_prefix": np.bool_(adds_space),
            PREFIX + "metaspace.prepend_scheme": scheme,
            PREFIX + "add_bos_token": np.bool_(settings.get("add_bos_token") is not False),
        },
    }


def _read_model(path: Path) -> Any:
    """The file's `ModelProto`. Few models need these imports, so the others do not wait for them."""
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    damaged = JaxirError(f"{path.name} is not a whole SentencePiece model")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise JaxirError(f"{path.name} is past the limit of {MAX_BYTES:,} bytes")
        model = ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise JaxirError(f"cannot read {path.name}: {error.strerror}") from None
    except DecodeError:
        raise damaged from None
    # A file that was cut between two fields still parses, and a piece that is not UTF-8 comes as bytes.
    is_whole = model.HasField("trainer_spec") and model.HasField("normalizer_spec")
    if not is_whole or not all(piece.piece and isinstance(piece.piece, str) for piece in model.pieces):
        raise damaged
    return model
