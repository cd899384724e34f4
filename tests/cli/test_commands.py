import json
import subprocess
import sys

import gguf
import pytest
from typer.testing import CliRunner

import jaxir
from jaxir.cli import app
from jaxir.ir import digest
from tests.reference import published
from tests.support import models
from tests.support.data import ROOT

LETTERS = ["--max-tokens", 6, "--ignore-eos"]


def invoke(*arguments, input=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), input=input, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def reply(llm, *contents):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]
    return llm.chat(messages, max_tokens=6, ignore_eos=True).text


def printed(*replies):
    return "".join(f"{text}\n" for text in replies).encode()


def test_run(tiny, tiny_file):
    assert invoke("run", "hello", "-m", tiny_file, *LETTERS).stdout_bytes == printed(reply(tiny, "hello"))
    piped = invoke(
        "run", "-", "--raw", "-m", tiny_file, "--temperature", 1, "--seed", 3, *LETTERS, input="hello"
    )
    assert piped.stdout_bytes == printed(
        tiny.generate("hello", max_tokens=6, temperature=1, seed=3, ignore_eos=True).text
    )
    assert "cut short" in piped.stderr


def test_run_with_a_schema(tiny_file, tmp_path):
    (tmp_path / "schema.json").write_text('{"enum": [[1, 2], [1, 3]]}', "utf-8-sig")
    arguments = "run", "go", "-m", tiny_file, "--schema", tmp_path / "schema.json"
    assert json.loads(invoke(*arguments).stdout) in ([1, 2], [1, 3])
    with pytest.raises(jaxir.JaxirError, match="does not satisfy the schema: it was cut short"):
        invoke(*arguments, "-n", 2)
    (tmp_path / "schema.json").write_text('{"const": [1, 1], "uniqueItems": true}')
    with pytest.raises(jaxir.JaxirError, match="does not satisfy the schema: uniqueItems at #"):
        invoke(*arguments)


def test_chat_keeps_clears_and_forgets_its_history(tiny, tiny_file):
    first, long = reply(tiny, "a"), "x" * 270
    lines = ["a", "", "b", "/clear", "a", "y" * 400, long, "/exit", "never"]
    result = invoke("chat", "-m", tiny_file, *LETTERS, input="\n".join(lines))
    assert result.stdout_bytes == printed(first, reply(tiny, "a", first, "b"), first, reply(tiny, long))
    assert "but the context holds 320" in result.stderr
    assert "forgot 1 early" in result.stderr


def test_only_chat_samples_as_the_model_recommends(tiny, tmp_path):
    advice = {"general.sampling.temp": 5.0, "general.sampling.top_k": 9}
    options = "-m", models.write_llama(tmp_path / "model.gguf", metadata=advice), "--seed", 1, *LETTERS
    for given, top_k in ((), 9), (("--top-k", 0), 0):
        settings = {"temperature": 5, "top_k": top_k, "seed": 1, "max_tokens": 6, "ignore_eos": True}
        expected = tiny.chat([{"role": "user", "content": "a"}], **settings).text
        assert invoke("chat", *options, *given, input="a").stdout_bytes == printed(expected)
        assert expected != reply(tiny, "a")
    assert invoke("run", "a", *options).stdout_bytes == printed(reply(tiny, "a"))


def test_chat_with_state_tokens(tmp_path):
    document = published.published("pk_state")
    vocabulary = models.byte_vocabulary()
    markers = ["<unk>", "<|endoftext|>", "<|user|>", "<|assistant|>"]
    tokens = [*markers, *vocabulary["tokenizer.ggml.tokens"][:256], *(f"w{n}" for n in range(140))]
    keys = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3] * 4 + [1] * 396,
    }
    models.write_document(tmp_path / "model.gguf", document, metadata=keys)
    llm = jaxir.load(tmp_path / "model.gguf")
    first = llm.generate([2, 4 + ord("a"), 3], max_tokens=6, ignore_eos=True).text
    history = [2, 4 + ord("a"), 3, *llm.tokenizer.encode(first), 1, 400, 401, 402, 2, 4 + ord("b"), 3]
    second = llm.generate(history, max_tokens=6, ignore_eos=True).text
    assert invoke("chat", "-m", tmp_path / "model.gguf", *LETTERS, input="a\nb\n").stdout_bytes == printed(
        first, second
    )


