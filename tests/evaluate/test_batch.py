import json
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import jaxir
from jaxir import JaxirError
from jaxir.cli import app
from jaxir.evaluate.batch import order
from jaxir.evaluate.batch.answers import Answerer
from jaxir.evaluate.batch.job import run_job
from jaxir.evaluate.batch.manifest import Manifest
from jaxir.evaluate.batch.rows import SETTINGS, SUBJECTS, Row
from jaxir.files import Journal
from tests.support import models
from tests.support.jobs import Job

HELLO = [{"role": "user", "content": "hello"}]
MIXED = [
    {"id": "a", "prompt": "one", "temperature": 1},
    {"context": "two", "choices": [" x", " yz"]},
    {"prompt": "three", "temperature": -1},
    {"prompt": "x" * 400},
    {"messages": HELLO, "temperature": 1},
]


def one_at_a_time(llm, context, continuation):
    logits = np.float64(llm.logits([*context, *continuation[:-1]]))[len(context) - 1 :]
    logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    return pytest.approx(logprobs[range(len(continuation)), list(continuation)].sum(), abs=1e-4)


def test_each_kind_of_row(job, tiny):
    prompt, chat, pair, choices, asked, constrained, twice = job(
        [
            {"id": "p", "prompt": "hello", "max_tokens": 3.0, "text": "mine", "tags": ["é\u2028"]},
            {"messages": HELLO, "logprobs": 2},
            {"context": "caf", "continuation": "é"},
            {"context": "Q:", "choices": [" yes", " no"], "label": 1},
            {"messages": HELLO, "choices": ["hi", "go away"]},
            {"prompt": "go", "schema": {"enum": [12, 13]}},
            {"prompt": "go", "n": 2, "temperature": 2, "seed": 5},
        ]
    )
    alone = tiny.generate("hello", max_tokens=3)
    assert prompt == {
        "id": "p",
        "text": alone.text,
        "finish_reason": "length",
        "prompt_tokens": 5,
        "completion_tokens": 3,
        "completion_bytes": len(alone.text.encode()),
        "max_tokens": 3.0,
        "input_text": "mine",
        "tags": ["é\u2028"],
    }
    alone = tiny.chat(HELLO, max_tokens=4, logprobs=2)
    assert (chat["id"], chat["text"], chat["logprobs"]) == (
        2,
        alone.text,
        [e.logprob for e in alone.logprobs],
    )
    assert list(map(dict, chat["top_logprobs"])) == [each.top for each in alone.logprobs]
    assert pair["logprob"] == one_at_a_time(tiny, b"caf", "é".encode())
    assert (pair["prompt_tokens"], pair["completion_tokens"], pair["completion_bytes"]) == (3, 2, 2)
    assert choices["logprobs"] == [one_at_a_time(tiny, b"Q:", each) for each in (b" yes", b" no")]
    assert (choices["best"], choices["label"]) == (np.argmax(choices["logprobs"]), 1)
    conversation = tiny.model.lexicon.template.encode(HELLO)
    assert asked["logprobs"] == [one_at_a_time(tiny, conversation, each) for each in (b"hi", b"go away")]
    assert constrained["text"] in ("12", "13")
    assert (
        twice["text"][0] == tiny.generate("go", max_tokens=4, temperature=2, seed=5).text != twice["text"][1]
    )


def test_a_draw_depends_on_the_id_and_the_jobs_seed_alone(job):
    rows = [{"id": n, "prompt": "the same start " * 5, "temperature": 3, "max_tokens": 8} for n in range(5)]
    texts = [answer["text"] for answer in job(rows)]
    assert len(set(texts)) == 5
    assert [answer["text"] for answer in job(rows[::-2], overwrite=True)] == texts[::-2]
    assert job([rows[3] | {"id": "3"}], overwrite=True)[0]["text"] == texts[3]
    assert job(rows[:1], {"seed": 1}, overwrite=True)[0]["text"] != texts[0]


def test_bad_rows_name_their_cause_and_stop_nothing(job):
    bad = {
        "not valid JSON": "{oops",
        "has none of these": {"question": "a"},
        "has choices and prompt": {"prompt": "a", "choices": ["b"]},
        "choices must be a JSON list": {"context": "a", "choices": "b, c"},
        "each choice must be some text": {"context": "a", "choices": ["b", 3]},
        "temperature must be": {"prompt": "a", "temperature": "hot"},
        "n must be": {"prompt": "a", "n": 0},
        "tools needs messages": {"prompt": "a", "tools": []},
        "400 tokens, but the context holds 320": {"prompt": "x" * 400},
        "--overflow left": {"context": "x" * 400, "continuation": "y"},
        "uniqueItems at #": {
            "prompt": "a",
            "schema": {"const": [1, 1], "uniqueItems": True},
            "max_tokens": 9,
        },
    }
    *failed, last = job([*bad.values(), {"prompt": "fine"}])
    for line, (cause, answer) in enumerate(zip(bad, failed, strict=True), 1):
        assert answer["error"].startswith(f"line {line}: ")
        assert cause in answer["error"]
    assert (failed[1]["question"], last["completion_tokens"], job.tally.failed) == ("a", 4, len(bad))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-2, 2) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@pytest.mark.slow
