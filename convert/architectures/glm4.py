"""GLM-4, with a norm on both sides of each layer, and GLM-4.5 to 4.7, with DeepSeek-V3's experts."""

from typing import Any

from jaxir.convert.architectures import decoder, deepseek_source, feed_forward, nodes, rope
from jaxir.convert.architectures.config import Config, Source, decoder_keys
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import Json
from jaxir.convert.architectures.rope_config import rope_keys


def build(keys: Keys) -> Json:
    """In the files of its multimodal relatives, whose RoPE has sections, the converter changes the pairs."""
    sections = keys.array("rope.dimension_sections")
    pairing = "neox" if len(sections) > 1 and min(sections[:2]) > 0 else "interleaved"
    attention = decoder.self_attention(keys, [rope.rotation(keys, pairing, **rope.scaling(keys))])
    layers = decoder.with_post_norms(keys, attention, feed_forward.joined(keys))
    return decoder.document(keys, nodes.kv_slot(keys), *layers)


def build_moe(keys: Keys) -> Json:
    attention = decoder.self_attention(keys, [rope.rotation(keys, "neox", **rope.scaling(keys))])
    mixture = feed_forward.dense_then_experts(keys, usual_gating=feed_forward.SIGMOID)
    block = decoder.residual_block(keys, attention, mixture, second_norm="post_attention_norm")
    return nodes.document(keys, [nodes.embedding()], [nodes.kv_slot(keys)], block, nodes.rms_head(keys))


def _keys(config: Config) -> dict[str, Any]:
    config.require("hidden_act", "silu")
    return decoder_keys(config) | rope_keys(config, partial=True)


def _moe_keys(config: Config) -> dict[str, Any]:
    return _keys(config) | deepseek_source.mixture_keys(config) | deepseek_source.sigmoid_keys(config)


_DEFAULTS = {"partial_rotary_factor": 0.5, "max_position_embeddings": 131072}
SOURCE = Source(
    "glm4", _keys, defaults=_DEFAULTS | {"head_dim": 128, "num_key_value_heads": 2, "rms_norm_eps": 1.5625e-7}
)
MOE_SOURCE = Source(
    "glm4_moe",
    _moe_keys,
    prepare=deepseek_source.without_draft_layers,
    defaults=_DEFAULTS
    | {
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
)
