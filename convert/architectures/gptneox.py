"""GPT-NeoX and Pythia: GPT-2's layers with partial rotary positions, often side by side."""

from typing import Any

import numpy as np

from jaxir.convert.architectures import gpt2, nodes
from jaxir.convert.architectures.config import Config, Source, Transform, transformer_keys, unchanged
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import Json, layer_norm, linear, node


def build(keys: Keys) -> Json:
    block = gpt2.attention(keys, nodes.rope(keys, "neox", **nodes.rope_scaling(keys)))
    feed_forward, add_attention = gpt2.feed_forward(keys, "none"), node("add", "x o", "x")
    if keys.flag("use_parallel_residual", True):
        block += [*feed_forward, node("add", "f x", "x"), add_attention]
    else:
        block += [add_attention, *feed_forward, node("add", "x f", "x")]
    head = [layer_norm(keys, "x", "output_norm", "h"), linear("h", "output", "logits")]
    return nodes.document(keys, [nodes.embedding()], [nodes.kv_slot(keys)], block, head)


def _keys(config: Config) -> dict[str, Any]:
    config.require("hidden_act", "gelu")
    config.rope.require("rope_type", "default")
    head_dim = config.count("hidden_size") // config.count("num_attention_heads")
    share = config.rope.number("partial_rotary_factor", float(config.number("rotary_pct", 0.25)))
    return transformer_keys(config) | {
        "attention.layer_norm_epsilon": config.number("layer_norm_eps", 1e-5),
        "rope.dimension_count": np.uint32(np.float32(head_dim) * share),
        "rope.freq_base": config.rope.number("rope_theta", float(config.number("rotary_emb_base", 10000))),
        "use_parallel_residual": config.flag("use_parallel_residual", True),
    }


def _transform(config: Config, name: str) -> Transform:
    """transformers keeps each head's q, k and v together; GGUF has all of q, then k, then v."""
    if ".attn_qkv." not in name:
        return unchanged
    heads = int(config.count("num_attention_heads"))
    return lambda w: w.reshape(heads, 3, -1, *w.shape[1:]).swapaxes(0, 1).reshape(w.shape)


SOURCE = Source("gpt_neox", _keys, _transform)
