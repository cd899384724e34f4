"""Where safetensors keep an MTP layer: Qwen's under mtp., and DeepSeek's and GLM's after the last layer."""

import re
from typing import Any

import numpy as np

from jaxir.convert.architectures.mtp import ARCHITECTURES, OWN
from jaxir.convert.architectures.qwen35 import RECURRENT
from jaxir.convert.checkpoint import Tensor

_ESSENTIAL = ("eh_proj", "enorm", "hnorm")
_OWN_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
    "shared_head.norm": "shared_head_norm",
    "shared_head.head": "shared_head_head",
    **{name: name for name in (*_ESSENTIAL, "embed_tokens")},
}


def mtp_as_first_layer(architecture: str, stored: dict[str, Tensor], layers: int) -> dict[str, Tensor]:
    """Its tensors under layer 0's names, to be converted like any layer's. Empty if there is none."""
    start = re.compile(rf"(model\.)?(language_model\.)?(layers\.{layers}\.|mtp\.(layers\.0\.|(?!layers\.)))")
    tensors = {}
    for name, tensor in stored.items():
        if found := start.match(name):
            own = _OWN_NAMES.get((rest := name[found.end() :]).removesuffix(".weight"))
            tensors[f"{OWN}{own}.weight" if own else f"model.layers.0.{rest}"] = tensor
    is_there = architecture in ARCHITECTURES and all(f"{OWN}{own}.weight" in tensors for own in _ESSENTIAL)
    return tensors if is_there else {}


def with_mtp_block(keys: dict[str, Any]) -> dict[str, Any]:
    """The keys of a model that stores such a layer. It is not recurrent."""
    flags = {RECURRENT: np.append(keys[RECURRENT], False)} if RECURRENT in keys else {}
    return keys | flags | {"block_count": keys["block_count"] + 1, "nextn_predict_layers": np.uint32(1)}
