"""Reads RWKV-7 from safetensors, under flash-linear-attention's names or under its authors' own."""

import re
from typing import Any

import numpy as np

from jaxir.convert.architectures.config import Config, Source
from jaxir.convert.architectures.rwkv7 import CONTEXT, MIXES
from jaxir.convert.architectures.weights import rearranged, stacked
from jaxir.convert.checkpoint import Tensor
from jaxir.errors import JaxirError

_PREFIX = re.compile(r"^(model|rwkv7?)\.")
_BLOCK = r"(?:blocks|layers)\.([0-9]+)\."
_TIME, _CHANNEL = _BLOCK + r"(?:att|attn|attention)\.", _BLOCK + r"(?:ffn|feed_forward)\."
_NAMES = {
    r"(emb|embeddings)\.weight": "token_embd.weight",
    r"(lm_)?head\.weight": "output.weight",
    r"(?:ln_out|norm)\.(\w+)": r"output_norm.\1",
    _BLOCK + r"(?:ln0|pre_norm)\.(\w+)": r"token_embd_norm.\2",
    _BLOCK + r"(?:ln1|attn_norm)\.(\w+)": r"blk.\1.attn_norm.\2",
    _BLOCK + r"(?:ln2|ffn_norm)\.(\w+)": r"blk.\1.attn_norm_2.\2",
    _TIME + r"(?:ln_x|g_norm)\.(\w+)": r"blk.\1.time_mix_ln.\2",
    _TIME + "x_x": r"blk.\1.time_mix_lerp_fused.weight",
    _TIME + r"x_(\w)": r"blk.\1.time_mix_lerp_\2.weight",
    _TIME + "([wavg][012]|k_k|k_a|r_k)": r"blk.\1.time_mix_\2.weight",
    _TIME + r"(\w)_lora\.lora\.2\.bias": r"blk.\1.time_mix_\g<2>0.weight",
    _TIME + r"(\w)_lora\.lora\.0\.weight": r"blk.\1.time_mix_\g<2>1.weight",
    _TIME + r"(\w)_lora\.lora\.2\.weight": r"blk.\1.time_mix_\g<2>2.weight",
    **{
        _TIME + rf"(?:{role}|{role[0]}_proj)\.weight": rf"blk.\1.time_mix_{role}.weight"
        for role in ("receptance", "key", "value", "output")
    },
    _CHANNEL + "x_k": r"blk.\1.channel_mix_lerp_k.weight",
    _CHANNEL + r"(key|value)\.weight": r"blk.\1.channel_mix_\2.weight",
}
_TRANSPOSED = re.compile(_TIME + "[wavg][12]")  # the authors store these as [in, out]
_VECTOR = re.compile(r".*_([wav]0|k_k|k_a|r_k|lerp_\w)\.weight")
_RANKS = {"decay": "decay", "iclr": "a", "value_residual_mix": "v", "gate": "gate"}


def _keys(config: Config) -> dict[str, Any]:
    config.require("attn", None)
    config.require("hidden_act", "sqrelu")
    config.require("norm_first", True)
    config.require("norm_bias", True)
    width, eps = int(config.count("hidden_size")), float(config.number("layer_norm_epsilon", 1e-5))
    return {
        "block_count": config.count("num_hidden_layers"),
        "context_length": np.uint32(CONTEXT),
        "embedding_length": np.uint32(width),
        "feed_forward_length": config.count("intermediate_size", 4 * width),
        "attention.head_count": np.uint32(0),
        "attention.layer_norm_epsilon": config.number("norm_eps", eps),
        "wkv.head_size": config.count("head_size" if config.has("head_size") else "head_dim", 64),
        **{
            f"attention.{key}_lora_rank": config.count(f"{name}_low_rank_dim")
            for key, name in _RANKS.items()
            if config.has(f"{name}_low_rank_dim")
        },
    }


def prepare(config: Config, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tensors under GGUF's names and in its shapes. Any that is not RWKV-7's keeps its name."""
    tensors = dict(_converted(*each) for each in stored.items())
    for first in [name for name in tensors if name.endswith(".time_mix_lerp_r.weight")]:
        names = [first.replace("lerp_r", f"lerp_{letter}") for letter in MIXES]
        parts = [tensors.pop(name) for name in names if name in tensors]
        if len(parts) < len(MIXES) or len({(part.shape, part.storage) for part in parts}) > 1:
            raise JaxirError(f"{config.path.parent}: x_r to x_g of {first!r} must all be there, and be alike")
        tensors[first.replace("lerp_r", "lerp_fused")] = stacked(parts)
    for name, tensor in tensors.items():
        if name.endswith(".time_mix_lerp_fused.weight"):
            tensors[name] = rearranged(tensor, lambda w: np.atleast_2d(w)[:, None, None])
    for n in range(3):  # llama.cpp insists on these, in those shapes, though nothing reads them
        if stand_in := tensors.get(f"blk.0.time_mix_a{n}.weight"):
            tensors[f"blk.0.time_mix_v{n}.weight"] = stand_in
    return tensors


def gguf_name(name: str) -> str:
    plain = _PREFIX.sub("", name)
    matches = (match.expand(new) for old, new in _NAMES.items() if (match := re.fullmatch(old, plain)))
    return next(matches, name)


def _converted(stored: str, tensor: Tensor) -> tuple[str, Tensor]:
    name, plain = gguf_name(stored), _PREFIX.sub("", stored)
    if _TRANSPOSED.fullmatch(plain):
        return name, rearranged(tensor, np.transpose)
    return name, rearranged(tensor, np.ravel) if _VECTOR.fullmatch(name) else tensor


SOURCE = Source("rwkv7", _keys, prepare=prepare)
