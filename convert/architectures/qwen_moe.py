"""Qwen2 and Qwen3 with mixtures of experts."""

from typing import Any

from jaxir.convert.architectures import decoder, feed_forward, qwen
from jaxir.convert.architectures.config import Config, Source, expert_keys
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json, node, projection


def build_qwen2(keys: Keys) -> Json:
    mixture = [feed_forward.experts(keys, keys.extra.flag("expert_weights_norm", False))]
    if keys.has(BLOCK + "ffn_gate_inp_shexp.weight"):
        mixture += feed_forward.shared_expert(
            keys,
            projection(keys, "h2", "ffn_gate_inp_shexp", "sgate"),
            node("sigmoid", "sgate", "sgate"),
            node("mul_col", "sf sgate", "sf"),
        )
    return decoder.llama_like(keys, "neox", mixture)


def build_qwen3(keys: Keys) -> Json:
    mixture = feed_forward.experts(keys, keys.extra.flag("expert_weights_norm", True))
    return decoder.llama_like(keys, "neox", [mixture])


def _keys(config: Config) -> dict[str, Any]:
    config.require("decoder_sparse_step", 1)
    config.require("mlp_only_layers", [])
    return {
        **qwen.metadata(config),
        **expert_keys(config, "num_experts", "num_local_experts"),
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
        "expert_weights_norm": config.flag("norm_topk_prob", False),
    }


def _qwen2_keys(config: Config) -> dict[str, Any]:
    shared = config.count("shared_expert_intermediate_size")
    return _keys(config) | {"expert_shared_feed_forward_length": shared}


QWEN2 = Source("qwen2_moe", _qwen2_keys)
QWEN3 = Source("qwen3_moe", _keys)
