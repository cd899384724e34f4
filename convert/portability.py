"""Finds the settings of a model that llama.cpp would overlook, and so give other results for."""

from collections.abc import Iterator
from dataclasses import replace

import gguf
import numpy as np

from jaxir import ir
from jaxir.convert.architectures import build_document, delta_net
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
    **dict.fromkeys(("qwen2moe", "qwen3moe", "qwen3next"), ("expert_weights_norm",)),
    "lfm2moe": ("expert_weights_norm", "expert_weights_scale"),
    "smollm3": ("attention.sliding_window", "attention.rope_pattern"),
    "olmo2": ("rope.freq_base_swa",),
}
_READ = {"mistral3": ("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow")}
"""The exceptions to `_YARN`."""
_REFUSED = {
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe", "olmo2"), ("attn_output.bias",)),
    **dict.fromkeys(("mamba", "granitehybrid", "nemotron_h"), ("ssm_in.bias",)),
    **dict.fromkeys(("lfm2", "lfm2moe"), ("shortconv.conv.bias",)),
    "smollm3": ("attn_output.bias", "ffn_up.bias", "rope_freqs.weight"),
    "qwen3next": ("attn_output.bias", "ffn_up.weight"),
    "nemotron_h_moe": ("ssm_in.bias", "ffn_up_shexp.bias", "ffn_up.weight"),
}
"""How the names end of tensors with which llama.cpp does not load a file."""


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
    for ending in _REFUSED.get(name, ()):
        if tensor := next((each for each in checkpoint.tensors if each.endswith(ending)), None):
            yield f"refuses the tensor {tensor}"
    if name == "granitehybrid" and keys.integer("ssm.inner_size") != 2 * keys.width:
        yield "needs Mamba-2 layers of twice the model's width"
    if name == "qwen3next":
        _, heads, key_size, width = delta_net.sizes(keys)
        if width != heads * key_size:
            yield "needs DeltaNet's keys and values to be of one size"
    if name == "glm4moe" and not keys.integer("expert_shared_count", 1):
        yield "needs a shared expert"
    if name == "olmo2" and not (keys.has("output.weight") and keys.heads * keys.head_dim == keys.width):
        yield "needs an output.weight, and heads that together have the model's width"


def _graph(checkpoint: Checkpoint) -> tuple[ir.Node, ...]:
    return ir.parse_document(build_document(checkpoint)).nodes