def test_convert_then_inspect(tiny_file, tmp_path):
    invoke("convert", tiny_file, "-o", tmp_path / "out.gguf", "--type", "Q4_0", "--embed-ir")
    report = json.loads(invoke("inspect", tmp_path / "out.gguf", "--json").stdout)
    reader = gguf.GGUFReader(tmp_path / "out.gguf")
    assert [(t["name"], t["type"], t["bytes"]) for t in report["tensors"]] == [
        (t.name, t.tensor_type.name, t.n_bytes) for t in reader.tensors
    ]
    assert report["digest"] == reader.fields["paperkiln.ir_sha256"].contents()
    assert json.loads(invoke("inspect", tiny_file, "--ir").stdout) == report["document"]
    assert report["memory"]["cache_per_token"] == 512
    assert {"name": "block.1.attention_weights", "op": "attention", "heads": 4} in report["values"]
    text = invoke("inspect", tiny_file).stdout
    assert "block.N.x@1 add width 64 N = 0-1" in " ".join(text.split())
    assert all(
        part in text
        for part in ("llama.block_count", "blk.1.ffn_down.weight", "q, k = rope(q, k, pos)", "weights")
    )


def test_inspect_shows_a_file_that_cannot_run_and_escapes_its_text(tmp_path):
    keys = {"general.architecture": "novel", "key\x1b[2J": "value\x1b[2J"}
    text = invoke("inspect", models.write_llama(tmp_path / "model.gguf", metadata=keys)).stdout
    assert "cannot run it: the architecture 'novel'" in text
    assert "\x1b" not in text


def test_inspect_checks_a_document_alone(tiny, tmp_path):
    (tmp_path / "a.json").write_text(tiny.model.plan.document.text)
    assert digest(tiny.model.plan.document.text) in invoke("inspect", tmp_path / "a.json").stdout


def test_perplexity_reads_text_however_it_was_saved(tiny_file, tmp_path):
    results = []
    for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]:
        (tmp_path / "a.txt").write_text("café\nau lait\n" * 9, encoding, newline=newline)
        results.append(json.loads(invoke("perplexity", tmp_path / "a.txt", "-m", tiny_file, "--json").stdout))
    assert results[0]["tokens"] == 14 * 9 - 1
    assert results == results[:1] * 3


def test_bench(tiny_file):
    rates = json.loads(invoke("bench", "-m", tiny_file, "-p", 20, "-n", 4, "-r", 2, "--json").stdout)
    assert {name: len(runs) for name, runs in rates.items()} == {"prefill": 2, "decode": 2}


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "jaxir", *map(str, arguments)], capture_output=True, cwd=ROOT
    )


def test_an_error_is_one_line_and_a_failing_status():
    done = command("run", "hi", "-m", "absent.gguf")
    assert (done.returncode, done.stdout, done.stderr) == (
        1,
        b"",
        b"error: there is no file or folder absent.gguf\n",
    )


def test_a_second_start_finds_its_programs_and_rebuilds_a_damaged_one(tiny_file, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXIR_CACHE", str(tmp_path))
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    first = command("run", "hi", "-m", tiny_file, "-n", 2)
    compiled = list(tmp_path.glob("xla/jit_*"))
    (damaged,) = tmp_path.glob("xla/jit_prefill*")
    damaged.write_bytes(half := damaged.read_bytes()[: damaged.stat().st_size // 2])
    second = command("run", "hi", "-m", tiny_file, "-n", 2)
    assert (second.returncode, second.stdout) == (0, first.stdout)
    assert [done.stderr.count(b"cache hit") for done in (first, second)] == [0, len(compiled) - 1]
    assert len(compiled) >= 3
    assert len(damaged.read_bytes()) > len(half)
    assert b"warning: " not in second.stderr
