import numpy as np
import pytest
import safetensors.numpy

import jaxir
from jaxir.engine.device import programs
from tests.reference import documents, interpreter, published
from tests.support import models
from tests.support.data import ROOT
from tests.support.models import assert_close

IDS = np.random.default_rng(0).integers(256, size=100).tolist()


def load_document(tmp_path, document, **keywords):
    weights = models.write_document(tmp_path / "model.gguf", document)
    return jaxir.load(tmp_path / "model.gguf", **keywords), weights


@pytest.mark.parametrize("seed", models.quick_and_slow(documents.SEEDS, 3))
def test_any_run_of_calls_equals_a_fresh_run(tmp_path, seed):
    """Bit for bit against the product's own single call, and within tolerance of the interpreter."""
    document, rng = documents.random_document(seed), np.random.default_rng(seed)
    llm, weights = load_document(tmp_path, document, precision="exact")
    session, ids, saved = llm.session(), [], []
    for action in [
        "forward",
        *rng.choice(["forward", "truncate", "snapshot", "restore", "fork", "file"], 14),
    ]:
        if action == "truncate":
            ids = ids[: rng.integers(len(ids) + 1)]
            session.truncate(len(ids))
        elif action == "snapshot":
            saved.append((session.snapshot(), ids))
        elif action == "restore" and saved:
            snapshot, ids = saved[rng.integers(len(saved))]
            session.restore(snapshot)
        elif action == "fork":
            original, session = session, session.fork()
            original.truncate(0)
        elif action == "file" and seed % 4 == 1:
            session.save(tmp_path / "session")
            session = llm.session().load(tmp_path / "session")
        new = list(documents.random_ids(document, rng, rng.integers(1, 16)))[: min(llm.ctx, 64) - len(ids)]
        if new:
            ids = [*ids, *new]
            np.testing.assert_array_equal(session.forward(new), llm.logits(ids)[-len(new) :])
        assert session.tokens == ids
    expected = interpreter.run(document, weights, ids)
    assert_close(llm.logits(ids), expected.logits)
    assert session.depths == list(expected.depths)


@pytest.mark.parametrize("seed", models.quick_and_slow(range(12, 18), 1))
def test_generating_in_a_batch_equals_greedy_choices_from_fresh_runs(tmp_path, seed):
    document, rng = documents.random_document(seed), np.random.default_rng(seed)
    llm, _ = load_document(tmp_path, document)
    prompts = [list(documents.random_ids(document, rng, length)) for length in (3, 14)]
    for prompt, out in zip(prompts, llm.generate_batch(prompts, max_tokens=45), strict=True):
        ids = prompt + out.tokens
        assert out.tokens == [llm.logits(ids[:n])[-1].argmax() for n in range(len(prompt), len(ids))]


def test_generation_crosses_a_longrope_switch(tmp_path):
    document = published.published("phi3_longrope")
    llm, weights = load_document(tmp_path, document, precision="exact")
    out = llm.generate(prompt := [n % 7 for n in range(28)], max_tokens=8, logprobs=0)
    for n, chosen in enumerate(out.logprobs):
        logits = interpreter.run(document, weights, prompt + out.tokens[:n]).logits[-1]
        assert chosen.logprob == pytest.approx(logits.max() - np.log(np.exp(logits).sum()), abs=1e-4)


def test_forward_gives_all_the_last_few_or_no_rows(tiny):
    whole, session = tiny.logits(IDS), tiny.session()
    assert session.forward(IDS[:50], last=0).shape == (0, models.VOCAB)
    np.testing.assert_array_equal(session.forward(IDS[50:90], last=3), whole[87:90])
    np.testing.assert_array_equal(session.forward(IDS[90:]), whole[90:])


def test_generate_extends_the_session(tiny):
    session = tiny.session()
    session.forward(IDS[:40])
    first = session.generate(max_tokens=5, ignore_eos=True)
    assert first == tiny.generate(IDS[:40], max_tokens=5, ignore_eos=True)
    second = session.generate(
        "ab", max_tokens=20, stop=[tiny.generate([*session.tokens, 97, 98], max_tokens=2).tokens]
    )
    assert session.tokens == [*IDS[:40], *first.tokens, 97, 98, *second.tokens]
    assert len(second.tokens) == 2
    np.testing.assert_array_equal(session.forward([1]), tiny.logits(session.tokens)[-1:])


