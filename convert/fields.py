"""Reads a matrix, or one device's share of it, as the fields of its format, a few rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxir.convert.blocks import Fields, join_fields, split_fields
from jaxir.convert.checkpoint import Tensor
from jaxir.ops.formats import FORMATS, Format
from jaxir.ops.packed import TILE, Split

_CHUNK_BYTES = 2**19  # of rows repacked at once, which then stay in the processor's cache


class Share(NamedTuple):
    """One of `shares` equal parts of a tensor."""

    split: Split = Split.ROWS
    number: int = 0
    shares: int = 1

    def shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(size // self.shares if axis == self.split else size for axis, size in enumerate(whole))

    def of(self, array: Any) -> np.ndarray:
        size = array.shape[self.split] // self.shares
        window = slice(self.number * size, (self.number + 1) * size)
        return np.asarray(array[(slice(None),) * self.split + (window,)])


WHOLE = Share()


@dataclass(frozen=True)
class PlanarTensor(Tensor):
    """A tensor that is stored in the canonical layout, and not as ggml's blocks."""

    fields: Callable[[Share], Fields]
    """Each as [choices, rows, elements]."""

    @staticmethod
    def from_fields(
        shape: tuple[int, ...], format: Format, fields: Callable[[Share], Fields]
    ) -> "PlanarTensor":
        def read() -> np.ndarray:
            stored = gguf.quant_shape_to_byte_shape(shape, storage)
            rows = join_fields(
                format, {name: a.reshape(-1, a.shape[-1]) for name, a in fields(WHOLE).items()}
            )
            return np.ascontiguousarray(rows[:, : stored[-1]]).reshape(stored)

        storage = gguf.GGMLQuantizationType[format.name]
        return PlanarTensor(shape, storage, read, fields)


def read_chunks(
    tensor: Tensor, shape: tuple[int, int, int], format: Format, share: Share = WHOLE
) -> Iterator[tuple[int, slice, Fields]]:
    """A choice, some whole tiles' worth of its rows, and their fields. `format` is the tensor's, or BF16."""
    stored, (choices, rows, columns) = FORMATS[tensor.storage.name], share.shape(shape)
    planar = tensor.fields(share) if isinstance(tensor, PlanarTensor) else None
    source = planar or {"blocks": share.of(tensor.read().reshape(*shape[:2], -1))}
    step = max(_CHUNK_BYTES // (-(-columns // stored.block) * stored.block_bytes) // TILE, 1) * TILE
    for choice in range(choices):
        for start in range(0, rows, step):
            fields = {name: array[choice, start : start + step] for name, array in source.items()}
            if planar:
                fields = {name: np.ascontiguousarray(array) for name, array in fields.items()}
            else:
                fields = split_fields(stored, np.ascontiguousarray(fields["blocks"]))
            if format != stored:
                fields = {"values": np.asarray(_as_bf16(stored, fields))}
            yield choice, slice(start, start + step), fields


@partial(jax.jit, static_argnums=0)
def _as_bf16(format: Format, fields: dict[str, Array]) -> Array:
    return format.dequantize(fields).astype(jnp.bfloat16).view(jnp.uint16)
