"""A multi-token prediction (MTP) layer as a document: one block of its model's kind, between other ends.

It reads a token and the model's final hidden state at the position before, and predicts the next token.
"""

from dataclasses import replace

import numpy as np

from jaxir.convert.architectures import build_document, nodes
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import Json, linear, node, rms_norm
from jaxir.convert.architectures.qwen35 import RECURRENT
from jaxir.convert.checkpoint import Checkpoint

ARCHITECTURES = ("qwen35", "qwen35moe", "qwen3next", "glm4moe", "deepseek2")
OWN = "blk.0.nextn."


def build(layer: Checkpoint) -> Json:
    """`layer` has the model's metadata and outer tensors, and the MTP layer's as those of block 0."""
    keys = Keys(layer, layer.metadata["general.architecture"], strict=False)
    dense = 0 if keys.has("blk.0.ffn_gate_inp.weight") else keys.layers
    # The model's own builder gives the block, once all layers are declared to be of this one's kind.
    like_it = {RECURRENT: np.zeros(keys.layers, bool), "leading_dense_block_count": np.uint32(dense)}
    metadata = {**layer.metadata, **{f"{keys.architecture}.{key}": value for key, value in like_it.items()}}
    model = build_document(replace(layer, metadata=metadata))

    def own_or(own: str, shared: str) -> str:
        return OWN + own if keys.has(f"{OWN}{own}.weight") else shared

    embed = [
        node("embedding", "tokens", "e", weight=own_or("embed_tokens", "token_embd") + ".weight"),
        rms_norm(keys, "e", OWN + "enorm", "e"),
        node("previous_hidden", "pos", "h"),
        rms_norm(keys, "h", OWN + "hnorm", "h"),
        node("concat", "e h", "eh"),
        linear("eh", OWN + "eh_proj", "x"),
    ]
    has_head = keys.has(OWN + "shared_head_head.weight")
    head = [
        rms_norm(keys, "x", own_or("shared_head_norm", "output_norm"), "h"),
        linear("h", OWN + "shared_head_head", "logits") if has_head else nodes.output(keys),
    ]
    return model | {
        "family_hint": f"{keys.architecture} mtp",
        "model": model["model"] | {"n_layers": 1},
        "embed": {"nodes": embed},
        "block": model["block"] | {"repeat": 1},
        "head": {"nodes": head},
    }
