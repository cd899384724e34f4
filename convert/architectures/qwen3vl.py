"""Reads the text model of Qwen3-VL. In a text its RoPE's three axes hold one position, so it is Qwen3."""

from typing import Any

import numpy as np

from jaxir.convert.architectures import qwen, qwen_moe
from jaxir.convert.architectures.config import Config, Source, head_dim
from jaxir.convert.architectures.weights import rearranged
from jaxir.convert.checkpoint import Tensor

_DEFAULTS = {"rope_theta": 500000, "max_position_embeddings": 128000}
_GATE_UP, _DOWN = ".experts.gate_up_proj", ".experts.down_proj"


def _image_keys(config: Config) -> dict[str, Any]:
    """For llama.cpp. It deals pairs to the axes in turn and does not turn those that are left over."""
    pairs, vision = int(head_dim(config)) // 2, config.section("vision_config")
    stacked = vision.integers("deepstack_visual_indexes") if vision.has("deepstack_visual_indexes") else []
    return {
        "rope.dimension_sections": np.array([*(len(range(n, pairs, 3)) for n in range(3)), 0], np.int32),
        "n_deepstack_layers": np.uint32(len(stacked)),
    }


def _keys(config: Config) -> dict[str, Any]:
    return qwen.metadata(config) | _image_keys(config)


def _moe_keys(config: Config) -> dict[str, Any]:
    """transformers always renormalises here."""
    return qwen_moe.QWEN3.keys(config.replacing({"norm_topk_prob": True})) | _image_keys(config)


def _with_outputs_first(config: Config, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The published experts are transposed, unlike those that transformers saves. One may be square."""
    width, inner = config.count("hidden_size"), config.count("moe_intermediate_size")
    ending, shape = (_DOWN, (inner, width)) if inner != width else (_GATE_UP, (width, 2 * inner))
    if not any(name.endswith(ending) and tensor.shape[1:] == shape for name, tensor in tensors.items()):
        return tensors
    return tensors | {
        name: rearranged(tensor, lambda w: w.swapaxes(1, 2))
        for name, tensor in tensors.items()
        if name.endswith((_GATE_UP, _DOWN)) and len(tensor.shape) == 3
    }


SOURCES = tuple(
    Source(name, _keys, defaults=_DEFAULTS | {"head_dim": 128}) for name in ("qwen3_vl", "qwen3_vl_text")
)
MOE_SOURCES = tuple(
    Source(name, _moe_keys, prepare=_with_outputs_first, defaults=_DEFAULTS)
    for name in ("qwen3_vl_moe", "qwen3_vl_moe_text")
)
