"""GPT-NeoX and Pythia: GPT-2's layers with partial rotary positions, often side by side."""

from typing import Any

import numpy as np

from jaxir.convert.architectures import gpt2, nodes, rope
from jaxir.convert.architectures.config import Config, Source, transformer_keys
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import Json, layer_norm, linear, node
from jaxir.convert.architectures.rope_config import rope_keys
from jaxir.convert.architectures.weights import rearranged
from jaxir.convert.checkpoint import Tensor


def build(keys: Keys) -> Json:
    block = gpt2.attention(keys, rope.rotation(keys, "neox", **rope.scaling(keys)))
    feed_forward, add_attention = gpt2.feed_forward(keys, "none"), node("add", "x o", "x")
    if keys.flag("use_parallel_residual", True):
        block += [*feed_forward, node("add", "f x", "x"), add_attention]
    else:
        block += [add_attention, *feed_forward, node("add", "x f", "x")]
    head = [layer_norm(keys, "x", "output_norm", "h"), linear("h", "output", "logits")]
    return nodes.document(keys, [nodes.embedding()], [nodes.kv_slot(keys)], block, head)


def _keys(config: Config) -> dict[str, Any]:
    config.require("hidden_act", "gelu")
    config.require("attention_bias", True)
    older_names = {
        "partial_rotary_factor": float(config.number("rotary_pct", 0.25)),
        "rope_theta": float(config.number("rotary_emb_base", 10000)),
    }
    return {
        **transformer_keys(config),
        **rope_keys(config.with_defaults(older_names), partial=True),
        "attention.layer_norm_epsilon": config.number("layer_norm_eps", 1e-5),
        "use_parallel_residual": config.flag("use_parallel_residual", True),
    }


def _convert(config: Config, name: str, tensor: Tensor) -> dict[str, Tensor]:
    if name == "token_embd.weight" and config.flag("tie_word_embeddings", False):
        return {name: tensor, "output.weight": tensor}  # this graph never ties them itself
    if ".attn_qkv." not in name:
        return {name: tensor}
    return {name: rearranged(tensor, lambda w: _regrouped(w, int(config.count("num_attention_heads"))))}


def order(keys: Keys, kind: str, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return _regrouped(rows, keys.heads) if kind == "attn_qkv" else rows, columns


def _regrouped(w: np.ndarray, heads: int) -> np.ndarray:
    """transformers keeps each head's q, k and v together; GGUF has all of q, then k, then v."""
    return w.reshape(heads, 3, -1, *w.shape[1:]).swapaxes(0, 1).reshape(w.shape)


SOURCE = Source("gpt_neox", _keys, _convert)
