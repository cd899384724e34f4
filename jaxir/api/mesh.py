"""Makes a mesh from what `load` is given."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from jaxir.checks import check_integer
from jaxir.errors import JaxirError
from jaxir.ops.mesh import DATA, TENSOR

MeshSource = Mesh | Mapping[str, int] | str

_AXES = (DATA, TENSOR)
_ENTRY = re.compile(r"\s*(\w+)\s*=\s*(\d{1,9})\s*", re.ASCII)


def make_mesh(source: MeshSource, one_team: bool = False) -> Mesh:
    """A mesh with both axes, on which XLA may place whatever the ops leave open.

    Sizes take this process's devices if they are enough, and else those of the fewest neighbouring processes.
    With `one_team`, the data axis then leaves out the processes that would hold other copies of the model.
    """
    if isinstance(source, Mesh):
        _check_names(names := source.axis_names)
        if not source.local_devices:
            raise JaxirError("the mesh has none of this process's devices; see jax.local_devices()")
        missing = tuple(axis for axis in _AXES if axis not in names)
        devices, names = source.devices.reshape(source.devices.shape + (1,) * len(missing)), names + missing
    else:
        data, tensor = _shape(source)
        processes = _processes_for(data * tensor)
        copies = math.gcd(data, processes) if one_team else 1
        chosen = _devices_of(processes // copies, data * tensor // processes)
        devices = mesh_utils.create_device_mesh(
            (data // copies, tensor), chosen, allow_split_physical_axes=True
        )
        names = _AXES
    return Mesh(devices, names, axis_types=(AxisType.Auto, AxisType.Auto))


def _processes_for(count: int) -> int:
    """How many give the devices, an equal number each. The job must consist of whole such groups."""
    if count <= len(local := jax.local_devices()):
        return 1
    has = list(Counter(device.process_index for device in jax.devices()).values())
    if len(has) == 1:
        advice = f"; JAX_NUM_CPU_DEVICES={count} simulates them" if local[0].platform == "cpu" else ""
        raise JaxirError(f"the mesh needs {count} devices, but this process has {len(local)}{advice}")
    for processes in range(2, len(has) + 1):
        if (
            count % processes == len(has) % processes == 0
            and count // processes <= min(has) <= max(has) < count
        ):
            return processes
    each = min(has) if min(has) == max(has) else f"{min(has)} to {max(has)}"
    raise JaxirError(
        f"the mesh needs {count} devices, which {len(has)} processes with {each} each cannot share equally"
    )


def _devices_of(processes: int, each: int) -> list[jax.Device]:
    """The first devices of each process in this one's group of so many."""
    first = jax.process_index() // processes * processes
    by_process = (
        [d for d in jax.devices() if d.process_index == index] for index in range(first, first + processes)
    )
    return [device for devices in by_process for device in devices[:each]]


def _shape(source: Mapping[str, int] | str) -> tuple[int, ...]:
    sizes = _parse(source) if isinstance(source, str) else source
    if not isinstance(sizes, Mapping) or not sizes:
        raise JaxirError(f'mesh must be a Mesh, a mapping or text such as "data=2,tensor=2", not {source!r}')
    _check_names(sizes)
    for axis, size in sizes.items():
        check_integer(f"the mesh's {axis} axis", size, 1)
    return tuple(int(sizes.get(axis, 1)) for axis in _AXES)


def _parse(text: str) -> dict[str, int] | None:
    entries = [_ENTRY.fullmatch(entry) for entry in text.split(",")]
    sizes = {entry[1]: int(entry[2]) for entry in entries if entry}
    return sizes if len(sizes) == len(entries) else None


def _check_names(names: Iterable[str]) -> None:
    if unknown := [name for name in names if name not in _AXES]:
        raise JaxirError(f"a mesh's axes are {DATA!r} and {TENSOR!r}, not {unknown[0]!r}")
