"""Llama. Files of that architecture also hold Mistral, with its window, and Mixtral, with its experts."""

from typing import Any

import numpy as np

from jaxir.convert.architectures import decoder, feed_forward
from jaxir.convert.architectures.config import Config, Source, decoder_keys, head_dim, multimodal
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json
from jaxir.convert.architectures.rope_config import SCALINGS, llama3_factors, rope_keys
from jaxir.convert.architectures.weights import rearranged
from jaxir.convert.checkpoint import Tensor


def build(keys: Keys) -> Json:
    return with_feed_forward(keys, mlp(keys))


def mlp(keys: Keys) -> list[Json]:
    if keys.integer("expert_count", 0) and keys.has(BLOCK + "ffn_gate_inp.weight"):
        return [feed_forward.experts(keys, renormalise=True)]
    return feed_forward.gated(keys)


def with_feed_forward(keys: Keys, layer: list[Json]) -> Json:
    return decoder.llama_like(keys, "interleaved", layer, keys.integer("attention.sliding_window", 0))


def metadata(config: Config) -> dict[str, Any]:
    config.require("hidden_act", "silu")
    return decoder_keys(config) | rope_keys(config, (*SCALINGS, "llama3"))


def _convert(config: Config, name: str, tensor: Tensor) -> dict[str, Tensor]:
    if ".attn_q." not in name and ".attn_k." not in name:
        return {name: tensor}
    return {name: rearranged(tensor, lambda w: _interleaved(w, int(head_dim(config))))}


def order(keys: Keys, kind: str, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return _interleaved(rows, keys.head_dim) if kind in ("attn_q", "attn_k") else rows, columns


def _interleaved(w: np.ndarray, size: int) -> np.ndarray:
    """transformers pairs dimension j of a head with j + half; GGUF's llama pairs neighbours."""
    return w.reshape(-1, 2, size // 2, *w.shape[1:]).swapaxes(1, 2).reshape(w.shape)


SOURCE = Source("llama", metadata, _convert, llama3_factors)
VISION_SOURCES = [multimodal(name, SOURCE) for name in ("idefics3", "smolvlm")]
