"""An adapter for each request, and new weights for a loaded model."""

import csv
import json
import shutil

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxir
from jaxir.cli import app
from jaxir.convert import to_gguf
from tests.support import models
from tests.support.adapters import random_adapter
from tests.support.compilations import compilations

PROMPT = "A prompt that is long enough to fill a page of the cache"
DOWN = "blk.1.ffn_down.weight"
SMALL = {"ctx": 128, "cache_bytes": 2**20}
NAMES = (None, "a", "b")


@pytest.fixture(scope="module")
def adapters(tiny):
    return {"a": random_adapter(tiny.model, 1), "b": random_adapter(tiny.model, 2, rank=2, targets="ffn_up")}


@pytest.fixture(scope="module")
def files(tiny, adapters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    paths = {"a": folder / "a.gguf", "b": folder / "b"}
    for name, path in paths.items():
        jaxir.save_adapter(adapters[name], tiny.model, path)
    return paths


@pytest.fixture
def llm(tiny_file, files):
    return jaxir.load(tiny_file, adapters=files, **SMALL)


def reply(llm, **keywords):
    return llm.generate(PROMPT, max_tokens=6, logprobs=0, ignore_eos=True, **keywords)


def logprobs(completion):
    return [each.logprob for each in completion.logprobs]


def test_each_request_of_a_batch_has_its_own_adapter(llm, tiny, adapters):
    together = llm.generate_batch([PROMPT] * 3, adapter=NAMES, max_tokens=6, logprobs=0, ignore_eos=True)
    assert [each.usage.cached_tokens for each in together] == [0, 0, 0]
    assert len({tuple(logprobs(each)) for each in together}) == 3
    assert logprobs(together[0]) == logprobs(reply(tiny))
    for name, batched in zip(NAMES, together, strict=True):
        assert (again := reply(llm, adapter=name)).usage.cached_tokens > 0
        assert logprobs(again) == logprobs(batched)
        (score,) = llm.score([(PROMPT, batched.tokens)], adapter=name)
        assert score.logprob == pytest.approx(sum(logprobs(batched)), abs=1e-5)

    ids = np.array([[*PROMPT.encode(), *together[1].tokens]])
    scores = jax.jit(jaxir.apply)(llm.model, ids[:, :-1], adapter=adapters["a"], targets=ids[:, 1:])
    np.testing.assert_allclose(scores[0, -6:], logprobs(together[1]), atol=0.1)
    assert (llm.adapters, llm.model.adapters) == (("a", "b"), {})


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"backend": "xla"}, {"mesh": "data=2,tensor=2"}], ids=str)
def test_an_adapter_gives_what_its_merged_model_does(tiny_file, files, tmp_path, options):
    options = SMALL | options | {"precision": "exact"}
    llm = jaxir.load(tiny_file, adapter=files["b"], adapters={"a": files["a"]}, **options)
    for name, file in [(None, files["b"]), ("a", files["a"])]:
        merged = jaxir.load(to_gguf(tiny_file, tmp_path / "merged.gguf", type="f32", adapter=file), **options)
        expected = reply(merged)
        for draft in (None, lambda ids, known=expected.tokens: known[len(ids) - len(PROMPT) :]):
            np.testing.assert_allclose(
                logprobs(reply(llm, adapter=name, draft=draft)), logprobs(expected), atol=1e-4
            )
        models.assert_close(llm.logits([1, 2, 3], adapter=name), merged.logits([1, 2, 3]), 1e-4)
    saved = jaxir.load(to_gguf(llm.model, tmp_path / "saved.gguf"), **options)
    models.assert_close(saved.logits([1, 2, 3]), llm.logits([1, 2, 3]), 1e-4)


def test_a_session_keeps_its_adapter(llm, tmp_path):
    session, plain = llm.session(adapter="a"), llm.session()
    keywords = {"max_tokens": 3, "logprobs": 0, "ignore_eos": True}
    first = session.generate(PROMPT, **keywords)
    session.save(tmp_path / "saved")
    copies = [session.fork(), llm.session(adapter="a").load(tmp_path / "saved")]
    plain.restore(session.snapshot())
    assert logprobs(plain.generate(**keywords)) == logprobs(llm.generate(session.tokens, **keywords))
    for each in (session, *copies):
        assert logprobs(first) + logprobs(each.generate(**keywords)) == logprobs(reply(llm, adapter="a"))
    with pytest.raises(jaxir.JaxirError, match="another model"):
        plain.load(tmp_path / "saved")
    with pytest.raises(jaxir.JaxirError, match="a session keeps its adapter"):
        session.generate("x", adapter="b")


