"""Hundreds of sequences, long contexts, and what an accelerator's engine does differently."""

import json
import sys

import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

import jaxir
from jaxir.cli import app
from jaxir.engine.device import programs
from tests.support import engines, models
from tests.support.hybrid import hybrid_document

LONG = {"max_tokens": 20, "ignore_eos": True, "temperature": 1.0, "seed": 1}


def test_256_sequences_decode_in_one_call_with_the_results_of_each_alone(tiny, monkeypatch):
    sizes, real = [], programs.burst

    def counting(models, slots, decoding, *rest):
        sizes.append(np.count_nonzero(decoding.limits.tokens))
        return real(models, slots, decoding, *rest)

    monkeypatch.setattr(programs, "burst", counting)
    results = tiny.generate_batch([[token] for token in range(256)], **LONG)
    assert sizes == [256, 256]
    assert results[::51] == [tiny.generate([token], **LONG) for token in range(0, 256, 51)]


@pytest.mark.parametrize("model", models.quick_and_slow(["tiny", "hybrid"], 1))
def test_scheduling_ahead_of_the_device_changes_no_result(tiny_file, tmp_path, monkeypatch, model):
    if model == "hybrid":
        models.write_document(tiny_file := tmp_path / "model.gguf", hybrid_document())
    plain, ahead = jaxir.load(tiny_file), engines.load_with(monkeypatch, tiny_file, {"overlaps": True})
    prompt = [1, 2, 3] * 30
    tokens = plain.generate(prompt, **LONG | {"max_tokens": 50}).tokens
    extras = [{"end_tokens": tokens[at : at + 1]} for at in (5, 15, 31)]
    extras += [{"stop": [tokens[20:22]]}, {"min_tokens": 20, "end_tokens": tokens[3:4]}, {"logprobs": 1}]
    extras += [{"schema": {"type": "string", "minLength": 40}}] * (model == "tiny")

    def results(llm):
        batcher, found = llm.batcher(), []
        for extra in extras:  # two at a time, the second arriving while the first decodes
            first = batcher.admit(prompt, draft=False, **LONG | {"max_tokens": 50} | extra)
            batcher.step()
            batcher.step()
            second = batcher.admit_score(prompt[1:], [[1, 2], [3, 4, 5]])
            batcher.flush()
            found += [first.result, second.result]
        session = llm.session()
        found += [session.generate(prompt, **LONG | extras[3]), session.fork().forward([1]).tolist()]
        return [*found, [chunk.tokens for chunk in llm.stream(prompt, **LONG)]]

    assert results(ahead) == results(plain)
    assert ahead._engine.stats.pages_in_use == plain._engine.stats.pages_in_use


@pytest.fixture(scope="module")
def long_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "model.gguf"
    return models.write_llama(path, metadata={"llama.context_length": np.uint32(2**20)})


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the resident size")
def test_the_default_context_is_the_models_own_and_unused_pages_take_no_memory(long_file, monkeypatch):
    monkeypatch.setattr("jaxir.host.free_memory", lambda: 2**33)
    before = psutil.Process().memory_info().rss
    llm = jaxir.load(long_file)
    assert (llm.ctx, llm.admission.verdict) == (2**20, "fit")
    assert llm.admission.needed_bytes > 2**31
    llm.generate("a long way to go", max_tokens=3)
    assert psutil.Process().memory_info().rss - before < 2**29


def test_a_job_resumes_with_the_context_that_it_began_with(tiny_file, tmp_path):
    (source := tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n' * 2)
    command = ["batch", str(source), "-o", str(target := tmp_path / "out.jsonl"), "-m", str(tiny_file)]
    assert CliRunner().invoke(app, [*command, "--ctx", "9"]).exit_code == 0
    whole = target.read_text()
    target.write_text(whole.splitlines(keepends=True)[0])
    assert CliRunner().invoke(app, command).exit_code == 0
    assert target.read_text() == whole
    assert json.loads((tmp_path / "out.jsonl.manifest").read_text())["settings"]["ctx"] == 9
