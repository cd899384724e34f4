"""LFM2: a gated short convolution in most layers and attention in the rest, dense or with experts."""

from typing import Any

import numpy as np

from jaxir.convert.architectures import decoder, feed_forward, hybrid, nodes, rope
from jaxir.convert.architectures.config import Config, Source, decoder_keys, expert_keys
from jaxir.convert.architectures.feed_forward import SIGMOID
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json, node, projection, rms_norm
from jaxir.convert.architectures.rope_config import rope_keys
from jaxir.convert.architectures.weights import rearranged, renamed
from jaxir.convert.checkpoint import Tensor
from jaxir.errors import JaxirError

_KINDS = {"conv": "conv", "full_attention": "attention"}
_LAYER = r"(?:model\.)?layers\.([0-9]+)\.feed_forward\."
_NAMES = {
    _LAYER + "expert_bias": r"blk.\1.exp_probs_b.bias",
    _LAYER + r"(experts\.[0-9]+\.w[123]\.weight)": r"layers.\1.feed_forward.\2",
}
_DEFAULTS = {"rope_theta": 1e6, "max_position_embeddings": 128000, "num_key_value_heads": 8}


def build(keys: Keys) -> Json:
    return _document(keys, feed_forward.gated(keys))


def build_moe(keys: Keys) -> Json:
    renormalised = keys.with_defaults({"expert_weights_norm": True})
    return _document(keys, feed_forward.dense_then_experts(renormalised, SIGMOID))


def _document(keys: Keys, mlp: list[Json]) -> Json:
    """llama.cpp has the last norm under the name of a first one."""
    block = decoder.residual_block(keys, hybrid.attention_or(keys, _attention, _convolution), mlp)
    head = [rms_norm(keys, "x", "token_embd_norm", "h"), nodes.output(keys)]
    return hybrid.document(keys, [nodes.embedding()], block, head)


def _attention(keys: Keys) -> list[Json]:
    positions = [rope.rotation(keys, "neox", **rope.scaling(keys))]
    return decoder.self_attention(keys, positions, keys.integer("attention.sliding_window", 0))


def _convolution(keys: Keys) -> list[Json]:
    bias, kernel = BLOCK + "shortconv.conv.bias", keys.size("shortconv.l_cache")
    filters = {"weight": BLOCK + "shortconv.conv.weight", "bias": bias if keys.has(bias) else None}
    return [
        projection(keys, "h", "shortconv.in_proj", "bcx"),
        node("split", "bcx", "b c xs", sizes=[keys.width] * 3),
        node("mul", "b xs", "y"),
        node("conv1d_causal", "y", "y", state="conv", channels=keys.width, kernel=kernel, **filters),
        node("mul", "c y", "y"),
        projection(keys, "y", "shortconv.out_proj", "o"),
    ]


def _keys(config: Config, mlp_width: int) -> dict[str, Any]:
    keys = {
        **decoder_keys(config.replacing({"intermediate_size": mlp_width})),
        **rope_keys(config),
        "attention.layer_norm_rms_epsilon": config.number("norm_eps", 1e-5),
        "shortconv.l_cache": config.count("conv_L_cache", 3, least=2),
    }
    counts = hybrid.only_for("attention", _kinds(config), keys["attention.head_count_kv"])
    return keys | {"attention.head_count_kv": counts}


def _kinds(config: Config) -> list[str]:
    layers = range(hybrid.layer_count(config))
    if config.has("layer_types"):
        return hybrid.layer_kinds(config, "layer_types", _KINDS, len(layers))
    attending = set(config.integers("full_attn_idxs") if config.has("full_attn_idxs") else layers)
    return ["attention" if layer in attending else "conv" for layer in layers]


def _dense_keys(config: Config) -> dict[str, Any]:
    """The MLP's width follows from the stated one as in the first Llama."""
    width = int(config.count("block_ff_dim" if config.has("block_ff_dim") else "intermediate_size", 12288))
    if config.flag("block_auto_adjust_ff_dim", True):
        width = 2 * width // 3
        if config.has(factor := "block_ffn_dim_multiplier"):
            step = int(config.count("block_multiple_of", 256))
            if not 0 < config.number(factor) < np.inf:
                raise JaxirError(f"{factor} in {config.path} must be a finite number above 0")
            width = -(-int(config.values[factor] * width) // step) * step
    return _keys(config, width)


def _moe_keys(config: Config) -> dict[str, Any]:
    return {
        **_keys(config, int(config.count("intermediate_size", 7168))),
        **expert_keys(config, "num_experts"),
        "leading_dense_block_count": config.count("num_dense_layers", 2, least=0),
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
        "expert_gating_func": np.uint32(SIGMOID),
        "expert_weights_norm": config.flag("norm_topk_prob", True),
        "expert_weights_scale": config.number("routed_scaling_factor", 1),
    }


def _convert(config: Config, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """llama.cpp's router needs a bias."""
    if name.endswith(".shortconv.conv.weight"):
        return {name: rearranged(tensor, lambda w: w.squeeze(1))}
    if name.endswith(router := ".ffn_gate_inp.weight") and not config.flag("use_expert_bias", True):
        return {
            name: tensor,
            name.replace(router, ".exp_probs_b.bias"): Tensor.of(np.zeros(tensor.shape[:1])),
        }
    return {name: tensor}


SOURCE = Source("lfm2", _dense_keys, _convert, defaults=_DEFAULTS | {"block_ffn_dim_multiplier": 1})
MOE_SOURCE = Source(
    "lfm2_moe",
    _moe_keys,
    _convert,
    defaults=_DEFAULTS | {"num_experts": 32, "num_experts_per_tok": 4},
    prepare=lambda _, tensors: renamed(tensors, _NAMES),
)
