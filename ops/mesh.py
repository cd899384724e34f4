"""The two axes of a mesh of devices, and where on it an array lies."""

from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int

DATA, TENSOR = "data", "tensor"


def along(mesh: Mesh, axis: str, size: int) -> str | None:
    """`axis` if it has several devices and they can share `size` items equally, and None if not."""
    return axis if mesh.shape[axis] > 1 and size % mesh.shape[axis] == 0 else None


def placement(mesh: Mesh, *axes: str | None) -> NamedSharding:
    """Leading dimensions split along these axes. Trailing Nones are left out, as in a program's results:
    `jit` would take the two spellings for different arguments."""
    while axes and axes[-1] is None:
        axes = axes[:-1]
    return NamedSharding(mesh, PartitionSpec(*axes))


def replicated_on(mesh: Mesh | None) -> NamedSharding | None:
    """Whole on each of its devices. None stands for the default device."""
    return placement(mesh) if mesh else None


def constrain(arrays: Any, mesh: Mesh, *axes: str | None) -> Any:
    return jax.lax.with_sharding_constraint(arrays, placement(mesh, *axes))


def data_shares(mesh: Mesh | None) -> int:
    """Into how many parts the pages and slots of a cache are divided."""
    return mesh.shape[DATA] if mesh else 1


def padded_count(count: int, shares: int) -> int:
    """The least count from `count` up that has equal shares."""
    return -(-count // shares) * shares


def dealt(number: Any, count: int, shares: int) -> Any:
    """Which of `count` items is taken `number`th, if their equal shares take turns to give one."""
    return number % shares * (count // shares) + number // shares


def own_index(index: Int[Array, "*shape"], own: int) -> Int[Array, "*shape"]:
    """In `shard_map`, where the data axis divides some items: the index among this device's `own`, or -1."""
    return jnp.where(index // own == jax.lax.axis_index(DATA), index % own, -1)


def read_item(array: Array, axis: int, index: Int[Array, ""], place: NamedSharding | None) -> Array:
    """`array` at one index of an axis. If the data axis divides that, XLA alone would gather all of it."""
    before = (slice(None),) * axis
    if not place or DATA not in place.spec:
        return array[*before, index]

    def local(own: Array, index: Array) -> Array:
        owner, index = divmod(index, own.shape[axis])
        return jax.lax.all_gather(own[*before, index], DATA)[owner]

    reads, writes = (place.spec, PartitionSpec()), _without(place.spec, axis)
    return jax.shard_map(local, mesh=place.mesh, in_specs=reads, out_specs=writes, check_vma=False)(
        array, index
    )


def write_item(
    array: Array, axis: int, index: Int[Array, ""], new: Array, place: NamedSharding | None
) -> Array:
    """The counterpart of `read_item`. The result lies where `array` did."""
    before = (slice(None),) * axis

    def local(own: Array, index: Array, new: Array) -> Array:
        at = own.at[*before, own_index(index, own.shape[axis])]
        return at.set(new, mode="drop", wrap_negative_indices=False)

    if place and DATA in place.spec:
        reads = place.spec, PartitionSpec(), _without(place.spec, axis)
        array = jax.shard_map(local, mesh=place.mesh, in_specs=reads, out_specs=place.spec, check_vma=False)(
            array, index, new
        )
    else:
        array = array.at[*before, index].set(new)
    return jax.lax.with_sharding_constraint(array, place) if place else array


def _without(spec: PartitionSpec, axis: int) -> PartitionSpec:
    return PartitionSpec(*spec[:axis], *spec[axis + 1 :])


def put(arrays: Any, place: NamedSharding | None) -> Any:
    """Host arrays onto the devices. `jax.device_put` would send them to all other processes to compare."""
    if not place or place.is_fully_addressable:
        return jax.device_put(arrays, place, may_alias=True)
    return jax.tree.map(
        lambda a: jax.make_array_from_callback(a.shape, place, np.asarray(a).__getitem__), arrays
    )


def spans_processes(mesh: Mesh | None) -> TypeGuard[Mesh]:
    return mesh is not None and mesh.is_multi_process


def readable(arrays: Any, mesh: Mesh | None) -> Any:
    """A process can read only its own devices. So on a mesh of several, each device gets the whole."""
    return _gathered(arrays, mesh) if spans_processes(mesh) else arrays


_gathered = jax.jit(constrain, static_argnames="mesh")


def to_host(arrays: Any, mesh: Mesh | None) -> Any:
    return jax.device_get(readable(arrays, mesh))
