"""Reads Qwen3.5 from safetensors: a text model, or the text part of a multimodal one."""

import math
import re
from typing import Any

import numpy as np

from jaxir.convert.architectures.config import Config, Source, decoder_keys, expert_keys
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.qwen35 import RECURRENT
from jaxir.convert.architectures.rope_config import rope_keys
from jaxir.convert.architectures.weights import mapped, rearranged
from jaxir.convert.checkpoint import Tensor

_UNUSED = re.compile(r"(model\.)?(visual|mtp)\..*")  # the vision tower, and the layers that draft tokens
_STEP_BIAS = re.compile(r".*layers\.([0-9]+)\.linear_attn\.dt_bias")
_BY_HEAD = ("attn_qkv", "ssm_conv1d", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt", "ssm_out")
_DEFAULTS = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32768,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


def _keys(config: Config) -> dict[str, Any]:
    config.require("hidden_act", "silu")
    config.require("attn_output_gate", True)
    heads = config.count("linear_num_value_heads")
    keys = {
        **decoder_keys(config),
        **rope_keys(config, partial=True),
        "rope.dimension_sections": np.array([11, 11, 10, 0], np.int32),  # llama.cpp needs it; text ignores it
        "full_attention_interval": config.count("full_attention_interval", 4),
        "ssm.conv_kernel": config.count("linear_conv_kernel_dim"),
        "ssm.state_size": config.count("linear_key_head_dim"),
        "ssm.group_count": config.count("linear_num_key_heads"),
        "ssm.time_step_rank": heads,
        "ssm.inner_size": np.uint32(min(int(heads) * int(config.count("linear_value_head_dim")), 2**32 - 1)),
    }
    if config.has("layer_types"):
        keys[RECURRENT] = np.array([kind == "linear_attention" for kind in config.texts("layer_types")])
    return keys


def moe_keys(config: Config) -> dict[str, Any]:
    shared = config.count("shared_expert_intermediate_size")
    return {
        **_keys(config.with_defaults({"intermediate_size": int(shared)})),
        **expert_keys(config, "num_experts"),
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
        "expert_shared_feed_forward_length": shared,
    }


def convert_values(config: Config, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """All norms but DeltaNet's multiply by 1 + w, and GGUF stores that sum. The rates are log(-A)."""
    if _UNUSED.fullmatch(name):
        return {}
    if bias := _STEP_BIAS.fullmatch(name):
        name = f"blk.{bias[1]}.ssm_dt.bias"
    if name.endswith("norm.weight") and not name.endswith(".ssm_norm.weight"):
        return {name: mapped(tensor, lambda w: 1 + w)}
    if name.endswith(".ssm_conv1d.weight"):
        tensor = rearranged(tensor, lambda w: w.squeeze(1))
    return {name: mapped(tensor, lambda w: -np.exp(w)) if name.endswith(".ssm_a") else tensor}


def _convert(config: Config, name: str, tensor: Tensor) -> dict[str, Tensor]:
    converted = convert_values(config, name, tensor)
    return {name: _with_heads_reordered(config, name, each) for name, each in converted.items()}


def _with_heads_reordered(config: Config, name: str, tensor: Tensor) -> Tensor:
    kind = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    if kind not in _BY_HEAD:
        return tensor
    sizes = (
        int(config.count(f"linear_{each}")) for each in ("num_key_heads", "num_value_heads", "key_head_dim")
    )
    axis = len(tensor.shape) - 1 if kind == "ssm_out" else 0
    places = _in_turn(np.arange(math.prod(tensor.shape[axis : axis + 1])), kind, *sizes)
    return rearranged(tensor, lambda w: w.take(places, axis))


def order(keys: Keys, kind: str, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sizes = (keys.size(f"ssm.{each}") for each in ("group_count", "time_step_rank", "state_size"))
    if kind == "ssm_out":
        return rows, _in_turn(columns, kind, *sizes)
    return _in_turn(rows, kind, *sizes) if kind in _BY_HEAD else rows, columns


def _in_turn(places: np.ndarray, kind: str, key_heads: int, heads: int, key_size: int) -> np.ndarray:
    """transformers keeps the value heads of one key head together; GGUF takes the key heads in turn."""
    start = 2 * key_heads * key_size if kind in ("attn_qkv", "ssm_conv1d") else 0
    values = places[start:].reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1)
    return np.concatenate([places[:start], values.ravel()])


SOURCES = tuple(Source(name, _keys, _convert, defaults=_DEFAULTS) for name in ("qwen3_5_text", "qwen3_5"))
MOE_SOURCES = tuple(
    Source(name, moe_keys, _convert, defaults=_DEFAULTS) for name in ("qwen3_5_moe_text", "qwen3_5_moe")
)
