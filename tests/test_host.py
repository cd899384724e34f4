import os
import time

import psutil
import pytest

import jaxir
from jaxir import host


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture(autouse=True)
def _eight_processors(monkeypatch):
    monkeypatch.delenv("JAXIR_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        (
            {
                f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}"
                for n in range(8)
            },
            4,
        ),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/b/cpu.max": "max 100000",
                "sys/fs/cgroup/a/cpu.max": "250000 100000",
            },
            3,
        ),
        (
            {
                "proc/self/cgroup": "1:cpu,cpuacct:/",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            1,
        ),
    ],
    ids=["affinity", "shared cores", "cgroup 2", "cgroup 1"],
)
def test_threads_follow_affinity_and_quota(tmp_path, files, threads):
    assert host.thread_count(machine(tmp_path, files)) == threads


def test_the_environment_overrides_the_thread_count(monkeypatch):
    monkeypatch.setenv("JAXIR_NUM_THREADS", "3")
    assert host.thread_count() == 3
    monkeypatch.setenv("JAXIR_NUM_THREADS", "many")
    with pytest.raises(jaxir.JaxirError, match="JAXIR_NUM_THREADS"):
        host.thread_count()


def test_free_memory_honours_a_cgroup_but_not_its_file_cache(tmp_path):
    files = {
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": "5000",
        "sys/fs/cgroup/memory.stat": "anon 1000\nfile 3500",
    }
    assert host.free_memory(machine(tmp_path, files)) == 4000


def test_the_kernels_threads_sleep_when_unused(tiny):
    tiny.logits(list(range(200)))
    time.sleep(0.2)
    before = sum(psutil.Process().cpu_times()[:2])
    time.sleep(0.5)
    assert sum(psutil.Process().cpu_times()[:2]) - before < 0.1
