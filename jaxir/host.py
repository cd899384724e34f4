"""What this process may use of its machine: processors, memory and a cache folder."""

import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil

from jaxir.errors import JaxirError


def thread_count(root: Path = Path("/")) -> int:
    """`JAXIR_NUM_THREADS`, or one thread for each core that affinity and the cgroup's quota allow."""
    if setting := os.environ.get("JAXIR_NUM_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise JaxirError(f"JAXIR_NUM_THREADS must be a positive integer, not {setting!r}")
        return int(setting)
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    topology = root / "sys/devices/system/cpu"
    cores = {_read(topology / f"cpu{n}/topology/thread_siblings_list") or n for n in os.sched_getaffinity(0)}
    quotas = []
    for group in _cgroups(root, "cpu"):
        words = (
            _read(group / "cpu.max")
            or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        )
        quota, _, period = words.partition(" ")
        if quota.isdecimal() and period.isdecimal():
            quotas.append(math.ceil(int(quota) / int(period)))
    return min([len(cores), *quotas])


def free_memory(root: Path = Path("/")) -> int:
    """The bytes that the machine and every enclosing cgroup can still give."""
    free = [psutil.virtual_memory().available]
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdecimal():
            # Cached files count as usage too, but give way; so go by the anonymous memory.
            usage = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            free.append(int(limit) - int(usage.get("anon") or usage.get("total_rss") or 0))
    return max(min(free), 0)


def cache_folder() -> Path:
    """Where converted models and compiled programs are kept."""
    if folder := os.environ.get("JAXIR_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxir"


def check_not_forked() -> None:
    """Call it before computing. A fork copies none of JAX's threads, so a child would wait for ever."""
    if _first_to_compute() != os.getpid():
        raise JaxirError(
            "this process was forked after a model was loaded, so JAX cannot run in it. Load after the fork, "
            'or start workers with multiprocessing.get_context("spawn")'
        )


@cache
def _first_to_compute() -> int:
    return os.getpid()


def describe_bytes(count: int) -> str:
    unit, size = ("GiB", 2**30) if count >= 2**30 else ("MiB", 2**20) if count >= 2**20 else ("KiB", 2**10)
    return f"{count / size:,.1f} {unit}"


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in version 1 and version 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
