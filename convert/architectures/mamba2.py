"""The Mamba-2 layer of Granite's hybrids and Nemotron-H."""

import math
import re
from typing import Any

import numpy as np

from jaxir.convert.architectures.config import Config
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json, node, projection, rms_norm
from jaxir.convert.architectures.recurrences import recurrence, softplus
from jaxir.convert.architectures.weights import mapped, rearranged
from jaxir.convert.checkpoint import Tensor

_STEP_BIAS = re.compile(r".*layers\.([0-9]+)\.\w+\.dt_bias")
_NO_LIMITS = [0, math.inf], [0, {"__float__": "Infinity"}]


def mixer(keys: Keys) -> list[Json]:
    """From h to o."""
    groups, heads = keys.size("ssm.group_count"), keys.size("ssm.time_step_rank")
    size, width = keys.size("ssm.state_size"), keys.size("ssm.inner_size")
    if heads % groups or width % heads:
        raise keys.unsupported(f"{heads} heads in {groups} groups over a width of {width}")
    parts, bias = [width, groups * size, groups * size], BLOCK + "ssm_conv1d.bias"
    filters = {"weight": BLOCK + "ssm_conv1d.weight", "bias": bias if keys.has(bias) else None}
    kernel = keys.size("ssm.conv_kernel")
    return [
        projection(keys, "h", "ssm_in", "zxbcdt"),
        node("split", "zxbcdt", "z xbc dt", sizes=[width, sum(parts), heads]),
        node("conv1d_causal", "xbc", "xbc", state="conv", channels=sum(parts), kernel=kernel, **filters),
        node("silu", "xbc", "xbc"),
        node("split", "xbc", "xs bm cm", sizes=parts),
        _scan({"g": groups, "h": heads // groups, "i": size, "j": width // heads}),
        node("silu", "z", "z"),
        node("mul", "y z", "y"),
        *_norm(keys, width, groups),
        projection(keys, "y", "ssm_out", "o"),
    ]


def _scan(index: dict[str, int]) -> Json:
    """The heads of a group g write by one key, b, and read by one query, c."""
    return recurrence(
        "xs dt bm cm",
        "y",
        state="ssm",
        index=index,
        inputs=["x[g,h,j]", "dt[g,h]", "b[g,i]", "c[g,i]"],
        weights={"a[g,h]": BLOCK + "ssm_a", "d[g,h]": BLOCK + "ssm_d", "bias[g,h]": BLOCK + "ssm_dt.bias"},
        let=[
            "biased[g,h] = dt[g,h] + bias[g,h]",
            f"step[g,h] = {softplus('biased[g,h]')}",
            "decay[g,h] = exp(a[g,h] * step[g,h])",
            "value[g,h,j] = step[g,h] * x[g,h,j]",
        ],
        update=["s[g,h,i,j] = decay[g,h] * s[g,h,i,j] + b[g,i] * value[g,h,j]"],
        readout="y[g,h,j] = sum(i, c[g,i] * s[g,h,i,j]) + d[g,h] * x[g,h,j]",
    )


def _norm(keys: Keys, width: int, groups: int) -> list[Json]:
    """Each group has gains of its own, where those of an `rmsnorm` would share theirs."""
    if groups == 1:
        return [rms_norm(keys, "y", BLOCK + "ssm_norm", "y")]
    return [
        node(
            "unit_rms", "y", "y", group=width // groups, eps=keys.number("attention.layer_norm_rms_epsilon")
        ),
        node("scale", "y", "y", weight=BLOCK + "ssm_norm.weight", bias=None),
    ]


def metadata(config: Config, heads: int, width: int) -> dict[str, Any]:
    """The other sizes are read under Granite's names."""
    # transformers limits the step in a prompt, but not after it.
    config.require("time_step_limit", *_NO_LIMITS)
    config.require("mamba_dt_limit", *_NO_LIMITS)
    return {
        "ssm.conv_kernel": config.count("mamba_d_conv", 4),
        "ssm.state_size": config.count("mamba_d_state"),
        "ssm.group_count": config.count("mamba_n_groups"),
        "ssm.time_step_rank": np.uint32(heads),
        "ssm.inner_size": np.uint32(min(width, 2**32 - 1)),
    }


def convert(config: Config, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Into llama.cpp's shapes. transformers stores log(-A), and llama.cpp's convolution needs a bias."""
    if bias := _STEP_BIAS.fullmatch(name):
        return {f"blk.{bias[1]}.ssm_dt.bias": tensor}
    if name.endswith((".ssm_a", ".ssm_d")):
        column = rearranged(tensor, lambda w: w.reshape(-1, 1))
        return {name: mapped(column, lambda w: -np.exp(w)) if name.endswith(".ssm_a") else column}
    if name.endswith(".ssm_norm.weight"):
        return {name: rearranged(tensor, lambda w: w.reshape(int(config.count("mamba_n_groups")), -1))}
    if not name.endswith(".ssm_conv1d.weight"):
        return {name: tensor}
    filters = {name: rearranged(tensor, lambda w: w.squeeze(1))}
    if config.flag("mamba_conv_bias", True):
        return filters
    return filters | {name.replace("weight", "bias"): Tensor.of(np.zeros(tensor.shape[0]))}
