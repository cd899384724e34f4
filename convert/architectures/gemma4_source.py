"""Reads the text model of a Gemma 4 folder."""

import re
from typing import Any

import numpy as np

from jaxir.convert.architectures import gemma, windows
from jaxir.convert.architectures.config import Config, Source, decoder_keys, head_dim
from jaxir.convert.architectures.gemma4 import PERIOD
from jaxir.convert.architectures.rope_config import rope_keys
from jaxir.convert.checkpoint import Tensor
from jaxir.errors import JaxirError
from jaxir.ir.limits import MAX_LAYERS, check_limit

_IN_LAYER = re.compile(r".*\blayers\.([0-9]{1,9})\.(.*)")
_NAMES = {  # those that gguf's table lacks, or gives without their ending
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
}
_STILL = 1e30  # a frequency factor that keeps a pair from turning


def _keys(config: Config) -> dict[str, Any]:
    config.require("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    config.require("use_bidirectional_attention", "vision")
    local, far = _local_layers(config), _global_layers(config)
    keys = decoder_keys(far) | _rope_keys(config, far)
    kv_heads = [(config if each else far).count("num_key_value_heads") for each in local]
    keys |= {
        windows.PATTERN: np.array(local),
        "attention.head_count_kv": np.array(kv_heads),
        "attention.key_length_swa": head_dim(config),
        "attention.value_length_swa": head_dim(config),
        "attention.sliding_window": config.count("sliding_window"),
        "attention.shared_kv_layers": (shared := config.count("num_kv_shared_layers", 0, least=0)),
        "embedding_length_per_layer_input": config.count("hidden_size_per_layer_input", 0, least=0),
        "final_logit_softcapping": config.number("final_logit_softcapping", 0),
    }
    if config.flag("use_double_wide_mlp", False):
        doubled = np.arange(len(local))[::-1] < shared
        keys["feed_forward_length"] = (keys["feed_forward_length"] * (1 + doubled)).astype(np.uint32)
    if config.flag("enable_moe_block", False):
        width = "moe_intermediate_size" if config.has("moe_intermediate_size") else "expert_intermediate_size"
        keys |= {
            "expert_count": config.count("num_experts"),
            "expert_used_count": config.count("top_k_experts"),
            "expert_feed_forward_length": config.count(width),
        }
    return keys


def _local_layers(config: Config) -> list[bool]:
    """The last layer is global, whatever the configuration says."""
    check_limit("num_hidden_layers", layers := int(config.count("num_hidden_layers")), MAX_LAYERS)
    if not config.has("layer_types"):
        return [(i + 1) % PERIOD != 0 for i in range(layers - 1)] + [False]
    return [kind == "sliding_attention" for kind in config.texts("layer_types")[:-1]] + [False]


def _global_layers(config: Config) -> Config:
    """The settings as the global layers see them, which transformers has stored in two ways."""
    if not config.has("per_layer_config"):
        own: dict[str, Any] = {"head_dim": int(config.count("global_head_dim", 512))}
        if config.flag("attention_k_eq_v", False) and config.has("num_global_key_value_heads"):
            own["num_key_value_heads"] = int(config.count("num_global_key_value_heads"))
        return config.replacing(own)
    by_layer = config.section("per_layer_config")
    if not (names := list(by_layer.values)):
        return config
    layers = {i for i, is_local in enumerate(_local_layers(config)) if not is_local}
    first = by_layer.section(names[0]).values
    if {int(n) for n in names if n.isdecimal()} != layers or any(
        by_layer.section(name).values != first for name in names
    ):
        raise JaxirError(
            f"per_layer_config in {config.path} must treat the global layers alike, and no other"
        )
    return config.replacing(first)


def _rope_keys(config: Config, far: Config) -> dict[str, Any]:
    near = config.section("rope_parameters").section("sliding_attention")
    near.require("rope_type", "default")
    if far.rope.text("rope_type") == "proportional":  # the rest of it is in the frequency factors
        linear = {"rope_type": "linear" if far.rope.has("factor") else "default", "partial_rotary_factor": 1}
        far = far.replacing({"rope_parameters": {**far.rope.values, **linear}, "rope_scaling": None})
    return rope_keys(far) | {
        "rope.dimension_count_swa": head_dim(config),
        "rope.freq_base_swa": near.number("rope_theta", 10000),
    }


def _frequency_factors(config: Config) -> dict[str, np.ndarray]:
    """Proportional RoPE spaces the frequencies over the whole head, and turns only the fastest pairs."""
    far = _global_layers(config)
    if far.rope.text("rope_type") == "yarn":
        return {}
    size, share = head_dim(far), far.rope.number("partial_rotary_factor", 1)
    return {"rope_freqs.weight": np.where(np.arange(size // 2) < np.float32(size) * share // 2, 1, _STILL)}


def _prepare(config: Config, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    def renamed(name: str) -> str:
        found = _IN_LAYER.fullmatch(name)
        return f"blk.{found[1]}.{_NAMES[found[2]]}" if found and found[2] in _NAMES else name

    return {renamed(name): tensor for name, tensor in tensors.items()}


_DEFAULTS = gemma.DEFAULTS | {
    "vocab_size": 262144,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    },
}
_OWN_DEFAULTS = {
    "gemma4": {"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256},
    "gemma4_unified": {"max_position_embeddings": 262144, "sliding_window": 1024},
}
SOURCES = tuple(
    Source(name + ending, _keys, computed=_frequency_factors, defaults=_DEFAULTS | own, prepare=_prepare)
    for name, own in _OWN_DEFAULTS.items()
    for ending in ("", "_text")
)
