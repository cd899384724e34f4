"""What a result depends on besides its request, so that stored results are reused only where they hold."""

import hashlib
from typing import Any

import numpy as np

from jaxir.api.llm import LLM
from jaxir.text.lexicon import Lexicon
from jaxir.text.vocabulary import PREFIX, SUPPRESSED_KEY, Kind


def model_digest(llm: LLM) -> str:
    """Of the graph, the weights with any default adapter, the tokenizer and the chat template."""
    return _digest(llm._weights.fingerprints()[0], llm.model.lexicon._identity)


def former_digests(llm: LLM) -> list[str]:
    """What a job may know the model by, if it began when the model's folder converted to something else."""
    (own, *others), lexicon = llm._weights.fingerprints(), llm.model.lexicon
    replaced = map(_digest, others, (identity for _, identity in lexicon.replaced))
    return [_digest(own, _first_converted(lexicon)._identity), *replaced]


def _first_converted(lexicon: Lexicon) -> Lexicon:
    """The first converter suppressed no tokens, and typed Gemma's runs of spaces as added ones."""
    metadata = {key: value for key, value in lexicon._metadata.items() if key != SUPPRESSED_KEY}
    tokens, kinds = (metadata.get(PREFIX + key) for key in ("tokens", "token_type"))
    if isinstance(tokens, list) and isinstance(kinds, np.ndarray) and kinds.shape == (len(tokens),):
        is_run = [len(token) > 1 and not token.strip("▁") for token in map(str, tokens)]
        metadata[PREFIX + "token_type"] = np.where(is_run, Kind.USER_DEFINED, kinds).astype(kinds.dtype)
    return Lexicon(metadata, lexicon._size)


def _digest(fingerprint: str, lexicon: bytes) -> str:
    return hashlib.sha256(fingerprint.encode() + lexicon).hexdigest()


def arithmetic(llm: LLM) -> dict[str, Any]:
    return {"ctx": llm.ctx, "activations": llm.model.backend.activations, "kv_format": llm.model.kv_format}