@settings(max_examples=30)
@given(st.lists(st.dictionaries(st.sampled_from(sorted({*SUBJECTS, *SETTINGS} - {"n"})), JSON, max_size=2)))
def test_any_row_gets_an_answer(tiny, changes):
    rows = [Row(n, n, {"prompt": "a"} | each | {"max_tokens": 1}) for n, each in enumerate(changes)]
    answers = list(Answerer(tiny, {"seed": 0}, "left").answer_all(rows))
    assert [answer["id"] for answer in answers] == list(range(len(rows)))
    assert not [answer for answer in answers if "Error: " in answer.get("error", "")]


def test_overflow_left_keeps_the_end(job, tiny):
    text = bytes(np.random.default_rng(0).integers(97, 123, 400).tolist())
    messages = [{"role": "user", "content": text.decode()}]
    rows = [
        {"prompt": text.decode()},
        {"context": text.decode(), "choices": ["a", "bcd"]},
        {"messages": messages},
    ]
    prompt, choices, chat, hopeless = job(
        [*rows, {"context": "a", "continuation": "b" * 400}], overflow="left"
    )
    assert (prompt["text"], prompt["cut_tokens"]) == (tiny.generate(list(text[84:]), max_tokens=4).text, 84)
    assert choices["logprobs"] == [one_at_a_time(tiny, text[82:], each) for each in (b"a", b"bcd")]
    assert (
        chat["text"] == tiny.generate(tiny.model.lexicon.template.encode(messages)[-316:], max_tokens=4).text
    )
    assert "a continuation alone fills the context" in hopeless["error"]


def test_a_chat_that_is_cut_keeps_its_reasoning_apart(job, tmp_path):
    template = {"tokenizer.chat_template": f"{{# </think> #}}{models.CHATML}<think>\n"}
    job.llm = jaxir.load(models.write_llama(tmp_path / "m.gguf", metadata=template))
    row = {"messages": [{"role": "user", "content": "x" * 400}], "allowed_tokens": [97]}
    (answer,) = job([row], overflow="left")
    assert (answer["reasoning"], answer["text"], answer["prompt_tokens"]) == ("aaaa", "", 316)


def test_overflow_left_keeps_bos(job, tmp_path):
    job.llm = jaxir.load(
        models.write_llama(tmp_path / "m.gguf", metadata={"tokenizer.ggml.add_bos_token": True})
    )
    (answer,) = job([{"context": "ab" * 200, "continuation": "c"}], overflow="left")
    assert answer["logprob"] == one_at_a_time(job.llm, [models.END, *(b"ab" * 200)[-319:]], b"c")


def test_an_openai_batch_file(job, tiny):
    chat = {"model": "m", "messages": HELLO, "max_completion_tokens": 3, "logprobs": True, "top_logprobs": 2}
    bodies = [
        ("/v1/chat/completions", chat),
        ("/v1/completions", {"prompt": ["a", "bc"], "n": 2}),
        ("/v1/completions", {"prompt": "x" * 400}),
        ("/v1/embeddings", {"input": "a"}),
    ]
    chat, texts, long, other = job(
        {"custom_id": f"r{n}", "method": "POST", "url": url, "body": body}
        for n, (url, body) in enumerate(bodies)
    )
    assert (chat["custom_id"], chat["error"], chat["response"]["status_code"]) == ("r0", None, 200)
    (choice,), alone = chat["response"]["body"]["choices"], tiny.chat(HELLO, max_tokens=3)
    assert choice["message"]["content"] == alone.text
    assert [(e["bytes"], len(e["top_logprobs"])) for e in choice["logprobs"]["content"]] == [
        ([token], 2) for token in alone.tokens
    ]
    assert [each["text"] for each in texts["response"]["body"]["choices"]] == [
        tiny.generate(prompt, max_tokens=4).text for prompt in ("a", "a", "bc", "bc")
    ]
    assert texts["response"]["body"]["usage"] == {
        "prompt_tokens": 3,
        "completion_tokens": 16,
        "total_tokens": 19,
    }
    assert (long["response"], long["error"]["code"]) == (None, "context_length_exceeded")
    assert "'/v1/embeddings'" in other["error"]["message"]