def test_new_values_compile_nothing_and_leave_nothing_stale(llm, tiny_file, adapters, tmp_path):
    weights = {DOWN: 2 * jaxir.read_weights(llm.model)[DOWN]}
    new = adapters | {"a": random_adapter(llm.model, 3)}
    fresh = jaxir.load(
        to_gguf(jaxir.replace_weights(llm.model, weights), tmp_path / "new.gguf"), adapters=new, **SMALL
    )
    expected = [logprobs(reply(fresh, adapter=name)) for name in NAMES]
    (session := llm.session(adapter="a")).forward(list(PROMPT.encode())[:-1])
    session.save(tmp_path / "old")
    snapshot, _ = session.snapshot(), [reply(llm, adapter=name) for name in NAMES]

    with compilations() as compiled:
        llm.update(jaxir.replace_weights(llm.model, weights), adapters={"a": new["a"]})
        assert [logprobs(reply(llm, adapter=name)) for name in NAMES] == expected
    assert not compiled
    for _ in range(2):
        assert (
            logprobs(session.generate(PROMPT[-1], max_tokens=6, logprobs=0, ignore_eos=True)) == expected[1]
        )
        session.restore(snapshot)
    with pytest.raises(jaxir.JaxirError, match="another model"):
        session.load(tmp_path / "old")
    session.save(tmp_path / "new")
    assert len(fresh.session(adapter="a").load(tmp_path / "new")) == len(session)


def test_what_cannot_be_done_is_named(llm, tiny_file, tmp_path):
    other = jaxir.load(models.write_llama(tmp_path / "other.gguf", layers=3), ctx=2).model
    (batcher := llm.batcher()).admit("x", max_tokens=1)
    with pytest.raises(jaxir.JaxirError, match="requests are unfinished"):
        llm.update(llm.model)
    batcher.flush()
    for call, message in [
        (lambda: llm.generate("x", adapter="c"), "adapter 'c' is not loaded.*a, b"),
        (lambda: llm.score([("x", "y")], adapter=1), "adapter 1 is not loaded"),
        (lambda: llm.session(adapter="c"), "adapter 'c' is not loaded"),
        (lambda: llm.generate_batch(["x"], adapter=["a", "b"]), "2 adapters for 1 prompts"),
        (lambda: llm.update(other), "graph or sizes"),
        (lambda: llm.update(adapter=random_adapter(other)), "for another model"),
        (lambda: jaxir.load(tiny_file, adapters=["a"]), "must map names"),
        (lambda: jaxir.load(tiny_file, adapter=tiny_file), "not an adapter"),
    ]:
        with pytest.raises(jaxir.JaxirError, match=message):
            call()


def test_the_rows_of_a_job_name_their_adapters(llm, tiny_file, files, tmp_path):
    def job(output=tmp_path / "out.jsonl", **paths):
        named = [f"--adapter={name}={path}" for name, path in (files | paths).items()]
        options = ["-m", tiny_file, "--ctx", 128, "--cache-bytes", 2**20, "-n", 6, "--ignore-eos", *named]
        return CliRunner().invoke(app, list(map(str, ["batch", rows, "-o", output, *options]))).exception

    with (rows := tmp_path / "rows.csv").open("w") as file:
        table = csv.DictWriter(file, ["prompt", "context", "continuation", "adapter", "logprobs"])
        table.writeheader()
        table.writerows({"prompt": PROMPT, "adapter": name, "logprobs": 0} for name in (*NAMES, "c"))
        table.writerow({"context": PROMPT, "continuation": "!", "adapter": "b"})
    assert "1 of the 5 rows" in str(job())
    *generated, failed, scored = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [each["logprobs"] for each in generated] == [logprobs(reply(llm, adapter=name)) for name in NAMES]
    assert scored["logprob"] == llm.score([(PROMPT, "!")], adapter="b")[0].logprob
    assert "adapter 'c' is not loaded" in failed["error"]
    assert "1 of the 5 rows" in str(job(a=shutil.copy(files["a"], tmp_path / "moved.gguf")))
    assert "adapter a was" in str(job(a=files["b"]))
    assert "it is the input" in str(job(files["a"]))
