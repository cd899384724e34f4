"""`decode`'s end tokens, log-probabilities, adapter and edits, and `reset`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxir
from tests.reference import documents
from tests.support import models
from tests.support.adapters import random_adapter
from tests.support.hybrid import hybrid_document

PROMPTS = np.int32([list(b"abcd"), list(b"wxyz")])


def rollout(model, end_tokens=(), **keywords):
    _, state = jaxir.forward(model, jaxir.init_state(model, 2, 16), PROMPTS[:, :-1], **keywords)
    keywords |= {"temperature": 1.5, "end_tokens": end_tokens, "logprobs": True}
    return jaxir.decode(model, state, PROMPTS[:, -1], jax.random.key(0), 8, **keywords)


@pytest.mark.parametrize("name", models.quick_and_slow([None, "named"], 1))
def test_log_probabilities_are_those_of_score_bit_for_bit(tiny, tiny_file, name):
    adapter = name and random_adapter(tiny.model)
    llm = jaxir.load(tiny_file, adapters={name: adapter}) if name else tiny
    tokens, logprobs, _ = rollout(llm.model, adapter=adapter)
    pairs = [
        ([*PROMPTS[row].tolist(), *tokens[row, :n].tolist()], [int(tokens[row, n])])
        for row in (0, 1)
        for n in range(8)
    ]
    assert logprobs.ravel().tolist() == [score.logprob for score in llm.score(pairs, adapter=name)]


@pytest.mark.slow
def test_with_an_adapter_and_an_edit_they_are_those_of_apply(tiny):
    keywords = {"adapter": random_adapter(tiny.model), "edit": {"block.0.x": lambda x: x + 1}}
    tokens, logprobs, _ = rollout(tiny.model, **keywords)
    whole = np.concatenate([PROMPTS, tokens], 1)
    np.testing.assert_array_equal(
        logprobs, jaxir.apply(tiny.model, whole[:, :-1], targets=whole[:, 1:], **keywords)[:, 3:]
    )
    assert not np.array_equal(logprobs, rollout(tiny.model)[1])


def test_a_sequence_stops_after_an_end_token(tiny):
    free, free_logprobs, _ = rollout(tiny.model)
    end = int(free[0, 2])
    kept = np.cumsum(free == end, 1) - np.int32(free == end) == 0
    tokens, logprobs, state = rollout(tiny.model, {end})
    np.testing.assert_array_equal(tokens, np.where(kept, free, -1))
    np.testing.assert_array_equal(logprobs, np.where(kept, free_logprobs, 0))
    assert state.length.tolist() == (3 + kept.sum(1)).tolist()
    assert not state.error.any()
    assert kept[0].sum() < kept[1].sum()


@pytest.mark.slow
def test_end_tokens_may_be_traced(tiny):
    ends = np.int32([rollout(tiny.model)[0][0, 2], -1])
    np.testing.assert_array_equal(jax.jit(rollout)(tiny.model, ends)[0], rollout(tiny.model, ends[:1])[0])


def with_init():
    found = map(documents.random_document, itertools.count())
    return next(each for each in found if any(node.get("init") for node in each["block"]["nodes"]))


@pytest.mark.parametrize("make", models.quick_and_slow([hybrid_document, with_init], 1))
def test_reset_starts_the_chosen_rows_afresh_and_leaves_the_others(tmp_path, make):
    models.write_document(tmp_path / "model.gguf", make())
    model = jaxir.load(tmp_path / "model.gguf").model
    first, second = np.random.default_rng(0).integers(model.plan.vocab, size=(2, 2, 5), dtype=np.int32)
    _, state = jaxir.forward(model, jaxir.init_state(model, 2, 12), first)
    _, state = jaxir.forward(model, state, jnp.full((2, 5), -1), lengths=np.int32([5, 0]))
    assert state.error.tolist() == [1, 0]
    logits, after = jaxir.forward(model, jaxir.reset(state, [True, False]), second)
    np.testing.assert_array_equal(
        logits[0], jaxir.forward(model, jaxir.init_state(model, 2, 12), second)[0][0]
    )
    np.testing.assert_array_equal(logits[1], jaxir.forward(model, state, second)[0][1])
    assert (after.length.tolist(), after.error.tolist()) == ([5, 10], [0, 0])


def test_bad_input_is_named(tiny):
    state = jaxir.init_state(tiny.model, 2, 16)
    with pytest.raises(jaxir.JaxirError, match="2 booleans"):
        jaxir.reset(state, [0, 1])
    for keywords, message in ({"end_tokens": [9999]}, "end_tokens"), ({"logprobs": 5}, "true or false"):
        with pytest.raises(jaxir.JaxirError, match=message):
            jaxir.decode(tiny.model, state, [1, 2], jax.random.key(0), **keywords)
