"""A model of Llama 3 8B's shape with random weights, which needs no download."""

from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
from gguf import GGMLQuantizationType as Storage

from jaxir.convert.checkpoint import Checkpoint, Tensor
from jaxir.convert.noise import Noise
from jaxir.errors import JaxirError


class Shape(NamedTuple):
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    vocab: int
    ctx: int


LLAMA_8B = Shape(layers=32, width=4096, inner=14336, heads=32, kv_heads=8, vocab=128256, ctx=8192)


def llama(shape: Shape) -> Checkpoint:
    """`load` makes its Q8_0 matrices on the device. It has no tokenizer, and so runs on ids."""
    layers, width, inner, heads, kv_heads, vocab, ctx = shape
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": np.uint32(layers),
        "llama.context_length": np.uint32(ctx),
        "llama.embedding_length": np.uint32(width),
        "llama.feed_forward_length": np.uint32(inner),
        "llama.attention.head_count": np.uint32(heads),
        "llama.attention.head_count_kv": np.uint32(kv_heads),
        "llama.attention.layer_norm_rms_epsilon": np.float32(1e-5),
        "llama.rope.freq_base": np.float32(500_000),
    }
    gain, kv_width = Tensor.of(np.ones(width)), width // heads * kv_heads
    block = {
        "attn_norm": gain,
        "attn_q": _matrix(width, width),
        "attn_k": _matrix(kv_width, width),
        "attn_v": _matrix(kv_width, width),
        "attn_output": _matrix(width, width),
        "ffn_norm": gain,
        "ffn_gate": _matrix(inner, width),
        "ffn_up": _matrix(inner, width),
        "ffn_down": _matrix(width, inner),
    }
    tensors = {"token_embd": _matrix(vocab, width), "output_norm": gain, "output": _matrix(vocab, width)}
    tensors |= {f"blk.{i}.{name}": tensor for i in range(layers) for name, tensor in block.items()}
    return Checkpoint(Path("<synthetic>"), metadata, {f"{name}.weight": t for name, t in tensors.items()})


def _matrix(rows: int, columns: int) -> Noise:
    def read() -> NoReturn:
        raise JaxirError("a synthetic model's matrices exist only on the device")

    return Noise((rows, columns), Storage.Q8_0, read)
