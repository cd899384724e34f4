"""Keeps the processes that share a mesh in step.

Each has its own engine, and all must launch the same programs on the same operands. So whatever could differ
between them, such as free memory, a time or a seed, is exchanged. Within one process, nothing is.
"""

import hashlib
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxir.errors import JaxirError
from jaxir.ops.mesh import put, spans_processes, to_host


def _exchange(mesh: Mesh, numbers: Sequence[int]) -> dict[int, list[int]]:
    """Every process's signed 64-bit numbers, by its index."""
    own = np.tile(np.array(numbers, np.int64).view(np.uint32), (mesh.size, 1))
    rows = to_host(put(own, NamedSharding(mesh, PartitionSpec(mesh.axis_names))), mesh).view(np.int64)
    return {device.process_index: row.tolist() for device, row in zip(mesh.devices.flat, rows, strict=True)}


def least(mesh: Mesh | None, number: int) -> int:
    return min(_exchange(mesh, [number]).values())[0] if spans_processes(mesh) else number


def common_seconds(mesh: Mesh | None, seconds: float) -> float:
    """The shortest of the processes' times, which has the least waiting in it."""
    return least(mesh, round(seconds * 1e9)) / 1e9 if spans_processes(mesh) else seconds


def common_entropy(mesh: Mesh | None) -> random.Random:
    """The system's, or a generator that gives every process the same draws."""
    system = random.SystemRandom()
    return random.Random(least(mesh, system.getrandbits(63))) if spans_processes(mesh) else system


def agree(mesh: Mesh, facts: Mapping[str, Any], advice: str) -> None:
    """Raises on every process unless each fact has the same `repr` on all."""
    digests = [int.from_bytes(hashlib.sha256(repr(fact).encode()).digest()[:7]) for fact in facts.values()]
    (first, expected), *others = sorted(_exchange(mesh, digests).items())
    for process, theirs in others:
        if names := [name for name, a, b in zip(facts, expected, theirs, strict=True) if a != b]:
            raise JaxirError(
                f"processes {first} and {process} differ in their {' and '.join(names)}: {advice}"
            )
