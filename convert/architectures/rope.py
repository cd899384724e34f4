"""The node for rotary positions, and the ways in which files stretch them over longer contexts."""

import math
from typing import Any

import numpy as np

from jaxir.convert.architectures import nodes
from jaxir.convert.architectures.config import MAX_HEAD_DIM
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import Json, node, only_in, per_layer


def rotation(keys: Keys, pairing: str, inputs: str = "q k", **overrides: Any) -> Json:
    settings = {
        "n_rot": _dimensions(keys),
        "theta": keys.number("rope.freq_base", 10000),
        "rope_heads": "all",
        "pairing": pairing,
    }
    return node("rope", f"{inputs} pos", inputs, **nodes.heads(keys) | settings | overrides)


def local_and_global(keys: Keys, local: list[bool], near: Json, far: Json) -> list[Json]:
    """Rotations in halves, with the attributes `near` in the layers that are local and `far` in the rest."""
    if far.keys() <= near.keys():
        settings: Json = {name: per_layer((near if each else far)[name] for each in local) for name in far}
        return [rotation(keys, "neox", **settings)]
    return [  # frequency factors cannot differ from layer to layer
        *only_in(local, [rotation(keys, "neox", **near)]),
        *only_in([not each for each in local], [rotation(keys, "neox", **far)]),
    ]


def scaling_type(keys: Keys) -> str:
    """As in llama.cpp, a factor without a type is linear."""
    untyped = any(map(keys.extra.declares, ("rope.scaling.factor", "rope.scale_linear")))
    return keys.text("rope.scaling.type", "linear" if untyped else "none")


def scaling(
    keys: Keys,
    specified: str = "none",
    yarn_slope: float = 0.1,
    yarn_truncates: bool = True,
    mscale_all_dim: float = 0,
) -> Json:
    """Whatever scaling the file declares, as attributes of `rope`.

    `specified` is the type that the specification's graph for this architecture has room for.
    YaRN lengthens the turned dimensions by 1 + `yarn_slope` ln(factor), divided by
    1 + 0.1 `mscale_all_dim` ln(factor), and blends over a whole number of pairs if `yarn_truncates`,
    unless the file says otherwise.
    """
    attributes: Json = {}
    magnitude = keys.extra.number("rope.scaling.attn_factor", 1) or 1
    if (kind := scaling_type(keys)) not in ("none", specified):
        keys.beyond_appendix(f"the RoPE scaling {kind!r}")
    if kind == "linear":
        factor = keys.number("rope.scaling.factor", keys.extra.number("rope.scale_linear", 1))
        attributes |= {} if factor in (0, 1) else {"freq_scale": 1 / factor}
    elif kind == "yarn":
        factor = keys.number("rope.scaling.factor", above=0)
        attributes["freq_factors"] = _yarn_factors(keys, factor, yarn_truncates)
        stretch = math.log(max(factor, 1))
        usual = (1 + yarn_slope * stretch) / (1 + 0.1 * max(mscale_all_dim, 0) * stretch)
        magnitude *= _yarn_magnitude(keys.extra, usual)
    elif kind != "none":
        raise keys.unsupported(f"the RoPE scaling {kind!r}")
    if keys.has("rope_freqs.weight"):
        keys.beyond_appendix("rope_freqs.weight")
        if kind == "yarn":
            raise keys.unsupported("both YaRN and rope_freqs.weight")
        attributes["freq_factors"] = "rope_freqs.weight"
    return attributes if magnitude == 1 else attributes | {"attn_factor": magnitude}


def _yarn_magnitude(keys: Keys, usual: float) -> float:
    """llama.cpp's converter has one key for two settings: transformers' attention_factor, which replaces
    the usual magnitude, and attn_factor, which multiplies it and is published to cancel it."""
    stated = keys.number("rope.scaling.yarn_attn_factor", usual)
    # Only transformers has `truncate`, and every file that jaxir writes states it.
    if stated >= 1 or usual == 1 or keys.declares("rope.scaling.yarn_truncate"):
        return stated
    if not math.isclose(stated * usual, 1, rel_tol=1e-3):
        raise keys.unsupported(
            f"a rope.scaling.yarn_attn_factor of {stated:.4g}, which may replace YaRN's magnitude or "
            "multiply it (the model's folder says which),"
        )
    return stated * usual


def _yarn_factors(keys: Keys, factor: float, truncates: bool) -> list[float]:
    """Pairs that turn often in the original context are kept, slow ones slowed, and those between blended."""
    if keys.extra.number("rope.scaling.yarn_ext_factor", 1) != 1:
        raise keys.unsupported("a rope.scaling.yarn_ext_factor other than 1")
    size, theta = _dimensions(keys), keys.number("rope.freq_base", 10000, above=1)
    if not keys.declares("rope.scaling.original_context_length"):
        keys.beyond_appendix("YaRN but no original context length")
    original = keys.size("rope.scaling.original_context_length", keys.ctx)

    def pair_that_turns(key: str, default: float) -> float:
        turns = keys.extra.number(f"rope.scaling.{key}", default, above=0)
        return size * math.log(original / (turns * 2 * math.pi)) / (2 * math.log(theta))

    low, high = pair_that_turns("yarn_beta_fast", 32), pair_that_turns("yarn_beta_slow", 1)
    if keys.extra.flag("rope.scaling.yarn_truncate", truncates):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    slowed = np.clip((np.arange(size // 2) - low) / (high - low or 0.001), 0, 1)
    return (1 / (slowed / factor + (1 - slowed))).tolist()


def _dimensions(keys: Keys) -> int:
    return keys.size("rope.dimension_count", keys.head_dim, MAX_HEAD_DIM)
