"""The two axes of a mesh of devices, and where on it an array lies."""

from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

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


def constrain(arrays: Any, mesh: Mesh, *axes: str | None) -> Any:
    return jax.lax.with_sharding_constraint(arrays, placement(mesh, *axes))
