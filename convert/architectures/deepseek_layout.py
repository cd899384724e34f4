"""One matrix makes each head's key and value from DeepSeek's latent. The graph has two, the key's transposed.

Folders hold the one matrix, attn_kv_b, and so do GGUF files from before llama.cpp cached the latent.
"""

from dataclasses import replace

import gguf
import numpy as np

from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.weights import mapped, rearranged
from jaxir.convert.checkpoint import Checkpoint, Tensor
from jaxir.errors import JaxirError

JOINED = ".attn_kv_b.weight"


def split(name: str, joined: Tensor, heads: int, key: int, value: int, rank: int) -> dict[str, Tensor]:
    """attn_k_b and attn_v_b. A shape that does not fit is a ValueError.

    Quantised blocks run along rows, so the values' stay as they are, but the keys' become F32.
    """
    if joined.shape != (heads * (key + value), rank):
        raise ValueError(name)

    def rows(start: int, count: int) -> Tensor:
        def read() -> np.ndarray:
            return joined.read().reshape(heads, key + value, -1)[:, start : start + count].copy()

        return Tensor((heads, count, rank), joined.storage, read)

    is_quantised = gguf.GGML_QUANT_SIZES[joined.storage][0] > 1
    keys = mapped(rows(0, key), np.ascontiguousarray) if is_quantised else rows(0, key)
    return {
        name.replace("kv_b", "k_b"): rearranged(keys, lambda w: w.swapaxes(1, 2)),
        name.replace("kv_b", "v_b"): rows(key, value),
    }


def upgrade(keys: Keys, checkpoint: Checkpoint) -> Checkpoint:
    """An older file as the converter writes it today. Some forks kept two matrices beside the one."""
    if not keys.has("blk.0" + JOINED) or keys.declares("attention.key_length_mla"):
        return checkpoint
    if keys.has("blk.0.attn_kv_b.scale"):
        raise keys.unsupported("a scale beside attn_kv_b")
    rank, turned = (
        keys.size("attention.kv_lora_rank"),
        keys.size("rope.dimension_count", limit=keys.head_dim - 1),
    )
    value = keys.size("attention.value_length")
    tensors = dict(checkpoint.tensors)
    for name in [name for name in tensors if name.endswith(JOINED)]:
        try:
            tensors |= split(name, tensors.pop(name), keys.heads, keys.head_dim - turned, value, rank)
        except ValueError:
            shape = list(checkpoint.tensors[name].shape)
            raise JaxirError(
                f"tensor {name!r} in {checkpoint.path} has the shape {shape}, which does not fit its metadata"
            ) from None
    sizes = {
        "key_length_mla": keys.head_dim,
        "value_length_mla": value,
        "key_length": rank + turned,
        "value_length": rank,
        "head_count_kv": 1,
    }
    stated = {f"{keys.architecture}.attention.{key}": np.uint32(size) for key, size in sizes.items()}
    return replace(checkpoint, metadata={**checkpoint.metadata, **stated}, tensors=tensors)
