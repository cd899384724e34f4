"""Packs a file's tensors into a Model's stacks, one tensor at a time and a few rows at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
from jaxtyping import Shaped

from jaxir.convert.blocks import Fields, split_fields
from jaxir.convert.checkpoint import Checkpoint, Tensor
from jaxir.errors import JaxirError
from jaxir.ops.formats import FORMATS, Format
from jaxir.ops.mode import Mode
from jaxir.ops.packed import TILE, Planar, Stack, Tiled, interleave
from jaxir.progress import track
from jaxir.text.lexicon import Lexicon
from jaxir.trace.model import Model
from jaxir.trace.plan import Plan

_CHUNK_BYTES = 2**19  # of rows repacked at once, which then stay in the processor's cache


def pack_model(checkpoint: Checkpoint, plan: Plan, mode: Mode, kv_format: str) -> Model:
    matrices, arrays = {}, {}
    for name, spec in track(plan.stacks.items(), "Loading weights", len(plan.stacks)):
        tensors = [checkpoint.tensors[each] for each in spec.tensors]
        if spec.matrix:
            matrices[name] = pack_stack(tensors, spec.matrix, tiled=mode.native)
        else:
            arrays[name] = jax.device_put(np.stack([tensor.values().ravel() for tensor in tensors]))
    return Model(matrices, arrays, plan, mode, kv_format, Lexicon(checkpoint.metadata, plan.vocab))


def packed_bytes(tensors: Mapping[str, Tensor], plan: Plan) -> int:
    """The memory that the weights take once loaded. Refuses a storage type that cannot be."""
    total = 0
    for spec in plan.stacks.values():
        for name in spec.tensors:
            tensor = tensors[name]
            if not (format := FORMATS.get(tensor.storage.name)):
                raise JaxirError(
                    f"tensor {name!r} has the storage type {tensor.storage.name}, which is not supported; "
                    f"these are: {', '.join(FORMATS)}"
                )
            total += math.prod(_tiled_shape(format, spec.matrix) if spec.matrix else (4, *tensor.shape))
    return total


def pack_stack(tensors: Sequence[Tensor], shape: tuple[int, int, int], tiled: bool) -> Stack:
    by_format: dict[Format, list[Tensor]] = {}
    places = []
    for tensor in tensors:
        same = by_format.setdefault(format := FORMATS[tensor.storage.name], [])
        places.append((list(by_format).index(format), len(same)))
        same.append(tensor)
    if tiled:
        return Stack(tuple(_tiled(*part, shape) for part in by_format.items()), tuple(places), shape)
    return Stack(tuple(_planar(*part, shape) for part in by_format.items()), tuple(places), shape)


def _tiled_shape(format: Format, shape: tuple[int, int, int]) -> tuple[int, int, int, int]:
    choices, rows, columns = shape
    return choices, -(-rows // TILE), -(-columns // format.block), TILE * format.block_bytes


def _tiled(format: Format, tensors: Sequence[Tensor], shape: tuple[int, int, int]) -> Tiled:
    tiles = _allocate((len(tensors), *_tiled_shape(format, shape)), np.dtype(np.uint8))
    for (member, choice, rows), fields in _chunks(format, tensors, shape):
        interleave(format, fields, tiles[member, choice, rows.start // TILE : rows.stop // TILE])
    return Tiled(jax.device_put(tiles, may_alias=True), format)


def _planar(format: Format, tensors: Sequence[Tensor], shape: tuple[int, int, int]) -> Planar:
    blocks = -(-shape[2] // format.block)
    arrays = {
        name: _allocate((len(tensors), *shape[:2], blocks * spec.size), spec.dtype)
        for name, spec in format.fields.items()
    }
    for where, fields in _chunks(format, tensors, shape):
        for name, values in fields.items():
            arrays[name][where] = values
    return Planar(jax.device_put(arrays, may_alias=True), format)


def _chunks(
    format: Format, tensors: Sequence[Tensor], shape: tuple[int, int, int]
) -> Iterator[tuple[tuple[int, int, slice], Fields]]:
    for member, tensor in enumerate(tensors):
        for choice, matrix in enumerate(tensor.read().reshape(*shape[:2], -1)):
            step = max(_CHUNK_BYTES // matrix[0].nbytes // TILE, 1) * TILE
            for start in range(0, len(matrix), step):
                rows = slice(start, start + step)
                yield (member, choice, rows), split_fields(format, matrix[rows])


def _allocate(shape: tuple[int, ...], dtype: np.dtype) -> Shaped[np.ndarray, "..."]:
    """Aligned so that JAX's CPU back end adopts it without a copy. NumPy asks for huge pages."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)
