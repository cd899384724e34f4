"""Gives each process of a job its own GPUs.

Left to JAX, processes that are started by hand on one host all take every GPU, and under Slurm or MPI each
takes exactly one, however many it was given.
"""

import ctypes
import os
from collections import defaultdict
from collections.abc import Sequence

import jax

from jaxir.evaluate.hosts import Hosts


def take_own_gpus(hosts: Hosts) -> None:
    """Call it after joining, and before JAX opens its devices. A choice in JAX's own variable stands."""
    platforms = jax.config.jax_platforms or "cuda"  # type: ignore[attr-defined]
    chooses = not os.environ.get("JAX_LOCAL_DEVICE_IDS") and ("cuda" in platforms or "gpu" in platforms)
    if own := deal(hosts.gather(visible_gpus() if chooses else []), hosts.index):
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))


def deal(visible: Sequence[Sequence[str]], index: int) -> list[int]:
    """The places of one process's GPUs among those that it sees, given the UUIDs that each sees.

    Processes that see the same GPUs get equal runs of them. If those are too few, some share one.
    """
    by_rivals = defaultdict(list)
    for place, gpu in enumerate(visible[index]):
        by_rivals[tuple(process for process, seen in enumerate(visible) if gpu in seen)].append(place)
    own = []
    for rivals, places in by_rivals.items():
        rank, each = rivals.index(index), len(places) // len(rivals)
        own += places[rank * each : (rank + 1) * each] or [places[rank % len(places)]]
    return sorted(own)


def visible_gpus() -> list[str]:
    """The UUIDs of the CUDA devices, in order. Unlike their numbers, those mean the same to every process."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, uuid, found = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16), []
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count)):
        return []
    for number in range(count.value):
        if driver.cuDeviceGet(ctypes.pointer(device), number) or driver.cuDeviceGetUuid_v2(uuid, device):
            return []
        found.append(uuid.raw.hex())
    return found
