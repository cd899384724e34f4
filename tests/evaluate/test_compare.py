import json
import re
import shlex
import shutil
import weakref
from types import SimpleNamespace

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import jaxir
from jaxir.cli import app, options
from jaxir.evaluate.compare import run
from tests.support import models, tasks
from tests.support.data import ROOT

TEXT = bytes(np.random.default_rng(0).integers(97, 123, 300).tolist())


@pytest.fixture
def command(tmp_path, monkeypatch, tiny_file):
    """Runs in a folder that has `model.gguf` and `articles.txt`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "_TIMED_RUNS", 1)
    shutil.copy(tiny_file, "model.gguf")
    (tmp_path / "articles.txt").write_bytes(TEXT)
    return lambda line: CliRunner().invoke(app, shlex.split(line))


def figures(folder):
    return json.loads((folder / "comparison" / "report.json").read_text())["models"]


def test_the_readme_goes_from_a_table_to_a_comparison(command, tiny, tmp_path, monkeypatch):
    (block,) = (
        b for b in re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S) if "--gold" in b
    )
    batch, compare = (line.removeprefix("jaxir") for line in block.replace("\\\n", "").splitlines())
    for name, shift in (("F16", 1), ("Q8_0", 0), ("Q4_0", -1)):  # of one type, so as to compile once
        keys, tensors = models.llama()
        tensors["blk.0.attn_norm.weight"][:8] += shift * 0.02
        storages = {each: models.Storage.Q8_0 for each, array in tensors.items() if array.ndim == 2}
        models.write(tmp_path / f"{name}.gguf", keys, tensors, storages)
    questions = [f"Is {n} odd?" for n in range(8)]
    asked = [[{"role": "user", "content": f"{each} Answer in one word."}] for each in questions]
    golds = [tiny.chat(each, max_tokens=8).text for each in asked[:6]] + ["no", "yes"]
    pq.write_table(pa.table({"question": questions, "answer": golds}), "quiz.parquet")

    assert command(batch).stdout.startswith("accuracy 75.0% (")
    assert pq.read_table("answers.parquet")["correct"].to_pylist() == [True] * 6 + [False] * 2

    loaded, held = [], []

    def load(source, **keywords):
        assert not any(each() for each in held), "an earlier model is still in memory"
        llm = jaxir.load(source, **keywords)
        loaded.append(source)
        held.extend(map(weakref.ref, [llm._engine, *jax.tree.leaves(llm.model.matrices)]))
        return llm

    monkeypatch.setattr(options, "load", load)
    result = command(compare)
    assert (result.exception, loaded) == (None, ["F16.gguf", "Q8_0.gguf", "Q4_0.gguf"])
    assert (tmp_path / "comparison" / "comparison.png").read_bytes().startswith(b"\x89PNG")
    assert result.stdout in (tmp_path / "comparison" / "report.md").read_text()

    reference, fine, _ = figures(tmp_path)
    p, q = (np.exp(np.float64(llm.logits(list(TEXT))[:-1])) for llm in (jaxir.load("F16.gguf"), tiny))
    p, q = p / p.sum(1, keepdims=True), q / q.sum(1, keepdims=True)
    assert fine["kl_divergence"] == pytest.approx((p * np.log(p / q)).sum(1).mean(), rel=1e-3)
    assert fine["top1_agreement"] == (p.argmax(1) == q.argmax(1)).mean()
    assert fine["bits_per_byte"] == pytest.approx(-np.log2(q[range(299), list(TEXT[1:])]).mean(), rel=1e-5)
    assert fine["bytes"] == (tmp_path / "Q8_0.gguf").stat().st_size
    theirs, ours = reference["accuracy"]["Accuracy"], fine["accuracy"]["Accuracy"]
    assert (ours["value"], ours["difference"]["value"]) == (0.75, 0.75 - theirs["value"])
    assert re.search(rf"\| Q8_0 .*\| {fine['perplexity']:.3f} .*\| 75.0%, \+", result.stdout)


def test_other_tokenizers_and_failures_stop_nothing(command, tmp_path):
    tokens = models.byte_vocabulary()["tokenizer.ggml.tokens"]
    models.write_llama(tmp_path / "other.gguf", metadata={"tokenizer.ggml.tokens": ["ab", *tokens[1:]]})
    models.write_poisoned(tmp_path / "broken.gguf", TEXT[0])
    result = command("compare model.gguf broken.gguf other.gguf ./model.gguf --text articles.txt")
    _, broken, other, same = figures(tmp_path)
    assert "non-finite" in broken["error"]
    assert "for broken;" in str(result.exception)
    assert ("kl_divergence" in other, "other has another tokenizer" in result.stdout) == (False, True)
    assert (same["name"], same["top1_agreement"]) == ("./model.gguf", 1)
    assert abs(same["kl_divergence"]) < 1e-6


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("missing.gguf", "missing.gguf"),
        ("articles.txt", "^articles.txt: "),
        ("--rows articles.txt", "needs --gold"),
        ("--gold answer", "give its --rows"),
        ("--limit 3", "only to --tasks"),
        ("--text articles.txt --window 999", "from 4 to 320"),
        ("-o articles.txt", "cannot write"),
    ],
)
def test_a_slip_is_named_before_any_model_is_loaded(command, monkeypatch, rest, cause):
    monkeypatch.setattr(options, "load", lambda *_, **__: pytest.fail("it loaded"))
    error = command(f"compare model.gguf {rest}").exception
    assert isinstance(error, jaxir.JaxirError)
    assert re.search(cause, str(error))


def test_predictions_that_the_disk_has_no_room_for(command, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**28 + 2 * models.VOCAB * 100))
    error = command("compare model.gguf model.gguf --text articles.txt").exception
    assert re.search(r"for 299 tokens take .* room for those of 100;", str(error))


@pytest.mark.slow
def test_tasks_have_the_harnesss_own_figures(command, tmp_path, monkeypatch):
    for name, value in tasks.OFFLINE.items():
        monkeypatch.setenv(name, value)
    models.write_llama(tmp_path / "other.gguf", seed=1)
    files = ",".join(str(tasks.write_task(tmp_path, kind, 12)) for kind in ("choice", "rolling"))
    (tmp_path / "more").mkdir()
    for name in ("a", "b"):
        tasks.write_task(tmp_path, "choice", 12, task=name).rename(tmp_path / "more" / f"{name}.yaml")
    tasks.write_task(tmp_path, "choice", 12)
    (tmp_path / "more" / "both.yaml").write_text("group: both\ntask: [a, b]\n")
    with pytest.warns(jaxir.JaxirWarning, match="rolling is left out"):
        assert not command(f"compare model.gguf other.gguf --tasks {files},more/both.yaml").exception
    expected = json.loads(command(f"eval -m other.gguf --tasks {files} --json").stdout)["results"]["choice"]
    reference, other = (each["accuracy"] for each in figures(tmp_path))
    for metric in ("acc", "acc_norm"):
        found, pooled = other[f"choice {metric}"], other[f"both {metric}"]
        assert found["value"] == pooled["value"] == pytest.approx(expected[f"{metric},none"])
        assert found["difference"]["value"] == pytest.approx(
            found["value"] - reference[f"choice {metric}"]["value"]
        )
        assert (found["questions"], pooled["questions"]) == (12, 24)
