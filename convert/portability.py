"""Finds the settings of a model that llama.cpp would overlook, and so give other results for."""

from collections.abc import Iterator
from dataclasses import replace

import gguf
import numpy as np

from jaxir import ir
from jaxir.convert.architectures import build_document
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.checkpoint import Checkpoint

_YARN = {
    "rope.scaling.yarn_attn_factor": None,
    "rope.scaling.yarn_beta_fast": None,
    "rope.scaling.yarn_beta_slow": None,
    "rope.scaling.yarn_truncate": np.True_,
}
"""Keys that llama.cpp never reads. It acts as if each had this value, or were absent."""
_UNREAD = {  # and one more for each of these architectures
    **dict.fromkeys(("llama", "phi3"), "attention.sliding_window"),
    **dict.fromkeys(("gemma2", "gemma3"), "attention.scale"),
    **dict.fromkeys(("qwen2moe", "qwen3moe"), "expert_weights_norm"),
}


def llama_cpp_differences(checkpoint: Checkpoint) -> Iterator[str]:
    """What llama.cpp does otherwise with a file whose metadata builds its graph. Each ends a sentence."""
    name = str(checkpoint.metadata["general.architecture"])
    if name not in gguf.MODEL_ARCH_NAMES.values():
        yield f"does not know the architecture {name}"
        return
    keys, graph = Keys(checkpoint, name, strict=False), _graph(checkpoint)
    for key, assumed in (_YARN | {_UNREAD[name]: None} if name in _UNREAD else _YARN).items():
        if not keys.declares(key) or (key == "attention.sliding_window" and keys.integer(key) >= keys.ctx):
            continue
        metadata = {**checkpoint.metadata, f"{name}.{key}": assumed}
        if (
            _graph(replace(checkpoint, metadata={k: v for k, v in metadata.items() if v is not None}))
            != graph
        ):
            yield f"ignores {name}.{key}"
    if keys.has("rope_factors_long.weight"):
        yield "picks LongRoPE's factors by the size of its context, not by the length of the text"
    if keys.has("blk.0.ssm_in.bias"):
        yield "refuses the biases of Mamba's projections"


def _graph(checkpoint: Checkpoint) -> tuple[ir.Node, ...]:
    return ir.parse_document(build_document(checkpoint)).nodes
