import gguf
import jax
import numpy as np
import pytest

import jaxir
from jaxir import JaxirError

IDS = np.random.default_rng(0).integers(0, 256, 50).tolist()


@pytest.fixture(scope="module")
def vectors(tiny_file):
    tensor = next(each for each in gguf.GGUFReader(tiny_file).tensors if each.name == "token_embd.weight")
    return gguf.dequantize(tensor.data, tensor.tensor_type)[IDS]


def test_tokens_own_embeddings_give_what_their_ids_do(tiny, vectors):
    expected = tiny.generate(IDS, max_tokens=8, logprobs=0)
    for prompt in (vectors, [IDS[:3], vectors[3:40], IDS[40:]], [IDS[:49], vectors[49:]]):
        assert tiny.generate(prompt, max_tokens=8, logprobs=0) == expected
    assert tiny.generate(vectors[::-1], max_tokens=8, logprobs=0) == tiny.generate(
        IDS[::-1], max_tokens=8, logprobs=0
    )


@pytest.mark.slow
def test_they_batch_and_speculate_with_other_prompts(tiny, vectors):
    expected = tiny.generate_batch([IDS, IDS[:7], IDS[:1]], max_tokens=20)
    drafts = {"draft": lambda _: expected[0].tokens[:3], "draft_policy": "fixed"}
    assert tiny.generate_batch([vectors, IDS[:7], vectors[:1]], max_tokens=20, **drafts) == expected


def test_forward_takes_them_in_place_of_minus_one(tiny, vectors):
    tokens = np.array([[*IDS[:2], -1, -1, IDS[4]]], np.int32)
    given = np.where(tokens[..., None] < 0, vectors[None, :5], np.nan)
    before = jaxir.init_state(tiny.model, 1, 32)
    logits, after = jax.jit(jaxir.forward)(tiny.model, before, tokens, embeddings=given)
    np.testing.assert_array_equal(logits[0], tiny.logits(IDS[:5]))
    assert jax.tree.structure(after) == jax.tree.structure(before)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (np.zeros((3, 5)), r"shape \[rows, 64\], not \[3, 5\]"),
        (np.zeros((1, 3, 64)), r"shape \[rows, 64\]"),
        (["a", np.full((1, 64), np.nan)], "must be finite"),
        (np.zeros((10_000, 64)), "the context holds"),
    ],
    ids=range(4),
)
def test_bad_embeddings_are_refused(tiny, prompt, message):
    with pytest.raises(JaxirError, match=message):
        tiny.generate(prompt)
