"""Packs a file's tensors into a Model's stacks, a few rows at a time."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Shaped

from jaxir import host
from jaxir.convert.checkpoint import Checkpoint, Tensor
from jaxir.convert.fields import WHOLE, Share, read_chunks
from jaxir.convert.noise import Noise, random_part
from jaxir.convert.scales import ScaledTensor
from jaxir.errors import JaxirError
from jaxir.ops.backend import Backend
from jaxir.ops.formats import FORMATS, Format
from jaxir.ops.mesh import TENSOR, along, placement, put, replicated_on
from jaxir.ops.native.backend import CPU
from jaxir.ops.packed import TILE, Planar, Split, Stack, Tiled, interleave, stack_axes
from jaxir.progress import track
from jaxir.text.lexicon import Lexicon
from jaxir.trace.model import Model
from jaxir.trace.plan import Plan
from jaxir.trace.sharding import preferred_splits

Shape = tuple[int, int, int]

_MOST_THREADS = 4  # each has a whole tensor open


def pack_model(
    checkpoint: Checkpoint,
    plan: Plan,
    backend: Backend,
    kv_format: str,
    widen: Collection[str] = (),
    shared: Mapping[str, Stack] | None = None,
) -> Model:
    """`widen` names the stacks whose quantised matrices become bf16. Those in `shared` are packed already."""
    matrices, arrays, mesh = {}, {}, backend.mesh
    splits = _splits(checkpoint.tensors, plan, mesh)
    for name, spec in track(plan.stacks.items(), "Loading weights", len(plan.stacks)):
        tensors = [checkpoint.tensors[each] for each in spec.tensors]
        if shared and name in shared:
            matrices[name] = shared[name]
        elif spec.matrix:
            matrices[name] = pack_stack(
                tensors, spec.matrix, backend.tiled, name in widen, mesh, splits.get(name)
            )
        else:
            values = np.stack([tensor.values().ravel() for tensor in tensors])
            arrays[name] = put(values, replicated_on(mesh))
    lexicon = Lexicon(checkpoint.metadata, plan.vocab, checkpoint.path.absolute())
    return Model(matrices, arrays, plan, backend, kv_format, lexicon)


def packed_bytes(tensors: Mapping[str, Tensor], plan: Plan) -> int:
    """The memory that the weights take once loaded. Refuses a storage type that cannot be."""
    return sum(stack_bytes(tensors, plan, CPU))


def stack_bytes(
    tensors: Mapping[str, Tensor], plan: Plan, backend: Backend, widen: Collection[str] = ()
) -> Iterator[int]:
    """The memory that each stack takes on one device."""
    for name in (name for spec in plan.stacks.values() for name in spec.tensors):
        if (storage := _stored(tensors[name]).storage.name) not in FORMATS:
            raise JaxirError(
                f"tensor {name!r} has the storage type {storage}, which is not supported; "
                f"these are: {', '.join(FORMATS)}"
            )

    def size(tensor: Tensor, shape: Shape | None, widened: bool) -> int:
        if not shape:
            return 4 * math.prod(tensor.shape)
        choices, tiles, blocks, tile_bytes = _tiled_shape(_format(tensor, widened), shape)
        return choices * (tiles * TILE if backend.tiled else shape[1]) * blocks * tile_bytes // TILE

    splits = _splits(tensors, plan, backend.mesh)
    for name, spec in plan.stacks.items():
        total = sum(size(tensors[each], spec.matrix, name in widen) for each in spec.tensors)
        yield total // backend.mesh.shape[TENSOR] if backend.mesh and name in splits else total


def pack_stack(
    tensors: Sequence[Tensor],
    shape: Shape,
    tiled: bool,
    widen: bool = False,
    mesh: Mesh | None = None,
    split: Split | None = None,
) -> Stack:
    by_format: dict[Format, list[Tensor]] = {}
    places, scales = [], {}
    for member, tensor in enumerate(tensors):
        same = by_format.setdefault(format := _format(tensor, widen), [])
        places.append((list(by_format).index(format), len(same)))
        if isinstance(tensor, ScaledTensor) and format == _format(tensor):  # or else the product is rounded
            scales[member], tensor = tensor.scale, tensor.matrix
        same.append(tensor)
    sharding = placement(mesh, *stack_axes(split)) if mesh else None

    def part(format: Format, members: Sequence[Tensor]) -> Planar | Tiled:
        if noise := [each for each in members if isinstance(each, Noise)]:
            return random_part(format, noise, shape, tiled, sharding)
        if tiled:
            return _tiled(format, members, shape)
        if sharding and split is not None:
            return _divided(format, members, shape, sharding, split)
        return Planar(put(_fields(format, members, shape), sharding), format)

    parts = tuple(part(*each) for each in by_format.items())
    return Stack(parts, tuple(places), shape, split, _scales(scales, (len(tensors), shape[0]), mesh))


def _scales(given: Mapping[int, Tensor], shape: tuple[int, int], mesh: Mesh | None) -> jax.Array | None:
    if not given:
        return None
    scales = np.ones(shape, np.float32)
    for member, scale in given.items():
        scales[member] = scale.values()
    return put(scales, replicated_on(mesh))


def _stored(tensor: Tensor) -> Tensor:
    return tensor.matrix if isinstance(tensor, ScaledTensor) else tensor


def _format(tensor: Tensor, widen: bool = False) -> Format:
    format = FORMATS[_stored(tensor).storage.name]
    return FORMATS["BF16"] if widen and "values" not in format.fields else format


def _splits(tensors: Mapping[str, Tensor], plan: Plan, mesh: Mesh | None) -> dict[str, Split]:
    """The stacks that can be divided equally, without cutting a block, and how."""
    splits: dict[str, Split] = {}
    if mesh is None:
        return splits
    for name, ways in preferred_splits(plan).items():
        spec = plan.stacks[name]
        assert spec.matrix
        block = math.lcm(*(_format(tensors[each]).block for each in spec.tensors))
        for split in ways:
            units, rest = divmod(spec.matrix[split], block if split == Split.COLUMNS else 1)
            if not rest and along(mesh, TENSOR, units):
                splits.setdefault(name, split)
    return splits


def _tiled_shape(format: Format, shape: Shape) -> tuple[int, int, int, int]:
    choices, rows, columns = shape
    return choices, -(-rows // TILE), -(-columns // format.block), TILE * format.block_bytes


def _tiled(format: Format, tensors: Sequence[Tensor], shape: Shape) -> Tiled:
    tiles = _allocate((len(tensors), *_tiled_shape(format, shape)), np.dtype(np.uint8))

    def fill(member: int) -> None:
        for choice, rows, fields in read_chunks(tensors[member], shape, format):
            interleave(format, fields, tiles[member, choice, rows.start // TILE : rows.stop // TILE])

    with ThreadPoolExecutor(min(host.thread_count(), _MOST_THREADS)) as threads:
        list(threads.map(fill, range(len(tensors))))
    return Tiled(jax.device_put(tiles, may_alias=True), format)


def _fields(
    format: Format, tensors: Sequence[Tensor], shape: Shape, share: Share = WHOLE
) -> dict[str, Shaped[np.ndarray, "members choices rows _"]]:
    choices, rows, columns = share.shape(shape)
    arrays = {
        name: _allocate((len(tensors), choices, rows, -(-columns // format.block) * spec.size), spec.dtype)
        for name, spec in format.fields.items()
    }
    for member, tensor in enumerate(tensors):
        for choice, chunk, fields in read_chunks(tensor, shape, format, share):
            for name, values in fields.items():
                arrays[name][member, choice, chunk] = values
    return arrays


def _divided(
    format: Format, tensors: Sequence[Tensor], shape: Shape, sharding: NamedSharding, split: Split
) -> Planar:
    """This process's shares, one at a time, so that no device or host ever holds the whole stack."""
    mesh = sharding.mesh
    assert isinstance(mesh, Mesh)
    groups, shards = np.moveaxis(mesh.devices, mesh.axis_names.index(TENSOR), 0), []
    for number, devices in enumerate(groups):
        if own := [each for each in devices if each in sharding.addressable_devices]:
            fields = _fields(format, tensors, shape, Share(split, number, len(groups)))
            shards += jax.block_until_ready([jax.device_put(fields, each, may_alias=True) for each in own])

    def join(*arrays: jax.Array) -> jax.Array:
        whole = [
            size * len(groups) if axis == 1 + split else size for axis, size in enumerate(arrays[0].shape)
        ]
        return jax.make_array_from_single_device_arrays(tuple(whole), sharding, list(arrays))

    return Planar(jax.tree.map(join, *shards), format)


def _allocate(shape: tuple[int, ...], dtype: np.dtype) -> Shaped[np.ndarray, "..."]:
    """Aligned so that JAX's CPU back end adopts it without a copy. NumPy asks for huge pages."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)
