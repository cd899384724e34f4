"""Phi-3 and Phi-4: Llama's block with fused matrices, and LongRoPE."""

import math
from typing import Any

import numpy as np

from jaxir.convert.architectures import decoder, feed_forward, nodes, rope
from jaxir.convert.architectures.config import Config, Source, decoder_keys, window_keys
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json, projection
from jaxir.convert.architectures.rope_config import base_keys

_FACTORS = {which: f"rope_factors_{which}.weight" for which in ("short", "long")}
_LONG_ROPE = ("longrope", "su", "yarn")  # Phi-3's configurations have used all three names for it


def build(keys: Keys) -> Json:
    if keys.has(BLOCK + "ffn_gate_inp.weight"):
        raise keys.unsupported("a mixture of experts")

    def biased(x: str, name: str, out: str) -> Json:
        return projection(keys, x, name, out, bias=keys.has(f"{BLOCK}{name}.bias"))

    if keys.has(BLOCK + "attn_qkv.weight"):
        qkv = [biased("h", "attn_qkv", "qkv"), nodes.split_qkv(keys)]
    else:
        qkv = [biased("h", f"attn_{x}", x) for x in "qkv"]
    window = keys.integer("attention.sliding_window", 0)
    scaling = _long_rope(keys) if any(map(keys.has, _FACTORS.values())) else rope.scaling(keys)
    attention = [
        *qkv,
        rope.rotation(keys, "neox", **scaling),
        nodes.attention(keys, window),
        biased("a", "attn_output", "o"),
    ]
    return decoder.document(keys, nodes.kv_slot(keys, window), attention, feed_forward.joined(keys))


def _long_rope(keys: Keys) -> Json:
    if not all(map(keys.has, _FACTORS.values())):
        raise keys.unsupported(f"only one of {' and '.join(_FACTORS.values())}")
    if (kind := rope.scaling_type(keys)) not in ("none", "longrope") or keys.has("rope_freqs.weight"):
        raise keys.unsupported("both LongRoPE and another RoPE scaling")
    if kind != "none":
        keys.beyond_appendix(f"the RoPE scaling {kind!r}")
    return {
        "freq_factors": _FACTORS | {"original_ctx": keys.integer("rope.scaling.original_context_length")},
        "attn_factor": keys.number("rope.scaling.attn_factor", 1) or 1,
    }


def _keys(config: Config) -> dict[str, Any]:
    config.require("hidden_act", "silu")
    config.rope.require("rope_type", "default", *_LONG_ROPE)
    keys = decoder_keys(config) | window_keys(config) | base_keys(config)
    if not _has_long_rope(config):
        return keys
    original = config.rope.count("original_max_position_embeddings", 4096)
    stretch = float(config.rope.number("factor", float(keys["context_length"] / original)))
    magnitude = math.sqrt(1 + math.log(max(stretch, 1)) / math.log(max(int(original), 2)))
    return keys | {
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": config.rope.number("attention_factor", magnitude),
    }


def _factors(config: Config) -> dict[str, np.ndarray]:
    if not _has_long_rope(config):
        return {}
    return {name: config.rope.numbers(f"{which}_factor") for which, name in _FACTORS.items()}


def _has_long_rope(config: Config) -> bool:
    return config.rope.text("rope_type", "default") in _LONG_ROPE


SOURCE = Source("phi3", _keys, computed=_factors, defaults={"rms_norm_eps": 1e-5})
