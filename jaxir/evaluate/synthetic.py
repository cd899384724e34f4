"""Models of published shapes with random weights, which need no download."""

import zlib
from pathlib import Path
from typing import NamedTuple, NoReturn

import jax
import numpy as np
from gguf import GGMLQuantizationType as Storage

from jaxir.api.backends import default_kv_format
from jaxir.convert.checkpoint import Checkpoint, Tensor
from jaxir.convert.documents import plan_for
from jaxir.convert.noise import Noise
from jaxir.convert.packing import pack_model
from jaxir.errors import JaxirError
from jaxir.ops.backend import Backend
from jaxir.ops.formats import FORMATS
from jaxir.trace.model import Model

TYPES = (*FORMATS, "Q4_K_M")
_CONVOLUTION = 4
_PERIOD = 4  # of Qwen3.5's layers, the last of which has attention

Shapes = dict[str, tuple[int, ...]]


class Shape(NamedTuple):
    architecture: str
    layers: int
    width: int
    inner: int
    """Of the feed-forward layer, or of each expert."""
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    ctx: int
    experts: int = 0
    top_k: int = 0
    delta_heads: int = 0
    """DeltaNet's value heads. Two share a key, and each has half of `head_dim`."""


LLAMA_8B = Shape("llama", 32, 4096, 14336, heads=32, kv_heads=8, head_dim=128, vocab=128256, ctx=8192)
LLAMA_70B = LLAMA_8B._replace(layers=80, width=8192, inner=28672, heads=64)
QWEN3_30B_A3B = Shape(
    "qwen3moe",
    48,
    2048,
    768,
    heads=32,
    kv_heads=4,
    head_dim=128,
    vocab=151936,
    ctx=40960,
    experts=128,
    top_k=8,
)
QWEN35_9B = Shape(
    "qwen35", 32, 4096, 12288, heads=16, kv_heads=4, head_dim=256, vocab=248320, ctx=262144, delta_heads=32
)
SHAPES = {"llama-8b": LLAMA_8B, "qwen3-30b-a3b": QWEN3_30B_A3B, "qwen3.5-9b": QWEN35_9B}


def small(shape: Shape) -> Shape:
    """The same structure, just wide enough for every storage type and deep enough for a loop."""
    return shape._replace(
        layers=2 * _PERIOD if shape.delta_heads else 2,
        width=256,
        inner=256 if shape.experts else 512,
        heads=4,
        kv_heads=2,
        head_dim=64,
        vocab=320,
        ctx=512,
        experts=min(shape.experts, 8),
        top_k=min(shape.top_k, 2),
        delta_heads=min(shape.delta_heads, 8),
    )


def checkpoint(shape: Shape, type: str = "Q8_0") -> Checkpoint:
    """`load` makes its matrices on the device. It has no tokenizer, and so runs on ids."""
    if (mix := type.upper()) not in TYPES:
        raise JaxirError(f"the type must be one of {', '.join(TYPES)}, not {type!r}")
    table = shape.vocab, shape.width
    ends: Shapes = {"token_embd.weight": table, "output_norm.weight": (shape.width,), "output.weight": table}
    tensors = {name: _tensor(name, size, _storage(mix, name, 0, 1)) for name, size in ends.items()}
    for layer in range(shape.layers):
        for role, size in _layer(shape, layer).items():
            name = f"blk.{layer}.{role}"
            tensors[name] = _tensor(name, size, _storage(mix, role, layer, shape.layers))
    return Checkpoint(Path("<synthetic>"), _metadata(shape), tensors)


def abstract_model(shape: Shape, type: str, backend: Backend) -> Model:
    """With a `jax.ShapeDtypeStruct` for each array. It takes no memory, and is enough to compile with."""
    made_up, kv_format = checkpoint(shape, type), default_kv_format(backend, "fast")
    return jax.eval_shape(lambda: pack_model(made_up, plan_for(made_up), backend, kv_format))


