"""Real processes, joined over loopback, and killed."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxir import JaxirError
from jaxir.evaluate.batch.job import run_job
from jaxir.evaluate.hosts import Hosts, joined
from tests.support import tasks
from tests.support.data import ROOT

PATIENCE = 120
WITHOUT_TORCH = """
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in ("torch", "transformers") else find(name, *rest)
from jaxir.cli import main
main()
"""


class Store(dict):
    key_value_set = dict.__setitem__

    def blocking_key_value_get(self, key, _):
        if key not in self:
            time.sleep(0.001)
            raise RuntimeError("DEADLINE_EXCEEDED")
        return self[key]

    def key_value_dir_get(self, folder):
        return [(key, value) for key, value in self.copy().items() if key.startswith(f"{folder}/")]

    def key_value_delete(self, folder):
        for key, _ in self.key_value_dir_get(folder):
            del self[key]


def on_three(work):
    store = Store()
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(lambda index: work(Hosts(index, 3, store)), range(3))), store


@pytest.mark.parametrize("count", [0, 1, 96, 97, 500])
def test_shares_come_back_in_order(count):
    results, store = on_three(
        lambda hosts: list(hosts.share(range(count), lambda own: ([n, hosts.index] for n in own)))
    )
    assert results == [[[n, n % 3] for n in range(count)]] * 3
    assert len(store) == 3


def test_processes_must_agree():
    with pytest.raises(JaxirError, match="processes 0 and 2 differ in their model"):
        on_three(lambda hosts: hosts.agree({"input": 1, "model": hosts.index // 2}))


def test_bad_addresses():
    for arguments, cause in ((("localhost", 2, 0), "HOST:PORT"), (("localhost:1", 2, 2), "from 0 to 1")):
        with pytest.raises(JaxirError, match=cause), joined(*arguments):
            pass


@pytest.fixture
def start():
    started = []

    def start(count, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as free:
            joining = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", count]
        for index in range(count):
            place = [*joining, "--process-id", index] if count > 1 else []
            command = [sys.executable, "-c", WITHOUT_TORCH, *map(str, [*arguments, *place])]
            environment = os.environ | tasks.OFFLINE | {"JAXIR_NUM_THREADS": "1"}
            pipe = subprocess.PIPE
            started.append(
                subprocess.Popen(command, cwd=ROOT, env=environment, stdout=pipe, stderr=pipe, text=True)
            )
        return started[-count:]

    yield start
    for process in started:
        process.kill()
        process.wait()


def succeed(processes):
    outputs = [process.communicate(timeout=PATIENCE) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return [stdout for stdout, _ in outputs]


def lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


@pytest.mark.slow
def test_a_job_survives_the_death_of_any_process(tiny, tiny_file, tmp_path, start):
    kinds = [{"prompt": "go", "temperature": 1}, {"context": "so", "choices": ["a", "bc"]}]
    (source := tmp_path / "in.jsonl").write_text(
        "".join(json.dumps(kinds[n % 67 > 0]) + "\n" for n in range(600))
    )
    run_job(lambda: tiny, source, tmp_path / "alone.jsonl", {"max_tokens": 3})
    arguments = "batch", source, "-o", (target := tmp_path / "out.jsonl"), "-m", tiny_file, "-n", 3

    for victim in (1, 0):
        before, processes = lines(target), start(2, *arguments)
        while lines(target) == before:
            assert processes[0].poll() is None, processes[0].communicate()
            time.sleep(0.002)
        processes[victim].kill()
        assert all(process.wait(PATIENCE) for process in processes)
        assert lines(target) < 600

    for process in start(2, *arguments, "--seed", 1):
        assert "seed was 0 and is now 1" in process.communicate(timeout=PATIENCE)[1]
        assert process.returncode == 1
    succeed(start(2, *arguments))
    assert target.read_bytes() == (tmp_path / "alone.jsonl").read_bytes()


@pytest.mark.slow
def test_two_processes_evaluate_as_one_and_need_no_torch(tiny_file, tmp_path, start):
    files = ",".join(str(tasks.write_task(tmp_path, kind, 5)) for kind in tasks.KINDS)
    arguments = "eval", "--tasks", files, "-m", tiny_file, "--json", "--log-samples"
    (alone,), (first, second) = succeed(start(1, *arguments)), succeed(start(2, *arguments))
    assert not second
    for part in ("results", "samples"):
        assert json.loads(first)[part] == json.loads(alone)[part]
        assert json.loads(first)[part].keys() == tasks.KINDS.keys()
