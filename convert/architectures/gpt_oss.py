"""gpt-oss: experts with biases and a clamped gate, and heads that can give their attention to nothing."""

from typing import Any

import numpy as np

from jaxir.convert.architectures import feed_forward, gemma, mxfp4, nodes, windows
from jaxir.convert.architectures.config import Config, Source, decoder_keys, expert_keys
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json, node, per_layer, projection, rms_norm
from jaxir.convert.architectures.rope_config import rope_keys
from jaxir.convert.architectures.weights import rearranged
from jaxir.convert.checkpoint import Tensor

_LIMIT, _SLOPE = 7.0, 1.702
_GATE = f"min(x, {_LIMIT}) * sigmoid({_SLOPE} * min(x, {_LIMIT})) * (max(min(a, {_LIMIT}), -{_LIMIT}) + 1)"


def build(keys: Keys) -> Json:
    local = windows.pattern(keys, period=2)
    window = per_layer(keys.integer("attention.sliding_window") if each else 0 for each in local)
    block = [
        rms_norm(keys, "x", BLOCK + "attn_norm", "h"),
        *nodes.qkv(keys),
        gemma.one_rotation(keys, yarn_truncates=False),
        nodes.attention(keys, window, sink_logits=BLOCK + "attn_sinks.weight"),
        projection(keys, "a", "attn_output", "o"),
        node("add", "x o", "x"),
        rms_norm(keys, "x", BLOCK + "post_attention_norm", "h2"),
        feed_forward.free_experts(keys, _GATE),
        node("add", "x f", "x"),
    ]
    return nodes.document(
        keys, [nodes.embedding()], [nodes.kv_slot(keys, window)], block, nodes.rms_head(keys)
    )


def _keys(config: Config) -> dict[str, Any]:
    config.require("swiglu_limit", _LIMIT)
    config.require("swiglu_alpha", _SLOPE)
    if not config.has("rope_parameters") and not config.has("rope_scaling"):
        config = config.replacing({"rope_parameters": _YARN})
    keys = decoder_keys(config) | rope_keys(config) | expert_keys(config, "num_local_experts", "num_experts")
    if config.has("layer_types"):
        keys[windows.PATTERN] = np.array(
            [kind == "sliding_attention" for kind in config.texts("layer_types")]
        )
    return keys | {
        "attention.sliding_window": config.count("sliding_window"),
        "expert_feed_forward_length": config.count("intermediate_size"),
    }


def _prepare(config: Config, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, tensor in stored.items():
        if name.endswith("_blocks") and (scales := stored.get(name.removesuffix("blocks") + "scales")):
            tensors |= _by_part(name.removesuffix("_blocks"), "weight", mxfp4.joined(name, tensor, scales))
        elif name.endswith(("gate_up_proj", "down_proj")) and len(tensor.shape) == 3:
            tensors |= _by_part(name, "weight", rearranged(tensor, lambda w: w.swapaxes(1, 2)))
        elif name.endswith("_proj_bias") and len(tensor.shape) == 2:
            tensors |= _by_part(name.removesuffix("_bias"), "bias", tensor)
        elif name.endswith(".sinks"):
            tensors[name + ".weight"] = tensor
        elif not (name.endswith("_scales") and name.removesuffix("scales") + "blocks" in stored):
            tensors[name] = tensor
    return tensors


def _by_part(name: str, ending: str, tensor: Tensor) -> dict[str, Tensor]:
    """The outputs of `gate_up_proj` belong to the gate and to `up` in turn."""
    if not name.endswith("gate_up_proj"):
        return {f"{name}.{ending}": tensor}
    layer = name.removesuffix("gate_up_proj")
    return {f"{layer}{part}_proj.{ending}": _every_other(tensor, n) for n, part in enumerate(("gate", "up"))}


def _every_other(tensor: Tensor, first: int) -> Tensor:
    if len(tensor.shape) == 2:
        return rearranged(tensor, lambda w: w[:, first::2])
    experts, rows, columns = tensor.shape
    shape = (experts, len(range(first, rows, 2)), columns)
    return Tensor(shape, tensor.storage, lambda: np.ascontiguousarray(tensor.read()[:, first::2]))


_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_DEFAULTS = {
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "num_experts_per_tok": 4,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "sliding_window": 128,
    "tie_word_embeddings": False,
}
SOURCE = Source("gpt_oss", _keys, defaults=_DEFAULTS, prepare=_prepare, quantization="mxfp4")