def test_eviction_returns_pages_to_the_pool(tmp_path):
    document = published.published("pk_state")
    document["model"]["ctx"] = document["block"]["state"][0]["max_len"] = 512
    llm, _ = load_document(tmp_path, document)
    turn = [*IDS[:97], 400, 401, 402]
    evicting, keeping = llm.session(), llm.session(evict=False)
    for _ in range(5):
        np.testing.assert_array_equal(evicting.forward(turn), keeping.forward(turn))
    assert evicting.positions == [100 * n + k for n in range(5) for k in (97, 98, 99)]
    assert (len(keeping.positions), keeping.nbytes) == (500, 17 * evicting.nbytes)
    keeping.truncate(0)
    assert llm._engine.stats.pages_in_use == 1


def test_an_idle_session_gives_up_its_pages_and_recovers(tiny, tiny_file):
    llm = jaxir.load(tiny_file, cache_bytes=10 * 16384)  # ten pages
    session = llm.session()
    session.forward(IDS[:99])
    llm.generate(IDS * 3, max_tokens=1)
    assert session._sequence.computed == 0
    np.testing.assert_array_equal(session.forward(IDS[99:]), tiny.logits(IDS)[-1:])


def test_a_failed_call_leaves_the_session_as_it_was(tiny, monkeypatch):
    session = tiny.session()
    session.forward(IDS[:10])
    for call in (
        lambda: session.forward([1, 999]),
        lambda: session.forward([1] * 311),
        lambda: session.forward([1], last=2),
        lambda: session.generate([1] * 310),
        lambda: session.truncate(11),
        lambda: session.restore("snapshot"),
        lambda: session.load("absent"),
    ):
        with pytest.raises(jaxir.JaxirError):
            call()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(programs, "burst", lambda *_: 1 / 0)
        session.generate("more")
    assert session.tokens == IDS[:10]
    np.testing.assert_array_equal(session.forward(IDS[10:20]), tiny.logits(IDS[:20])[10:])


@pytest.mark.parametrize(
    ("kv_format", "bits"), [("f32", 32), ("f16", 16), ("bf16", 16), ("q8", 8.5), ("q4", 4.5)]
)
def test_bytes_held_follow_the_cache_format(tiny_file, kv_format, bits):
    session = jaxir.load(tiny_file, kv_format=kv_format).session()
    session.forward(IDS[:40], last=0)
    assert (
        session.nbytes == 64 * (2 * 2 * 2 * 32) * bits / 8
    )  # two pages; layers, keys and values, heads, width
    assert session.positions == list(range(40))


@pytest.fixture
def saved(tiny, tmp_path):
    session = tiny.session()
    session.forward(IDS[:40])
    session.save(tmp_path / "saved")
    return tmp_path / "saved"


def test_a_saved_session_resumes_without_running_again(tiny_file, saved):
    llm = jaxir.load(tiny_file, ctx=64)
    session = llm.session().load(saved)
    assert session._sequence.computed == 40
    np.testing.assert_array_equal(session.forward(IDS[40:50]), llm.logits(IDS[:50])[40:])


def test_a_saved_session_holds_nothing_of_other_sequences(tiny_file, tmp_path):
    contents = []
    for earlier in (IDS[:64], IDS[10:74]):
        llm = jaxir.load(tiny_file)
        llm.logits(earlier)
        (session := llm.session()).forward(IDS[:5])
        session.save(tmp_path / "saved")
        contents.append({k: a.tobytes() for k, a in safetensors.numpy.load_file(tmp_path / "saved").items()})
    assert contents[0] == contents[1]


def test_a_saved_session_opens_under_other_settings(tiny_file, saved):
    llm = jaxir.load(tiny_file, backend="xla", precision="exact")
    assert_close(llm.session().load(saved).forward(IDS[40:50]), llm.logits(IDS[:50])[40:])


def test_a_file_of_format_version_1_still_opens(tiny):
    session = tiny.session().load(ROOT / "tests" / "api" / "session-v1.safetensors")
    assert session.tokens == list(b"version one")
    assert_close(session.forward([33]), tiny.logits(list(b"version one!"))[-1:], 0.05)


def test_a_file_that_does_not_belong_is_refused(tiny, tiny_file, saved, tmp_path):
    def refusal(llm, path):
        with pytest.raises(jaxir.JaxirError) as caught:
            llm.session().load(path)
        return str(caught.value)

    assert "another model" in refusal(jaxir.load(models.write_llama(tmp_path / "other.gguf", seed=1)), saved)
    assert "40 tokens, but the context holds 32" in refusal(jaxir.load(tiny_file, ctx=32), saved)
    assert "not a saved session" in refusal(tiny, tiny_file)
    data = saved.read_bytes()
    saved.write_bytes(data[:-100])
    assert "truncated" in refusal(tiny, saved)
    saved.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert "damaged" in refusal(tiny, saved)
    safetensors.numpy.save_file({}, saved, {"format": "jaxir session", "version": "2"})
    assert "version 2" in refusal(tiny, saved)
