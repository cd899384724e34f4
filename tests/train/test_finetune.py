"""`jaxir finetune`, from rows to a file that llama.cpp runs."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import jaxir
from jaxir.cli import app
from jaxir.convert import to_gguf
from jaxir.train.steps import Trainer
from tests.support import models
from tests.support.data import hub_folder, shared
from tests.support.transformers_models import llama_cpp_checkout, llama_cpp_perplexity

TEXTS = [f"{n} is {'odd' if n % 2 else 'even'}" for n in range(12)]
QUICK = (
    "--batch-size",
    4,
    "--learning-rate",
    0.02,
    "--rank",
    2,
    "--target",
    "ffn_down",
    "--held-out-share",
    0.25,
)


def run(*arguments):
    return json.loads(
        CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False).stdout
    )


def write_rows(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", TEXTS)


@pytest.fixture(scope="module")
def finetune(rows, tiny_file):
    return lambda output, *more, data=rows: run(
        "finetune", data, "-m", tiny_file, "-o", output, *QUICK, *more
    )


@pytest.fixture(scope="module")
def whole(finetune, rows):
    return finetune(rows.with_name("whole.gguf")), rows.with_name("whole.gguf")


def test_training_lowers_the_held_out_loss(whole):
    figures, file = whole
    assert (figures["rows"], figures["steps"]) == (9, 9)
    assert figures["held_out_loss"] < figures["held_out_loss_before"] - 0.5
    assert {each.name for each in file.parent.iterdir()} == {"rows.jsonl", "whole.gguf"}


def test_the_held_out_loss_is_the_models_own(whole, tiny, tiny_file, tmp_path):
    held = write_rows(tmp_path / "held.jsonl", ["13 is odd", "x"])
    options = ("--held-out", held, "--steps", 1, "-o", tmp_path / "peft")
    figures = run("finetune", held, "-m", tiny_file, "--adapter", whole[1], *options)
    merged = jaxir.load(to_gguf(tiny.model, tmp_path / "merged.gguf", adapter=whole[1]))
    scores = merged.score([([ord("1")], [*b"3 is odd", models.END]), ([ord("x")], [models.END])])
    assert figures["held_out_loss_before"] == pytest.approx(
        -sum(each.logprob for each in scores) / 10, rel=0.02
    )
    assert jaxir.load_adapter(tmp_path / "peft", tiny.model).keys() == {"blk.{i}.ffn_down.weight"}


def test_a_stopped_run_resumes_as_the_same_run(finetune, whole, tmp_path, monkeypatch):
    output, step, done = tmp_path / "adapter.gguf", Trainer.step, []

    def until_the_fifth(*arguments):
        done.append(None)
        if len(done) == 5:  # what a kill would leave
            shutil.copy(f"{output}.checkpoint", tmp_path / "left")
            raise InterruptedError
        return step(*arguments)

    monkeypatch.setattr(Trainer, "step", until_the_fifth)
    with pytest.raises(InterruptedError):
        finetune(output, "--checkpoint-seconds", 0)
    shutil.move(tmp_path / "left", f"{output}.checkpoint")
    with pytest.raises(jaxir.JaxirError, match="--epochs was 3 and is now 4"):
        finetune(output, "--epochs", 4)
    with pytest.raises(jaxir.JaxirError, match="the data has changed"):
        finetune(output, data=write_rows(tmp_path / "other.jsonl", TEXTS[::-1]))
    assert finetune(output)["held_out_loss"] == whole[0]["held_out_loss"]
    assert (output.read_bytes(), len(done)) == (whole[1].read_bytes(), 5 + 5)


def test_nothing_is_replaced(finetune, whole, rows, tiny_file, tmp_path):
    other = models.write_llama(tmp_path / "other.gguf")
    (tmp_path / "taken.gguf.checkpoint").write_text("notes")
    (tmp_path / "link.gguf").symlink_to(rows)
    for output, message in [
        (tiny_file, "it is the input"),
        (tmp_path / "link.gguf", "it is the input"),
        (rows, "it is a file"),
        (other, "is not an adapter"),
        (tmp_path / "taken.gguf", "not a run's checkpoint"),
    ]:
        with pytest.raises(jaxir.JaxirError, match=message):
            finetune(output, "--overwrite")
    with pytest.raises(jaxir.JaxirError, match="exists already"):
        finetune(whole[1])


@pytest.mark.slow
def test_a_killed_process_resumes(rows, tiny_file, tmp_path):
    def command(name):
        options = [*QUICK, "--steps", 300, "--checkpoint-seconds", 0, "-o", tmp_path / name]
        return list(map(str, [sys.executable, "-m", "jaxir", "finetune", rows, "-m", tiny_file, *options]))

    subprocess.run(command("whole.gguf"), check=True)
    with subprocess.Popen(command("killed.gguf"), stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("step 30 "))
        process.kill()
    assert "resuming at step" in subprocess.run(command("killed.gguf"), capture_output=True, text=True).stderr
    assert (tmp_path / "killed.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()


@pytest.mark.slow
def test_llama_cpp_runs_an_adapter_that_was_trained_on_q4_0(tmp_path):
    llama_cpp_checkout()
    model = to_gguf(hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "model.gguf", type="q4_0")
    prompts = map(json.loads, shared("prompts/spec_bench.jsonl").read_text().splitlines())
    lines = [each["turns"][0] for each in prompts if each["category"] in ("translation", "math_reasoning")]
    held, adapter = lines[::2], tmp_path / "adapter.gguf"
    data = write_rows(tmp_path / "rows.jsonl", lines[1::2])
    options = ("--held-out", write_rows(tmp_path / "held.jsonl", held), "--steps", 10, "--batch-size", 4)
    figures = run("finetune", data, "-m", model, "-o", adapter, "--learning-rate", 1e-3, *options)
    assert figures["held_out_loss"] < figures["held_out_loss_before"] - 0.2

    (text := tmp_path / "text.txt").write_text("\n".join(held))
    arguments = ("perplexity", text, "-m", model, "--method", "llama.cpp", "--window", 128)
    plain, ours = (run(*arguments, *more)["perplexity"] for more in ((), ("--adapter", adapter)))
    windows = "-c", 128, "-b", 128, "--no-escape"
    theirs = llama_cpp_perplexity("-m", model, "--lora", adapter, "-f", text, *windows)
    print(f"{figures}; perplexity {plain:.3f} without it, {ours:.3f} with it, {theirs:.3f} in llama.cpp")
    assert ours == pytest.approx(theirs, rel=0.01)
    assert abs(np.log(ours / plain)) > 0.05
