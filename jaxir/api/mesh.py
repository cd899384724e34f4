"""Makes a mesh from what `load` is given."""

import math
import re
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


def make_mesh(source: MeshSource) -> Mesh:
    """A mesh with both axes, on which XLA may place whatever the ops leave open."""
    if isinstance(source, Mesh):
        _check_names(names := source.axis_names)
        if source.is_multi_process or not source.local_devices:
            raise JaxirError("the mesh must hold only this process's devices; see jax.local_devices()")
        missing = tuple(axis for axis in _AXES if axis not in names)
        devices, names = source.devices.reshape(source.devices.shape + (1,) * len(missing)), names + missing
    else:
        shape, local = _shape(source), jax.local_devices()
        if (count := math.prod(shape)) > len(local):
            advice = f"; JAX_NUM_CPU_DEVICES={count} simulates them" if local[0].platform == "cpu" else ""
            raise JaxirError(f"the mesh needs {count} devices, but this process has {len(local)}{advice}")
        devices, names = (
            mesh_utils.create_device_mesh(shape, local[:count], allow_split_physical_axes=True),
            _AXES,
        )
    return Mesh(devices, names, axis_types=(AxisType.Auto, AxisType.Auto))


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
