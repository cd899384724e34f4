"""One quantised model on two processes of two simulated devices each. The reference is one device."""

import json

import numpy as np
import pytest

import jaxir
from jaxir.evaluate.batch.job import run_job
from tests.support import engines, meshes, tasks
from tests.support.models import assert_close
from tests.support.processes import PATIENCE, kill_once_it_grows, lines, starting, succeed

pytestmark = pytest.mark.slow

ROWS = 2_000
LIBRARY = """
import json, sys
from functools import partial
import jax, numpy as np, jaxir
from jaxir.cli.hosts import joined
from jaxir.convert import packing
from tests.support import engines, meshes

path, other, _, coordinator, _, count, _, index = sys.argv[1:]
found, read, read_chunks = {}, [], packing.read_chunks

def counted(*arguments):
    for chunk in read_chunks(*arguments):
        read.extend(each.nbytes for each in chunk[2].values())
        yield chunk

def refusal(call):
    try:
        call()
    except jaxir.JaxirError as error:
        return str(error)

packing.read_chunks = counted
with joined(coordinator, int(count), int(index), partial(jaxir.load, mesh="tensor=4")) as (hosts, load):
    found["held"] = meshes.bytes_by_device(load(path).model)
    found["read"] = sum(read)
    found["other file"] = refusal(lambda: load([path, other][hosts.index]))
    llm = jaxir.load(path, mesh="data=2,tensor=2", precision="exact")
    found["pool"] = meshes.bytes_by_device(engines.slots(llm).pools)
    stream = llm.stream([5, 6], max_tokens=40, temperature=1, ignore_eos=True)
    found["unseeded"] = [each.tokens for each in stream]
    found["other prompt"] = refusal(lambda: llm.generate([7, 8, hosts.index]))
    found["schema"] = llm.generate([5, 6], schema=["left", "right"]).text
    vectors = np.random.default_rng(0).normal(size=(3, 256)).astype(np.float32)
    found["embedded"] = llm.generate(vectors, max_tokens=3).tokens
    with llm.session() as session:
        session.forward([5, 6, 7])
        session.save(f"{other}.{index}")
        found["logits"] = session.forward([8]).tolist()
    print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return meshes.write_divisible(tmp_path_factory.mktemp("mesh") / "model.gguf", in_q6_k="attn_v")


@pytest.fixture(scope="module")
def one(path):
    return jaxir.load(path, precision="exact")


@pytest.fixture
def start():
    with starting(devices=2) as start:
        yield start


def within_rounding(value):
    if isinstance(value, dict):
        return {key: within_rounding(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(within_rounding, value))
    return pytest.approx(value, rel=1e-4) if isinstance(value, float) else value


def read_rows(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_each_loads_half_and_both_compute_the_same(path, one, tmp_path, start):
    other = meshes.write_divisible(tmp_path / "other.gguf", in_q6_k="attn_v", seed=1)
    first, second = map(json.loads, succeed(start(2, path, other, program=LIBRARY)))
    assert first == second

    (whole,) = meshes.bytes_by_device(jaxir.load(path, backend="xla").model)
    assert (sum(first["held"]), first["read"]) == pytest.approx((whole / 2, whole / 2), rel=0.02)
    assert first["pool"] == [meshes.bytes_by_device(engines.slots(one).pools)[0] // 4] * 2
    assert "processes 0 and 1 differ in their model" in first["other file"]
    assert "processes 0 and 1 differ in their requests" in first["other prompt"]
    assert sum(map(len, first["unseeded"])) == 40
    assert first["schema"] == one.generate([5, 6], schema=["left", "right"]).text
    vectors = np.random.default_rng(0).normal(size=(3, 256)).astype(np.float32)
    assert first["embedded"] == one.generate(vectors, max_tokens=3).tokens
    assert_close(np.float32(first["logits"]), one.logits([5, 6, 7, 8])[-1:])
    with one.session() as session:
        session.load(f"{other}.1")
        assert_close(session.forward([8]), np.float32(first["logits"]))


def test_a_job_resumes_after_the_death_of_either(path, one, tmp_path, start):
    rows = [
        {"prompt": f"{n}", "temperature": 1} if n % 500 == 9 else {"context": f"{n}", "choices": ["a", "bc"]}
        for n in range(ROWS)
    ]
    (source := tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run_job(lambda: one, source, alone := tmp_path / "alone.jsonl", {"max_tokens": 3})
    target = tmp_path / "out.jsonl"
    arguments = "batch", source, "-o", target, "-m", path, "-n", 3, "--precision", "exact", "--mesh"

    for victim in (1, 0):
        kill_once_it_grows(target, start(2, *arguments, "tensor=4"), victim)
        assert lines(target) < ROWS
    succeed(start(2, *arguments, "tensor=4"))
    assert read_rows(target) == within_rounding(read_rows(alone))


def test_processes_that_each_hold_the_model_split_the_rows(path, one, tmp_path, start):
    rows = ({"context": f"{n}", "continuation": "a"} for n in range(5))
    (source := tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run_job(lambda: one, source, alone := tmp_path / "alone.jsonl", {})
    arguments = "batch", source, "-o", (target := tmp_path / "out.jsonl"), "-m", path, "--precision", "exact"
    succeed(start(2, *arguments, "--mesh", "data=2,tensor=2"))
    assert read_rows(target) == within_rounding(read_rows(alone))


def test_a_failure_ends_the_process_that_waits_in_a_collective(path, tmp_path, start):
    (source := tmp_path / "in.jsonl").write_text('{"prompt": "go"}\n')
    for process in start(2, "batch", source, "-o", source, "-m", path, "--mesh", "tensor=4"):
        errors = process.communicate(timeout=PATIENCE)[1]
        assert (process.returncode, str(source) in errors.splitlines()[-1]) == (1, True), errors


def test_an_evaluation_resumes_after_the_death_of_either(path, tmp_path, start):
    files = ",".join(str(tasks.write_task(tmp_path, kind, 20)) for kind in tasks.KINDS)
    arguments = "eval", "--tasks", files, "-m", path, "--precision", "exact", "--json", "--log-samples"
    (alone,) = succeed(start(1, *arguments))
    arguments += "--mesh", "tensor=4", "-o", tmp_path / "results.json"

    for victim in (1, 0):
        kill_once_it_grows(tmp_path / "results.json.answers", start(2, *arguments), victim)
    first, second = succeed(start(2, *arguments))
    assert not second
    assert json.loads(first)["results"].keys() == tasks.KINDS.keys()
    for part in ("results", "samples"):
        assert json.loads(first)[part] == within_rounding(json.loads(alone)[part])
