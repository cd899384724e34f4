"""Five layers in six have a window. The reference is `forward`, whose state keeps every page."""

import jax
import numpy as np
import pytest

import jaxir
from tests.reference import documents
from tests.reference.builder import Builder, per_layer
from tests.support import models


def load(folder, window, ctx, **keywords):
    b = Builder(range(6), width=32, ctx=ctx)
    b.node("embedding", "tokens", weight="token_embd.weight", out="x")
    b.section = "block"
    attention = documents._llama_attention(b, b.rmsnorm("x"), per_layer([window] * 5 + [0]))
    b.node("add", "x", b.linear(attention), out="x")
    b.section = "head"
    b.linear(b.rmsnorm("x"), out="logits")
    models.write_document(folder / "model.gguf", b.document("windows"))
    return jaxir.load(folder / "model.gguf", **keywords)


def whole(llm, ids):
    """The logits, and the bytes of a cache that frees nothing."""
    state = jaxir.init_state(llm.model, 1, len(ids))
    logits, state = jaxir.forward(llm.model, state, np.array([ids]))
    return np.asarray(logits[0]), sum(each.nbytes for each in jax.tree.leaves(state.pools))


@pytest.mark.parametrize(
    ("window", "length"), [(32, 1024), pytest.param(512, 16_384, marks=pytest.mark.slow)]
)
def test_a_window_frees_what_it_has_passed_and_a_session_still_goes_back(tmp_path, window, length):
    llm = load(tmp_path, window, length)
    ids = np.random.default_rng(0).integers(20, size=length).tolist()
    (expected, all_bytes), session = whole(llm, ids), llm.session()
    np.testing.assert_array_equal(session.forward(ids), expected)
    assert session.nbytes <= all_bytes / 4
    session.save(tmp_path / "session")
    loaded = llm.session().load(tmp_path / "session")
    assert loaded._sequence.computed == length
    for each, back in (
        (session, length - 5),
        (session, length // 2 + 3),
        (loaded, length - 5),
        (loaded, 100),
    ):
        each.truncate(back)
        np.testing.assert_array_equal(each.forward(ids[back : back + 4]), expected[back : back + 4])


def test_the_prefix_cache_resumes_wherever_the_windows_are_left(tmp_path):
    ids = np.random.default_rng(1).integers(20, size=1024).tolist()
    roomy = load(tmp_path, 32, 1024)
    expected, all_bytes = whole(roomy, ids)
    cramped = load(tmp_path, 32, 1024, cache_bytes=all_bytes // 2)
    assert cramped.ctx == 1024
    for llm, cached in ((roomy, [0, 999, 300]), (cramped, [0, 999, 0])):
        results = [llm.generate(ids[:length], max_tokens=1) for length in (1000, 1000, 301)]
        assert [each.tokens[0] for each in results] == expected[[999, 999, 300]].argmax(1).tolist()
        assert [each.usage.cached_tokens for each in results] == cached