def test_it_resumes_from_any_byte(job, ran):
    job(MIXED)
    whole = job.target.read_bytes()
    first = whole.index(b"\n") + 1
    for kept in (
        b"",
        whole[:9],
        whole[: first - 1],
        whole[:first],
        whole[:first] + b"\0\0}\n",
        whole[:-1],
        whole,
    ):
        job.target.write_bytes(kept)
        ran.clear()
        job()
        assert job.target.read_bytes() == whole
        assert ran == list(range(kept.partition(b"\0")[0].count(b"\n") + 1, 6))


def test_it_resumes_only_as_the_same_job(job, tiny_file, tmp_path):
    job(MIXED)
    job.target.write_bytes(kept := b"".join(job.target.read_bytes().splitlines(keepends=True)[:2]))
    with pytest.raises(JaxirError, match="max_tokens was 4 and is now 5"):
        job(defaults={"max_tokens": 5})
    with pytest.raises(JaxirError, match="the input has changed"):
        job(MIXED[:-1])
    for change in ({"seed": 1}, {"metadata": {"tokenizer.chat_template": "other"}}):
        job.llm = jaxir.load(models.write_llama(tmp_path / "other.gguf", **change))
        with pytest.raises(JaxirError, match="the model has changed"):
            job(MIXED)
    assert job.target.read_bytes() == kept

    job.llm = jaxir.load(tiny_file)
    job.source.write_text(json.dumps(MIXED, indent=1), "utf-16")
    assert len(job()) == 5


def test_it_harms_no_file(job):
    job.target.write_text("precious\n")
    with pytest.raises(JaxirError, match="no manifest to resume from"):
        job(MIXED)
    with pytest.raises(JaxirError, match="is the input"):
        run_job(None, job.source, job.source, {}, overwrite=True)
    with pytest.raises(JaxirError, match="top_p must be"):
        job(defaults={"top_p": 2}, overwrite=True)
    with Journal(job.target), pytest.raises(JaxirError, match="another process is writing"):
        job(overwrite=True)
    assert job.target.read_text() == "precious\n"

    job(overwrite=True)
    job.target.write_bytes(edited := job.target.read_bytes().partition(b"\n")[2])
    with pytest.raises(JaxirError, match="line 1 is not what the job wrote"):
        job()
    assert job.target.read_bytes() == edited


@pytest.mark.parametrize("text", ["", "precious", "precious\n", '{"id": "a", "prompt": "one"}\n', "a copy"])
def test_it_harms_no_side_file_that_it_did_not_write(job, text):
    manifest, retry = (job.target.with_name(f"out.jsonl.{each}") for each in ("manifest", "retry"))
    manifest.write_text(text)
    with pytest.raises(JaxirError, match="is not the manifest of a job"):
        job(MIXED[2::-2], overwrite=True)
    assert manifest.read_text() == text
    manifest.rename(retry)
    job()
    if text == "a copy":
        retry.write_text(text := job.target.read_text())
    with pytest.raises(JaxirError, match="a retry needs the name"):
        job(retry_errors=True)
    job(MIXED[:1], overwrite=True)
    assert retry.read_text() == text


def test_a_retry_that_was_killed_before_its_first_line_goes_on(job, monkeypatch):
    before = job(MIXED[2::-2])
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            job(retry_errors=True)
    (retry := job.target.with_name("out.jsonl.retry")).touch()  # which only a kill leaves
    assert job(retry_errors=True) == before
    assert not retry.exists()


def test_a_retry_runs_only_the_failures_and_may_cure_them(job, ran, monkeypatch):
    before = job(MIXED)
    mended = [*MIXED[:2], {"id": "new", "prompt": "three"}, *MIXED[3:]]
    with pytest.raises(JaxirError, match="the input has changed"):
        job([{"id": "a", "prompt": "other"}, *mended[1:]], retry_errors=True)

    def interrupted(journal, line, append=Journal.append):
        append(journal, line[:9] if b"cut_tokens" in line else line)
        if b"cut_tokens" in line:
            raise KeyboardInterrupt

    kept = job.target.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", interrupted)
        with pytest.raises(KeyboardInterrupt):
            job(mended, retry_errors=True, overflow="left")
    assert (job.target.read_bytes(), ran[5:]) == (kept, [3, 4])

    after = job(retry_errors=True, overflow="left")
    assert (job.tally.failed, ran[7:], after[:2] + after[4:]) == (0, [4], before[:2] + before[4:])
    assert sorted(path.name for path in job.target.parent.iterdir()) == [
        "in.jsonl",
        "out.jsonl",
        "out.jsonl.manifest",
    ]
    assert after == job(overwrite=True, overflow="left")


