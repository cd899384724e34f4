"""What a result depends on besides its request, so that stored results are reused only where they hold."""

import hashlib
from typing import Any

from jaxir.api.llm import LLM


def model_digest(llm: LLM) -> str:
    """Of the graph, the weights, the tokenizer and the chat template, wherever their file is."""
    return model_digests(llm)[0]


def model_digests(llm: LLM) -> list[str]:
    """Its own, and then those of the conversions that its file replaced."""
    lexicons = [llm.model.lexicon._identity, *(identity for _, identity in llm.model.lexicon.replaced)]
    pairs = zip(llm._fingerprints(), lexicons, strict=True)
    return [hashlib.sha256(fingerprint.encode() + lexicon).hexdigest() for fingerprint, lexicon in pairs]


def arithmetic(llm: LLM) -> dict[str, Any]:
    return {"ctx": llm.ctx, "activations": llm.model.backend.activations, "kv_format": llm.model.kv_format}
