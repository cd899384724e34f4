"""Llama, with the options that its relatives add: biases, query and key norms, a window, experts."""

from typing import Any

import numpy as np

from jaxir.convert.architectures import nodes
from jaxir.convert.architectures.config import Config, Source, Transform, transformer_keys, unchanged
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json, linear, node, rms_norm


def build(keys: Keys) -> Json:
    window = keys.integer("attention.sliding_window", 0)
    block = [
        *attention(keys, "interleaved", window),
        rms_norm(keys, "x", BLOCK + "ffn_norm", "h2"),
        *_feed_forward(keys),
        node("add", "x f", "x"),
    ]
    head = [rms_norm(keys, "x", "output_norm", "h"), nodes.output(keys)]
    return nodes.document(keys, [nodes.embedding()], [nodes.kv_slot(keys, window)], block, head)


def attention(keys: Keys, pairing: str, window: int) -> list[Json]:
    normed = "qk" if keys.has(BLOCK + "attn_q_norm.weight") else ""
    return [
        rms_norm(keys, "x", BLOCK + "attn_norm", "h"),
        *(linear("h", f"{BLOCK}attn_{x}", x, bias=keys.has(BLOCK + "attn_q.bias")) for x in "qkv"),
        *(rms_norm(keys, x, f"{BLOCK}attn_{x}_norm", x, group=keys.head_dim) for x in normed),
        nodes.rope(keys, pairing, **nodes.rope_scaling(keys)),
        nodes.attention(keys, window),
        _projection(keys, "a", "attn_output", "o"),
        node("add", "x o", "x"),
    ]


def _feed_forward(keys: Keys) -> list[Json]:
    if (
        keys.architecture == "llama"
        and keys.integer("expert_count", 0)
        and keys.has(BLOCK + "ffn_gate_inp.weight")
    ):
        return [experts(keys, "renorm")]
    return [
        _projection(keys, "h2", "ffn_gate", "g"),
        _projection(keys, "h2", "ffn_up", "u"),
        node("silu", "g", "g"),
        node("mul", "g u", "gu"),
        _projection(keys, "gu", "ffn_down", "f"),
    ]


def experts(keys: Keys, gate_norm: str) -> Json:
    return node(
        "moe_ffn",
        "h2",
        "f",
        router=BLOCK + "ffn_gate_inp.weight",
        experts={part: f"{BLOCK}ffn_{part}_exps.weight" for part in ("gate", "up", "down")},
        n_experts=keys.integer("expert_count"),
        top_k=keys.integer("expert_used_count"),
        gate_norm=gate_norm,
        activation="silu",
    )


def _projection(keys: Keys, x: str, name: str, out: str) -> Json:
    if bias := keys.has(f"{BLOCK}{name}.bias"):
        keys.beyond_appendix(f"{name}.bias")
    return linear(x, BLOCK + name, out, bias)


def _keys(config: Config) -> dict[str, Any]:
    config.require("hidden_act", "silu")
    config.rope.require("rope_type", "default", "linear", "llama3")
    keys = transformer_keys(config) | {
        "attention.head_count_kv": _kv_heads(config),
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
        "rope.freq_base": config.rope.number("rope_theta", 10000),
        "vocab_size": config.count("vocab_size"),
        **dict.fromkeys(
            ("attention.key_length", "attention.value_length", "rope.dimension_count"), _head_dim(config)
        ),
    }
    if config.rope.text("rope_type", "default") == "linear":
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": config.rope.number("factor")}
    return keys


def _kv_heads(config: Config) -> np.uint32:
    return config.count("num_key_value_heads", int(config.count("num_attention_heads")))


def _head_dim(config: Config) -> np.uint32:
    return config.count("head_dim", int(config.count("hidden_size") // config.count("num_attention_heads")))


def _transform(config: Config, name: str) -> Transform:
    """transformers pairs dimension j of a head with j + half; GGUF's llama pairs neighbours."""
    if ".attn_q." not in name and ".attn_k." not in name:
        return unchanged
    half = int(_head_dim(config)) // 2
    return lambda w: w.reshape(-1, 2, half, *w.shape[1:]).swapaxes(1, 2).reshape(w.shape)


def _llama3_factors(config: Config) -> dict[str, np.ndarray]:
    """Slow pairs turn `factor` times slower, fast ones as before, and those between are blended."""
    rope, head_dim = config.rope, int(_head_dim(config))
    if rope.text("rope_type", "default") != "llama3":
        return {}
    frequencies = float(rope.number("rope_theta", 10000)) ** -(np.arange(0, head_dim, 2) / head_dim)
    turns = int(rope.count("original_max_position_embeddings")) * frequencies / (2 * np.pi)
    kept = np.interp(turns, [rope.number("low_freq_factor"), rope.number("high_freq_factor")], [0, 1])
    return {"rope_freqs.weight": 1 / (kept + (1 - kept) / rope.number("factor"))}


SOURCE = Source("llama", _keys, _transform, _llama3_factors)
