"""Real processes, joined over loopback, and killed."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from jaxir import JaxirError
from jaxir.api import mesh
from jaxir.cli import gpus
from jaxir.cli.hosts import joined
from jaxir.evaluate.batch.job import run_job
from jaxir.evaluate.hosts import Hosts
from tests.support import tasks
from tests.support.processes import PATIENCE, kill_once_it_grows, lines, starting, succeed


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


def test_a_team_runs_the_same_rows():
    def work(hosts):
        hosts._teams, ran = [0, 0, 2], []
        return list(hosts.share(range(100), lambda own: (ran.append(n) or n for n in own))), ran

    everything, even, odd = list(range(100)), list(range(0, 100, 2)), list(range(1, 100, 2))
    assert on_three(work)[0] == [(everything, even), (everything, even), (everything, odd)]


@pytest.mark.parametrize(
    ("source", "team", "shape"),
    [
        ("tensor=2", [5], (1, 2)),
        ("data=2,tensor=2", [5], (2, 2)),
        ("tensor=8", [4, 5], (1, 8)),
        ("data=4,tensor=8", [4, 5], (1, 8)),
        ("data=16,tensor=2", [5], (2, 2)),
        ("data=2,tensor=16", [4, 5, 6, 7], (1, 16)),
        ("data=3,tensor=8", [0, 1, 2, 3, 4, 5, 6, 7], (3, 8)),
        ("tensor=64", [], "needs 64 devices, which 8 processes with 4 each cannot share"),
    ],
)
def test_a_team_is_the_fewest_hosts_that_hold_the_model(monkeypatch, source, team, shape):
    """As seen by the sixth of eight hosts, with four devices each."""
    devices = [SimpleNamespace(id=n, process_index=n // 4, platform="gpu", device_kind="") for n in range(32)]
    cluster = {
        "devices": lambda: devices,
        "local_devices": lambda: devices[20:24],
        "process_index": lambda: 5,
    }
    monkeypatch.setattr(mesh, "jax", SimpleNamespace(**cluster))
    monkeypatch.setattr(mesh, "Mesh", type("Mesh", (list,), {"__init__": lambda m, d, *_, **__: m.append(d)}))
    if not team:
        with pytest.raises(JaxirError, match=shape):
            mesh.make_mesh(source, one_team=True)
        return
    (chosen,) = mesh.make_mesh(source, one_team=True)
    assert (sorted({each.process_index for each in chosen.flat}), chosen.shape) == (team, shape)


@pytest.mark.parametrize(
    ("visible", "own"),
    [
        (["abcdef"] * 3, ["0,1", "2,3", "4,5"]),  # on one host
        (["abcd", "efgh", "ijkl"], ["0,1,2,3"] * 3),  # a host each, or Slurm's --gpus-per-task
        (["abcd", "efgh", "abcd"], ["0,1", "0,1,2,3", "2,3"]),
        (["ab"] * 3, ["0", "1", "0"]),
    ],
)
def test_each_process_takes_its_own_gpus(monkeypatch, visible, own):
    """A letter is a GPU's UUID."""
    monkeypatch.delenv("JAX_LOCAL_DEVICE_IDS", raising=False)
    for index, expected in enumerate(own):
        settings = {"jax_cuda_visible_devices": str(index)}  # JAX's own choice under Slurm
        config = SimpleNamespace(jax_platforms=None, update=settings.__setitem__)
        monkeypatch.setattr(gpus, "jax", SimpleNamespace(config=config))
        monkeypatch.setattr(gpus, "visible_gpus", lambda seen=visible[index]: list(seen))
        gpus.take_own_gpus(SimpleNamespace(index=index, gather=lambda seen: visible if seen else None))
        assert settings == {"jax_cuda_visible_devices": expected}


def test_processes_must_agree():
    with pytest.raises(JaxirError, match="processes 0 and 2 differ in their model"):
        on_three(lambda hosts: hosts.agree({"input": 1, "model": hosts.index // 2}))


def test_bad_addresses():
    for arguments, cause in ((("localhost", 2, 0), "HOST:PORT"), (("localhost:1", 2, 2), "from 0 to 1")):
        with pytest.raises(JaxirError, match=cause), joined(*arguments, None):
            pass


@pytest.fixture
def start():
    with starting() as start:
        yield start


@pytest.mark.slow
def test_a_job_survives_the_death_of_any_process(tiny, tiny_file, tmp_path, start):
    kinds = [{"prompt": "go", "temperature": 1}, {"context": "so", "choices": ["a", "bc"]}]
    (source := tmp_path / "in.jsonl").write_text(
        "".join(json.dumps(kinds[n % 67 > 0]) + "\n" for n in range(600))
    )
    run_job(lambda: tiny, source, tmp_path / "alone.jsonl", {"max_tokens": 3})
    arguments = "batch", source, "-o", (target := tmp_path / "out.jsonl"), "-m", tiny_file, "-n", 3

    for victim in (1, 0):
        kill_once_it_grows(target, start(2, *arguments), victim)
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
