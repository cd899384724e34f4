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
_UNREAD = {  # and more for each of these architectures
    **dict.fromkeys(("llama", "phi3", "mistral3"), ("attention.sliding_window",)),
    **dict.fromkeys(("gemma2", "gemma3"), ("attention.scale",)),
    **dict.fromkeys(("qwen2moe", "qwen3moe"), ("expert_weights_norm",)),
    "smollm3": ("attention.sliding_window", "attention.rope_pattern"),
    "olmo2": ("rope.freq_base_swa",),
}
_READ = {"mistral3": ("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow")}
"""The exceptions to `_YARN`."""
_REFUSED = {
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe", "olmo2"), ("blk.0.attn_output.bias",)),
    "smollm3": ("blk.0.attn_output.bias", "blk.0.ffn_up.bias", "rope_freqs.weight"),
    "mamba": ("blk.0.ssm_in.bias",),
}
"""Tensors with which llama.cpp does not load a file."""


def llama_cpp_differences(checkpoint: Checkpoint) -> Iterator[str]:
    """What llama.cpp does otherwise with a file whose metadata builds its graph. Each ends a sentence."""
    name = str(checkpoint.metadata["general.architecture"])
    if name not in gguf.MODEL_ARCH_NAMES.values():
        yield f"does not know the architecture {name}"
        return
    keys, graph = Keys(checkpoint, name, strict=False), _graph(checkpoint)
    for key, assumed in (_YARN | dict.fromkeys(_UNREAD.get(name, ()))).items():
        if key in _READ.get(name, ()):
            continue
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
    yield from (f"refuses the tensor {tensor}" for tensor in _REFUSED.get(name, ()) if keys.has(tensor))
    if name == "glm4moe" and not keys.integer("expert_shared_count", 1):
        yield "needs a shared expert"
    if name == "olmo2" and not (keys.has("output.weight") and keys.heads * keys.head_dim == keys.width):
        yield "needs an output.weight, and heads that together have the model's width"


def _graph(checkpoint: Checkpoint) -> tuple[ir.Node, ...]:
    return ir.parse_document(build_document(checkpoint)).nodes
