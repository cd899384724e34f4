"""Reads Nemotron-H's folders, under the names of its authors' code or of transformers."""

from typing import Any

from jaxir.convert.architectures import hybrid, llama, mamba2
from jaxir.convert.architectures.config import Config, Source, decoder_keys, expert_keys
from jaxir.convert.architectures.weights import renamed
from jaxir.convert.checkpoint import Tensor

_KINDS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}
_PATTERN = "hybrid_override_pattern"
_OWN_NAMES = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_d_state": "ssm_state_size",
    "mamba_conv_bias": "use_conv_bias",
}
_LAYER = r"(?:backbone|model)\.layers\.([0-9]+)\."
_NAMES = {
    _LAYER + r"mixer\.experts\.(up|down)_proj": r"blk.\1.ffn_\2_exps.weight",
    _LAYER + r"mixer\.(experts\..*)": r"model.layers.\1.mlp.\2",
    r"model\.(.*)": r"backbone.\1",
}
_DEFAULTS = {
    "max_position_embeddings": 4096,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "intermediate_size": 21504,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "tie_word_embeddings": False,
}


def _keys(config: Config) -> dict[str, Any]:
    config.require("mlp_hidden_act", "relu2")
    config.require("mamba_hidden_act", "silu")
    config.require("sliding_window", None)
    config.require("block_configs", None)
    kinds, heads = _kinds(config), int(config.count("mamba_num_heads"))
    eps = config.number("layer_norm_epsilon", 1e-5)
    keys = {
        **decoder_keys(config.replacing({"num_hidden_layers": len(kinds)})),
        **mamba2.metadata(_as_granite(config), heads, heads * int(config.count("mamba_head_dim"))),
        "attention.layer_norm_epsilon": eps,
        "attention.layer_norm_rms_epsilon": eps,
    }
    keys["attention.head_count_kv"] = hybrid.only_for("*", kinds, keys["attention.head_count_kv"])
    keys["feed_forward_length"] = hybrid.only_for("-", kinds, keys["feed_forward_length"])
    if "E" in kinds:
        keys |= _mixture_keys(config)
        keys["feed_forward_length"] += hybrid.only_for("E", kinds, keys["expert_feed_forward_length"])
    return keys


def _mixture_keys(config: Config) -> dict[str, Any]:
    keys = {
        **expert_keys(config, "num_local_experts", "n_routed_experts"),
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
        "expert_shared_feed_forward_length": config.count("moe_shared_expert_intermediate_size"),
        "expert_weights_norm": config.flag("norm_topk_prob", True),
        "expert_weights_scale": config.number("routed_scaling_factor", 1),
    }
    if (kept := config.count("topk_group", 1)) != (groups := config.count("n_group", 1)):
        keys |= {"expert_group_count": groups, "expert_group_used_count": kept}
    return keys | (
        {"moe_latent_size": config.count("moe_latent_size")} if config.has("moe_latent_size") else {}
    )


def _kinds(config: Config) -> list[str]:
    if setting := next(filter(config.has, ("layer_types", "layers_block_type")), None):
        return hybrid.layer_kinds(config, setting, _KINDS)
    letters = config.replacing({_PATTERN: list(config.text(_PATTERN))})
    return hybrid.layer_kinds(letters, _PATTERN, {letter: letter for letter in _KINDS.values()})


def _as_granite(config: Config) -> Config:
    """With its Mamba-2 settings under Granite's names, which win where a file has both."""
    return config.with_defaults({name: config.values.get(own) for name, own in _OWN_NAMES.items()})


def _prepare(config: Config, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Leaves out the layers that draft tokens."""
    return renamed({name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}, _NAMES)


def _convert(config: Config, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """llama.cpp's converter reorders queries and keys as for Llama, though nothing turns them."""
    if ".attn_" in name:
        return llama.SOURCE.convert(config, name, tensor)
    return mamba2.convert(_as_granite(config), name, tensor)


SOURCE = Source(
    "nemotron_h",
    _keys,
    _convert,
    defaults=_DEFAULTS,
    prepare=_prepare,
    architecture=lambda config: "nemotron_h_moe" if "E" in _kinds(config) else "nemotron_h",
)
