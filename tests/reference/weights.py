"""Seeded weights and GGUF metadata that turn a document into a model."""

import numpy as np

from tests.reference.nodes import state_weight, stored_layers
from tests.reference.shapes import STATE_TOKENS, tensors

MARKERS = {"unk": "<unk>", "eot": "<|endoftext|>", "user": "<|user|>", "assistant": "<|assistant|>"}


def random_weights(document, seed):
    """Float32 tensors in NumPy's shapes, scaled to keep every value near 1. A tied head is left out."""
    rng = np.random.default_rng(seed)
    return {
        name: (_draw(rng, role, shape) - offset).astype(np.float32)
        for name, (role, shape, offset) in tensors(document).items()
    }


def _draw(rng, role, shape):
    match role:
        case "matrix":
            return rng.normal(0, shape[-1] ** -0.5, shape)
        case "embedding":  # Small enough to serve as a tied head too.
            return rng.normal(0, 2 * shape[-1] ** -0.5, shape)
        case "table":
            return rng.normal(0, 0.7, shape)
        case "bias":
            return rng.normal(0, 0.15, shape)
        case "gain":
            return rng.uniform(0.6, 1.2, shape)
        case "factors":
            return rng.uniform(1, 4, shape)
        case "rate":
            return -rng.uniform(0.2, 1.5, shape)
        case "contraction":  # Shrinks a state, whether it multiplies it elementwise or as a matrix.
            values = rng.uniform(0.4, 0.9, shape) * rng.choice([-1, 1], shape)
            if len(shape) == 1:
                return values
            return 0.9 * values / np.linalg.norm(values.reshape(-1, shape[-1]), 2)


def metadata(document):
    """The GGUF keys that rules 27 and 28 ask of a file with this document and `random_weights`."""
    keys = {
        "general.architecture": "paperkiln",
        "paperkiln.block_count": np.uint32(max(stored_layers(document)) + 1),
    }
    if state_weight(document):
        tokens = [f"t{token}" for token in range(document["model"]["vocab"])]
        for role, token in document["tokenizer"]["specials"].items():
            tokens[token] = MARKERS.get(role, tokens[token])
        keys |= {"paperkiln.state_tokens.k": np.uint32(STATE_TOKENS), "tokenizer.ggml.tokens": tokens}
    return keys
