"""Reads Granite's folders. As with llama.cpp's converter, only one with Mamba-2 layers is a hybrid."""

from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np

from jaxir.convert.architectures import hybrid, llama, mamba2
from jaxir.convert.architectures.config import Config, expert_keys
from jaxir.convert.architectures.granite import TURNS
from jaxir.convert.architectures.weights import rearranged, renamed
from jaxir.convert.checkpoint import Tensor
from jaxir.errors import JaxirError

_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_KINDS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*"}
_LAYER = r"(?:model\.)?layers\.([0-9]+)\."
_EXPERTS = _LAYER + r"block_sparse_moe\."


def _keys(config: Config) -> dict[str, Any]:
    if zeros := [name for name in _MULTIPLIERS.values() if not config.number(name, 1)]:
        raise JaxirError(f"{zeros[0]} is 0 in {config.path}, which is not supported")
    return llama.metadata(config) | {key: config.number(name, 1) for key, name in _MULTIPLIERS.items()}


def _moe_keys(config: Config) -> dict[str, Any]:
    shared = config.count("shared_intermediate_size", 0, least=0)
    if not _has_experts(config):
        return _keys(config) | {"feed_forward_length": shared}
    return (
        _keys(config)
        | expert_keys(config, "num_local_experts")
        | {"expert_shared_feed_forward_length": shared}
    )


def _hybrid_keys(config: Config) -> dict[str, Any]:
    keys = _moe_keys(config)
    width = int(config.count("mamba_expand", 2)) * int(keys["embedding_length"])
    keys |= mamba2.metadata(config, int(config.count("mamba_n_heads")), width) | {
        TURNS: np.bool_(_turns(config))
    }
    if "M" in (kinds := _kinds(config)):
        keys["attention.head_count_kv"] = hybrid.only_for("*", kinds, keys["attention.head_count_kv"])
    return keys


def _architecture(config: Config) -> str:
    """llama.cpp's granitemoe always has RoPE, and its granite runs experts too."""
    if "M" in _kinds(config):
        return "granitehybrid"
    return "granitemoe" if _has_experts(config) and _turns(config) else "granite"


def _kinds(config: Config) -> list[str]:
    setting = "layers_block_type" if config.has("layers_block_type") else "layer_types"
    count = hybrid.layer_count(config)
    return hybrid.layer_kinds(config, setting, _KINDS, count) if config.has(setting) else ["M"] * count


def _has_experts(config: Config) -> bool:
    return bool(config.count("num_local_experts", 0, least=0))


def _turns(config: Config) -> bool:
    config.require("position_embedding_type", "rope", "nope")
    return config.text("position_embedding_type", "nope") == "rope"


def _prepare(config: Config, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Without experts, the shared one is an ordinary feed-forward layer."""
    shared = "_shexp" if _has_experts(config) else ""
    names = {
        _EXPERTS + r"router\.(?:layer\.)?weight": r"blk.\1.ffn_gate_inp.weight",
        _EXPERTS + r"(?:input_linear\.weight|experts\.gate_up_proj)": r"blk.\1.ffn_gate_up_exps.weight",
        _EXPERTS + r"(?:output_linear\.weight|experts\.down_proj)": r"blk.\1.ffn_down_exps.weight",
        _LAYER + r"shared_mlp\.input_linear\.weight": rf"blk.\1.ffn_gate_up{shared}.weight",
        _LAYER + r"shared_mlp\.output_linear\.weight": rf"blk.\1.ffn_down{shared}.weight",
    }
    return renamed(tensors, names)


def _convert(config: Config, name: str, tensor: Tensor) -> dict[str, Tensor]:
    if ".attn_" in name:
        return llama.SOURCE.convert(config, name, tensor)
    if ".ffn_gate_up" not in name or len(tensor.shape) < 2:
        return mamba2.convert(config, name, tensor)
    half = tensor.shape[-2] // 2
    halves = {"gate": np.s_[..., :half, :], "up": np.s_[..., half:, :]}
    return {name.replace("gate_up", part): rearranged(tensor, itemgetter(at)) for part, at in halves.items()}


_MOE = replace(
    llama.SOURCE,
    model_type="granitemoe",
    keys=_moe_keys,
    convert=_convert,
    prepare=_prepare,
    defaults={"num_local_experts": 8, "num_experts_per_tok": 2},
)
_HYBRID_DEFAULTS = {
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
}

SOURCE = replace(llama.SOURCE, model_type="granite", keys=_keys)
MOE_SOURCES = (_MOE, replace(_MOE, model_type="granitemoeshared"))
HYBRID_SOURCE = replace(
    _MOE,
    model_type="granitemoehybrid",
    keys=_hybrid_keys,
    defaults={**_MOE.defaults, **_HYBRID_DEFAULTS},
    architecture=_architecture,
)
