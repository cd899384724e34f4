"""Reads the folders of DeepSeek-V2 and V3 as the architecture deepseek2."""

import re
from typing import Any

import numpy as np

from jaxir.convert.architectures import deepseek_layout
from jaxir.convert.architectures.config import Config, Source, expert_keys, transformer_keys
from jaxir.convert.architectures.feed_forward import SIGMOID, SOFTMAX
from jaxir.convert.architectures.rope_config import rope_keys
from jaxir.convert.checkpoint import Tensor

_LAYER = re.compile(r"model\.layers\.([0-9]{1,9})\.")


def _keys(config: Config) -> dict[str, Any]:
    config.require("hidden_act", "silu")
    config.require("moe_layer_freq", 1)
    config.require("rope_interleave", True)
    rank, turned = config.count("kv_lora_rank"), config.count("qk_rope_head_dim")
    keys = {
        **transformer_keys(config),
        **mixture_keys(config),
        **rope_keys(config),
        "vocab_size": config.count("vocab_size"),
        "attention.head_count_kv": np.uint32(1),
        "attention.key_length": rank + turned,
        "attention.value_length": rank,
        "attention.key_length_mla": config.count("qk_nope_head_dim") + turned,
        "attention.value_length_mla": config.count("v_head_dim"),
        "attention.kv_lora_rank": rank,
        "attention.q_lora_rank": config.count("q_lora_rank", 0, least=0),  # llama.cpp wants it even if 0
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
        "rope.dimension_count": turned,
    }
    if config.rope.has("mscale_all_dim"):
        keys["rope.scaling.yarn_log_multiplier"] = np.float32(
            0.1 * float(config.rope.number("mscale_all_dim"))
        )
    return keys


def _v2_keys(config: Config) -> dict[str, Any]:
    """Its group_limited_greedy ranks a group by its best expert, where the IR adds the best two."""
    config.require("topk_method", "greedy")
    config.require("scoring_func", "softmax")
    config.require("norm_topk_prob", False)
    return _keys(config) | {"expert_gating_func": np.uint32(SOFTMAX)}


def _v3_keys(config: Config) -> dict[str, Any]:
    return _keys(config) | sigmoid_keys(config)


def mixture_keys(config: Config) -> dict[str, Any]:
    return {
        **expert_keys(config, "n_routed_experts", "num_local_experts"),
        "leading_dense_block_count": config.count("first_k_dense_replace", 0, least=0),
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
        "expert_shared_count": config.count("n_shared_experts", 0, least=0),
        "expert_weights_scale": config.number("routed_scaling_factor", 1),
        "expert_weights_norm": config.flag("norm_topk_prob", False),
    }


def sigmoid_keys(config: Config) -> dict[str, Any]:
    """The routing of V3."""
    config.require("topk_method", "noaux_tc")
    config.require("scoring_func", "sigmoid")
    return {
        "expert_gating_func": np.uint32(SIGMOID),
        "expert_group_count": config.count("n_group", 1),
        "expert_group_used_count": config.count("topk_group", 1),
    }


def without_draft_layers(config: Config, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """They follow the model's own layers, and go on with their numbers."""
    layers = config.count("num_hidden_layers")
    return {name: t for name, t in tensors.items() if not (at := _LAYER.match(name)) or int(at[1]) < layers}


def _convert(config: Config, name: str, tensor: Tensor) -> dict[str, Tensor]:
    if not name.endswith(deepseek_layout.JOINED):
        return {name: tensor}
    sizes = ("num_attention_heads", "qk_nope_head_dim", "v_head_dim", "kv_lora_rank")
    return deepseek_layout.split(name, tensor, *(int(config.count(each)) for each in sizes))


_V3_DEFAULTS = {
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
SOURCES = (
    Source("deepseek_v2", _v2_keys, _convert, prepare=without_draft_layers),
    Source("deepseek_v3", _v3_keys, _convert, prepare=without_draft_layers, defaults=_V3_DEFAULTS),
)