def test_a_job_goes_on_once_its_tokenizer_is_converted_rightly(tmp_path):
    vocabulary = {name.rpartition(".")[2]: value for name, value in models.byte_vocabulary().items()}

    def job(kind, **more):
        keys = {
            "tokens": [*vocabulary["tokens"][:-1], "▁▁"],
            "token_type": [*vocabulary["token_type"][:-1], kind],
        }
        metadata = {f"tokenizer.ggml.{name}": value for name, value in (keys | more).items()}
        return Job(tmp_path, jaxir.load(models.write_llama(tmp_path / f"{kind}.gguf", metadata=metadata)))

    before = job(4)(MIXED[:1])
    assert job(1, suppress_tokens=[7])() == before
    with pytest.raises(JaxirError, match="the model has changed"):
        job(3, eos_token_id=np.uint32(7))()


def test_the_first_version_of_the_manifest_stays_readable(tmp_path):
    stored = {"format": "jaxir batch", "version": 1, "input": "i", "rows": 2, "model": "m"}
    stored |= {"settings": {"seed": 0}, "answered": None}
    (path := tmp_path / "manifest").write_text(json.dumps(stored))
    assert not Manifest.read(path).changes(Manifest("i", 2, "m", {"seed": 0, "added later": 1}), None)
    graded = Manifest("i", 2, "m", {"seed": 0, "gold": "a"})
    assert Manifest.read(path).changes(graded, None) == ['gold was null and is now "a"']
    for text, cause in ((json.dumps(stored | {"version": 2}), "a later jaxir"), ("[]", "not the manifest")):
        path.write_text(text)
        with pytest.raises(JaxirError, match=cause):
            Manifest.read(path)


def test_a_job_that_the_first_release_began_resumes(job, tiny_file, ran):
    """The manifest and the first answer are that release's, and so are the texts that are expected."""
    job.source.write_text(
        "id,prompt,max_tokens,note\n" + "".join(f"q{n},{n} + {n} =,2,x\n" for n in (1, 2, 3))
    )
    job.target.with_suffix(".jsonl.manifest").write_text("""{
        "format": "jaxir batch", "version": 1, "rows": 3, "answered": null,
        "input": "1d008f4e087a13d21ace33b99e02bed4914e698b86d0234b1432ebffcfe6eca4",
        "model": "2722510498fd1c51a0fb0ad8292ca6e629238f8e1053b440e77424d2c8c155a8",
        "settings": {
            "max_tokens": 1024, "temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": 0,
            "repeat_penalty": 1.0, "repeat_window": 64, "presence_penalty": 0.0, "frequency_penalty": 0.0,
            "stop": null, "ignore_eos": false, "schema": null,
            "ctx": 320, "activations": "f32", "kv_format": "f32", "overflow": "error"
        }
    }""")
    job.target.write_text(
        '{"id": "q1", "text": "\ufffd\ufffd", "finish_reason": "length", "prompt_tokens": 7, '
        '"completion_tokens": 2, "completion_bytes": 6, "note": "x"}\n{"id": "q2", "te',
        encoding="utf-8",
    )
    arguments = ["batch", job.source, "-o", job.target, "-m", tiny_file, "--precision", "exact"]
    CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    texts = [json.loads(line)["text"] for line in job.target.read_bytes().splitlines()]
    assert (texts, ran) == (["\ufffd\ufffd", "\ufffd\ufffd", "A\x0e"], [2, 3])


def test_rows_that_need_no_step(job):
    assert [answer["text"] for answer in job([{"prompt": "a", "max_tokens": 0}] * 200)] == [""] * 200


def test_rows_are_read_only_a_little_ahead(tiny):
    read = []
    rows = (read.append(n) or Row(n, n, {"context": f"{n}", "continuation": "a"}) for n in range(10_000))
    assert next(Answerer(tiny, {"seed": 0}, "error").answer_all(rows))["id"] == 0
    assert len(read) < 1_000


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(job, monkeypatch):
    monkeypatch.setattr(order, "WINDOW_CHARACTERS", 2**20)

    def peak(count):
        job.write(
            {"context": f"{n:05} asks " * 4, "continuation": "a", "note": "x" * 9999} for n in range(count)
        )
        tracemalloc.start()
        run_job(lambda: job.llm, job.source, job.target, {}, overwrite=True)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    _, few, many = map(peak, (70, 1100, 1700))
    assert many - few < 2**20


def test_the_command(job, tiny_file):
    job.source.write_text("Prompts\nid;prompt;temprature\n01;hello;1\n02;;1\n")
    arguments = list(map(str, ["batch", job.source, "-o", job.target, "-m", tiny_file, "-n", 2]))
    summary = r'1 of the 2 rows in .* failed; --retry-errors .*\n  id "02": line 4'
    with pytest.warns(jaxir.JaxirWarning, match="'temperature'"), pytest.raises(JaxirError, match=summary):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    first = json.loads(job.target.read_text().splitlines()[0])
    assert (first["id"], first["text"]) == ("01", job.llm.generate("hello", max_tokens=2).text)