def _metadata(shape: Shape) -> dict[str, object]:
    sizes = {
        "block_count": shape.layers,
        "context_length": shape.ctx,
        "embedding_length": shape.width,
        "feed_forward_length": shape.inner,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_dim,
    }
    if shape.experts:
        sizes |= {"expert_count": shape.experts, "expert_used_count": shape.top_k}
    if shape.delta_heads:
        sizes |= {
            "full_attention_interval": _PERIOD,
            "rope.dimension_count": shape.head_dim // 4,
            "ssm.conv_kernel": _CONVOLUTION,
            "ssm.state_size": shape.head_dim // 2,
            "ssm.group_count": shape.delta_heads // 2,
            "ssm.time_step_rank": shape.delta_heads,
            "ssm.inner_size": shape.delta_heads * shape.head_dim // 2,
        }
    numbers = {"attention.layer_norm_rms_epsilon": np.float32(1e-5), "rope.freq_base": np.float32(500_000)}
    keys = {key: np.uint32(size) for key, size in sizes.items()} | numbers
    named = {f"{shape.architecture}.{key}": value for key, value in keys.items()}
    return {"general.architecture": shape.architecture, **named}


def _layer(shape: Shape, layer: int) -> Shapes:
    width, inner = shape.width, shape.inner
    recurrent = shape.delta_heads and (layer + 1) % _PERIOD
    norms = "attn_norm", "post_attention_norm" if shape.delta_heads else "ffn_norm"
    shapes: Shapes = {f"{name}.weight": (width,) for name in norms}
    for name, size in {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}.items():
        if shape.experts:
            shapes[f"ffn_{name}_exps.weight"] = shape.experts, *size
        else:
            shapes[f"ffn_{name}.weight"] = size
    if shape.experts:
        shapes["ffn_gate_inp.weight"] = shape.experts, width
    return shapes | (_delta_net(shape) if recurrent else _attention(shape))


def _attention(shape: Shape) -> Shapes:
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    shapes: Shapes = {
        "attn_q.weight": (2 * queries if shape.delta_heads else queries, shape.width),  # with their gates
        "attn_k.weight": (keys, shape.width),
        "attn_v.weight": (keys, shape.width),
        "attn_output.weight": (shape.width, queries),
    }
    if shape.architecture != "llama":
        shapes |= {f"attn_{x}_norm.weight": (shape.head_dim,) for x in "qk"}
    return shapes


def _delta_net(shape: Shape) -> Shapes:
    heads, size = shape.delta_heads, shape.head_dim // 2
    return {
        "attn_qkv.weight": (2 * heads * size, shape.width),
        "attn_gate.weight": (heads * size, shape.width),
        "ssm_alpha.weight": (heads, shape.width),
        "ssm_beta.weight": (heads, shape.width),
        "ssm_conv1d.weight": (2 * heads * size, _CONVOLUTION),
        "ssm_a": (heads,),
        "ssm_dt.bias": (heads,),
        "ssm_norm.weight": (size,),
        "ssm_out.weight": (shape.width, heads * size),
    }


def _storage(type: str, role: str, layer: int, layers: int) -> Storage:
    """As in llama.cpp, routers stay in F32. Its Q4_K_M has Q6_K for the output, and for the values and the
    down projection of the first and last eighth of the layers and of every third between. The other values of
    a 70B model are in Q5_K."""
    if role == "ffn_gate_inp.weight":
        return Storage.F32
    if type != "Q4_K_M":
        return Storage[type]
    favoured = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    sensitive = role.startswith(("attn_v", "attn_qkv", "ffn_down"))
    if role == "output.weight" or (favoured and sensitive):
        return Storage.Q6_K
    return Storage.Q5_K if role.startswith("attn_v") and layers == LLAMA_70B.layers else Storage.Q4_K


def _tensor(name: str, shape: tuple[int, ...], storage: Storage) -> Tensor:
    def read() -> NoReturn:
        raise JaxirError("a synthetic model's matrices exist only on the device")

    seed = zlib.crc32(name.encode())
    if len(shape) > 1 and "ssm_conv1d" not in name:
        return Noise(shape, storage, read, seed)
    low, high = (0.5, 1.5) if "norm" in name else (-0.5, 0) if name.endswith("ssm_a") else (-1, 1)
    return Tensor.of(np.random.default_rng(seed).uniform(low, high, shape))
