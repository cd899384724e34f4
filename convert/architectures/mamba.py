"""Mamba-1: a short convolution and a selective scan in place of attention."""

import math
from typing import Any

import numpy as np

from jaxir.convert.architectures import nodes
from jaxir.convert.architectures.config import Config, Source
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json, node, projection, rms_norm
from jaxir.convert.architectures.weights import mapped, rearranged
from jaxir.convert.checkpoint import Tensor

_CONTEXT = 2**20  # the model itself sets no limit


def build(keys: Keys) -> Json:
    if not keys.has(BLOCK + "ssm_dt.weight") or not keys.has(BLOCK + "ssm_d"):
        raise keys.unsupported("no tensor blk.0.ssm_dt.weight or blk.0.ssm_d")
    if keys.has(BLOCK + "ssm_dt_norm.weight") or keys.flag("ssm.dt_b_c_rms", False):
        raise keys.unsupported("norms on dt, B and C (Falcon-Mamba)")
    kernel, channels, size, rank = (
        keys.integer(f"ssm.{key}") for key in ("conv_kernel", "inner_size", "state_size", "time_step_rank")
    )
    state = [
        _slot("conv", "conv1d_causal", "x", [kernel - 1, channels]),
        _slot("ssm", "selective_scan", "s", [channels, size]),
    ]
    filters = {"weight": BLOCK + "ssm_conv1d.weight", "bias": BLOCK + "ssm_conv1d.bias", "kernel": kernel}
    dynamics = {"a": BLOCK + "ssm_a", "d": BLOCK + "ssm_d", "d_state": size, "dt_softplus": True}
    block = [
        rms_norm(keys, "x", BLOCK + "attn_norm", "h"),
        projection(keys, "h", "ssm_in", "xz"),
        node("split", "xz", "xs z", sizes=[channels, channels]),
        node("conv1d_causal", "xs", "xs", state="conv", channels=channels, **filters),
        node("silu", "xs", "xs"),
        projection(keys, "xs", "ssm_x", "xdb"),
        node("split", "xdb", "dt bm cm", sizes=[rank, size, size]),
        projection(keys, "dt", "ssm_dt", "dt", bias=True),
        node("selective_scan", "xs dt bm cm", "y", state="ssm", channels=channels, **dynamics),
        node("silu", "z", "z"),
        node("mul", "y z", "y"),
        projection(keys, "y", "ssm_out", "o"),
        node("add", "x o", "x"),
    ]
    ctx = keys.integer("context_length", 0) or _CONTEXT
    return nodes.document(keys, [nodes.embedding()], state, block, nodes.rms_head(keys), ctx)


def _slot(name: str, op: str, tensor: str, shape: list[int]) -> Json:
    tensors = [{"name": tensor, "shape": shape, "init": 0}]
    return {"name": name, "kind": "recurrent", "op": op, "dtype": "f32", "tensors": tensors}


def _keys(config: Config) -> dict[str, Any]:
    config.require("hidden_act", "silu")
    config.require("use_conv_bias", True)
    width = int(config.count("hidden_size"))
    rank = math.ceil(width / 16)
    return {
        "block_count": config.count("num_hidden_layers"),
        "context_length": np.uint32(_CONTEXT),
        "embedding_length": np.uint32(width),
        "feed_forward_length": np.uint32(0),
        "attention.head_count": np.uint32(0),
        "attention.layer_norm_rms_epsilon": config.number("layer_norm_epsilon", 1e-5),
        "ssm.conv_kernel": config.count("conv_kernel", 4),
        "ssm.inner_size": config.count("intermediate_size", int(config.count("expand", 2)) * width),
        "ssm.state_size": config.count("state_size", 16),
        "ssm.time_step_rank": config.without("time_step_rank", "auto").count("time_step_rank", rank),
    }


def _convert(config: Config, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """transformers stores log(-A), and gives the convolution an axis of length one."""
    if name.endswith(".ssm_a"):
        return {name: mapped(tensor, lambda w: -np.exp(w))}
    if name.endswith(".ssm_conv1d.weight"):
        return {name: rearranged(tensor, lambda w: w.squeeze(1))}
    return {name: tensor}


SOURCE = Source("mamba", _keys, _convert)
