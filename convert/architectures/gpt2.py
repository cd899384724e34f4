"""GPT-2."""

from typing import Any

import numpy as np

from jaxir.convert.architectures import nodes
from jaxir.convert.architectures.config import Config, Source
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json, layer_norm, linear, node
from jaxir.convert.architectures.weights import rearranged
from jaxir.convert.checkpoint import Tensor


def build(keys: Keys) -> Json:
    embed = [nodes.embedding(), node("pos_embedding", "x pos", "x", weight="position_embd.weight")]
    block = [*attention(keys), node("add", "x o", "x"), *feed_forward(keys, "tanh"), node("add", "x f", "x")]
    head = [layer_norm(keys, "x", "output_norm", "h"), nodes.output(keys)]
    return nodes.document(keys, embed, [nodes.kv_slot(keys)], block, head)


def attention(keys: Keys, *positions: Json) -> list[Json]:
    return [
        layer_norm(keys, "x", BLOCK + "attn_norm", "h"),
        linear("h", BLOCK + "attn_qkv", "qkv", bias=True),
        nodes.split_qkv(keys),
        *positions,
        nodes.attention(keys),
        linear("a", BLOCK + "attn_output", "o", bias=True),
    ]


def feed_forward(keys: Keys, approx: str) -> list[Json]:
    return [
        layer_norm(keys, "x", BLOCK + "ffn_norm", "h2"),
        linear("h2", BLOCK + "ffn_up", "u", bias=True),
        node("gelu", "u", "u", approx=approx),
        linear("u", BLOCK + "ffn_down", "f", bias=True),
    ]


def _keys(config: Config) -> dict[str, Any]:
    config.require("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    return {
        "block_count": config.count("n_layer"),
        "context_length": config.count("n_positions"),
        "embedding_length": config.count("n_embd"),
        "feed_forward_length": config.count("n_inner", 4 * int(config.count("n_embd"))),
        "attention.head_count": config.count("n_head"),
        "attention.layer_norm_epsilon": config.number("layer_norm_epsilon", 1e-5),
    }


def _convert(config: Config, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Its blocks' matrices are stored as [in, out]."""
    return {name: rearranged(tensor, np.transpose) if name.startswith("blk.") else tensor}


SOURCE = Source("gpt2", _keys, _convert)
