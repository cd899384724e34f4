"""Turns the RoPE settings of a config.json into GGUF's keys and tensors."""

import math
from typing import Any

import numpy as np

from jaxir.convert.architectures.config import Config, head_dim
from jaxir.errors import JaxirError

SCALINGS = ("default", "linear", "yarn")


def base_keys(config: Config) -> dict[str, Any]:
    """How much of a head turns, and how fast."""
    if not 0 < (share := config.rope.number("partial_rotary_factor", 1)) <= 1:
        raise JaxirError(f"partial_rotary_factor in {config.path} must be above 0 and at most 1, not {share}")
    return {
        "rope.dimension_count": np.uint32(np.float32(head_dim(config)) * share),
        "rope.freq_base": config.rope.number("rope_theta", 10000),
    }


def rope_keys(config: Config, scalings: tuple[str, ...] = SCALINGS, partial: bool = False) -> dict[str, Any]:
    """Those and the scaling. Only some models can turn a `partial` head."""
    rope, keys = config.rope, base_keys(config)
    rope.require("rope_type", *scalings)
    if not partial:
        rope.require("partial_rotary_factor", 1)
    if (kind := rope.text("rope_type", "default")) in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.number("factor")}
    return keys | _yarn_keys(rope) if kind == "yarn" else keys


def local_rope_keys(config: Config, usual_theta: float) -> dict[str, Any]:
    """How fast the layers with a window turn. Their positions are never scaled."""
    near = config.section("rope_parameters").section("sliding_attention")
    near.require("rope_type", "default")
    return {"rope.freq_base_swa": near.number("rope_theta", usual_theta)}


def llama3_factors(config: Config) -> dict[str, np.ndarray]:
    """Slow pairs turn `factor` times slower, fast ones as before, and those between are blended."""
    rope, size = config.rope, int(head_dim(config))
    if rope.text("rope_type", "default") != "llama3":
        return {}
    frequencies = float(rope.number("rope_theta", 10000)) ** -(np.arange(0, size, 2) / size)
    turns = int(rope.count("original_max_position_embeddings")) * frequencies / (2 * np.pi)
    kept = np.interp(turns, [rope.number("low_freq_factor"), rope.number("high_freq_factor")], [0, 1])
    return {"rope_freqs.weight": 1 / (kept + (1 - kept) / rope.number("factor"))}


def _yarn_keys(rope: Config) -> dict[str, Any]:
    rope.require("extrapolation_factor", 1)
    context = int(rope.count("max_position_embeddings", 2048))
    keys = {
        "original_context_length": rope.count("original_max_position_embeddings", context),
        "yarn_attn_factor": _yarn_magnitude(rope),
        "yarn_beta_fast": rope.without("beta_fast", 0).number("beta_fast", 32),
        "yarn_beta_slow": rope.without("beta_slow", 0).number("beta_slow", 1),
        "yarn_truncate": rope.flag("truncate", True),
    }
    return {f"rope.scaling.{key}": value for key, value in keys.items()}


def _yarn_magnitude(rope: Config) -> np.float32:
    """How much YaRN lengthens the turned dimensions. `attn_factor` is from its authors' code and vLLM."""
    growth = 0.1 * math.log(max(float(rope.number("factor")), 1))
    own, shared = (float(rope.number(name, 0)) for name in ("mscale", "mscale_all_dim"))
    usual = (1 + own * growth) / (1 + shared * growth) if own > 0 and shared > 0 else 1 + growth
    return rope.number("attention_factor", usual * float(rope.number("attn_factor", 1)))
