"""What a result depends on besides its request, so that stored results are reused only where they hold."""

import hashlib
from typing import Any

from jaxir.api.llm import LLM


def model_digest(llm: LLM) -> str:
    """Of the graph, the weights, the tokenizer and the chat template, wherever their file is."""
    return hashlib.sha256(llm._fingerprint().encode() + llm.model.lexicon._identity).hexdigest()


def arithmetic(llm: LLM) -> dict[str, Any]:
    return {"ctx": llm.ctx, "activations": llm.model.backend.activations, "kv_format": llm.model.kv_format}
