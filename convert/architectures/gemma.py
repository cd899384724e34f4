"""What the Gemmas share: norms on both sides of each layer, and local layers among the global ones."""

import math
from typing import Any

import numpy as np

from jaxir.convert.architectures import decoder, feed_forward, nodes, rope, windows
from jaxir.convert.architectures.config import Config, decoder_keys
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import Json, node, projection
from jaxir.convert.architectures.rope_config import rope_keys
from jaxir.convert.architectures.weights import mapped
from jaxir.convert.checkpoint import Tensor

GELU = node("gelu", "g", "g", approx="tanh")
DEFAULTS = {
    "head_dim": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}


def one_rotation(keys: Keys, **scaling: Any) -> Json:
    """For a model whose local and global layers turn alike."""
    rotation = rope.rotation(keys, "neox", **rope.scaling(keys, **scaling))
    if keys.extra.number("rope.freq_base_swa", rotation["theta"]) != rotation["theta"]:
        raise keys.unsupported("a rope.freq_base_swa unlike its rope.freq_base")
    return rotation


def attention(keys: Keys, local: list[bool], window: int, layers_of_27b: int, **more: Any) -> Json:
    """Files do not hold the scale. It goes by the head size, except in the 27B models."""
    size = keys.width / keys.heads if keys.layers == layers_of_27b else keys.head_dim
    scale = keys.extra.number("attention.scale", 0) or 1 / math.sqrt(size)
    return nodes.attention(
        keys, nodes.per_layer(window if each else 0 for each in local), scale=scale, **more
    )


def document(keys: Keys, positions: list[Json], attend: Json, logit_cap: float) -> Json:
    mixing = [*nodes.qkv(keys), *positions, attend, projection(keys, "a", "attn_output", "o")]
    block = decoder.residual_block(
        keys, *decoder.with_post_norms(keys, mixing, feed_forward.gated(keys, GELU))
    )
    slot = nodes.kv_slot(keys, attend["window"])
    return nodes.document(keys, embedding(keys), [slot], block, head(keys, logit_cap))


def embedding(keys: Keys) -> list[Json]:
    return [nodes.embedding(), node("affine", "x", "x", scale=math.sqrt(keys.width), shift=0)]


def head(keys: Keys, cap: float) -> list[Json]:
    if not cap:
        return nodes.rms_head(keys)
    shortest = float(str(np.float32(cap)))
    return [
        *nodes.rms_head(keys, "z"),
        node("expr", "z", "logits", expr=f"tanh(x / {shortest}) * {shortest}"),
    ]


def metadata(config: Config, period: int) -> dict[str, Any]:
    config.require("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    config.require("use_bidirectional_attention", False)
    pattern: Any = config.count("sliding_window_pattern", period)
    if config.has("layer_types"):
        pattern = np.array([kind == "sliding_attention" for kind in config.texts("layer_types")])
    return {
        **decoder_keys(config),
        **rope_keys(config),
        windows.PATTERN: pattern,
        "attention.sliding_window": config.count("sliding_window"),
        "attention.scale": np.float32(1 / math.sqrt(config.count("query_pre_attn_scalar"))),
    }


def convert(config: Config, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Gemma's norms multiply by 1 + w, and GGUF stores that sum."""
    return {name: mapped(tensor, lambda w: 1 + w) if name.endswith("norm.weight") else tensor}
