"""Reads Qwen3-Next, which has Qwen3.5's graph but one matrix for DeltaNet's q, k, v and gate."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxir.convert.architectures import delta_net, qwen35_source
from jaxir.convert.architectures.config import Config
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.weights import renamed
from jaxir.convert.checkpoint import Checkpoint, Tensor

_JOINED = ".ssm_in.weight"
_DENSE_LAYERS = {r"(?:model\.)?layers\.([0-9]+)\.mlp\.(gate|up|down)_proj\.weight": r"blk.\1.ffn_\2.weight"}
"""gguf-py has no names for these."""


def rows_by_matrix(name: str, sizes: tuple[int, int, int, int]) -> dict[str, np.ndarray]:
    """Where attn_qkv and attn_gate lie in ssm_in, which has q, k, v and z for one key head after another.

    `sizes` are those of `delta_net.sizes`.
    """
    key_heads, _, key_size, width = sizes
    rows = 2 * (key_heads * key_size + width)
    edges = np.cumsum([key_size, key_size, width // key_heads])
    *qkv, z = (part.ravel() for part in np.split(np.arange(rows).reshape(key_heads, -1), edges, axis=1))
    block = name.removesuffix(_JOINED)
    return {f"{block}.attn_qkv.weight": np.concatenate(qkv), f"{block}.attn_gate.weight": z}


def upgrade(keys: Keys, checkpoint: Checkpoint) -> Checkpoint:
    """The first GGUF files kept the matrix whole."""
    tensors = dict(checkpoint.tensors)
    for name in [name for name in tensors if name.endswith(_JOINED)]:
        try:
            tensors |= _separated(name, tensors.pop(name), delta_net.sizes(keys))
        except ValueError:
            raise keys.unsupported(f"a {name} of the shape {list(checkpoint.shapes[name])}") from None
    return replace(checkpoint, tensors=tensors)


def _separated(name: str, tensor: Tensor, sizes: tuple[int, int, int, int]) -> dict[str, Tensor]:
    """Rows are whole blocks, so any storage type will do. A shape that does not fit is a ValueError."""
    (rows, columns), (key_heads, _, key_size, width) = tensor.shape, sizes
    if rows != 2 * (key_heads * key_size + width):
        raise ValueError(tensor.shape)

    def read(picked: np.ndarray) -> np.ndarray:
        return tensor.read()[picked]

    parts = rows_by_matrix(name, sizes).items()
    return {part: Tensor((len(at), columns), tensor.storage, partial(read, at)) for part, at in parts}


def _keys(config: Config) -> dict[str, Any]:
    keys = qwen35_source.moe_keys(config) | {"expert_weights_norm": config.flag("norm_topk_prob", True)}
    return {key: value for key, value in keys.items() if key != "rope.dimension_sections"}


def _convert(config: Config, name: str, tensor: Tensor) -> dict[str, Tensor]:
    if not name.endswith(_JOINED):
        return qwen35_source.convert_values(config, name, tensor)
    key_heads, heads, key_size, size = (
        int(config.count(f"linear_{each}"))
        for each in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    )
    return _separated(name, tensor, (key_heads, heads, key_size, heads * size))


SOURCE = replace(
    qwen35_source.MOE_SOURCES[0],
    model_type="qwen3_next",
    keys=_keys,
    convert=_convert,
    prepare=lambda _, tensors: renamed(tensors, _DENSE_LAYERS),
)
