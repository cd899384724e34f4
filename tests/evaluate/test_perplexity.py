import json

import numpy as np
import pytest
from typer.testing import CliRunner

import jaxir
from jaxir.cli import app
from jaxir.evaluate.perplexity import compare, every_token, perplexity, second_halves
from tests.support import models


@pytest.mark.parametrize("bos", [[], [99]])
def test_each_token_is_scored_once_and_bos_opens_each_window(bos):
    windows = every_token(list(range(20)), bos, 8)
    assert [token for ids, first in windows for token in ids[first:]] == list(range(0 if bos else 1, 20))
    assert [ids[0] for ids, _ in windows] == (bos * 3 or [0, 7, 14])
    assert max(len(ids) for ids, _ in windows) == 8


def test_llama_cpps_windows():
    assert second_halves(list(range(14)), [99], 6) == [([99, 0, 1, 2, 3, 4], 4), ([99, 6, 7, 8, 9, 10], 4)]


@pytest.mark.parametrize(("method", "first"), [("all", 1), ("llama.cpp", 151)])
def test_one_window_is_the_mean_loss_of_its_logits(tiny, method, first):
    ids = np.random.default_rng(0).integers(97, 123, 300).tolist()
    logits = np.float64(tiny.logits(ids))
    losses = (np.log(np.exp(logits).sum(1))[:-1] - logits[range(299), ids[1:]])[first - 1 :]
    result = perplexity(tiny, bytes(ids).decode(), 300, method)
    assert (result.value, result.tokens) == (pytest.approx(np.exp(losses.mean()), rel=1e-5), 300 - first)


def test_too_little_text_or_too_large_a_window(tiny):
    with pytest.raises(jaxir.JaxirError, match="too short"):
        perplexity(tiny, "short", method="llama.cpp")
    with pytest.raises(jaxir.JaxirError, match="from 4 to 320"):
        perplexity(tiny, "short", window=400)


def test_against_a_reference(tiny, tiny_file, tmp_path):
    coarse = models.write_llama(tmp_path / "coarse.gguf", models.Storage.Q4_0)
    ids = np.random.default_rng(0).integers(97, 123, 60).tolist()
    (tmp_path / "a.txt").write_bytes(bytes(ids))
    arguments = ["perplexity", tmp_path / "a.txt", "-m", coarse, "--against", tiny_file, "--json"]
    found = json.loads(CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout)

    p, q = (np.exp(np.float64(llm.logits(ids)[:-1])) for llm in (tiny, jaxir.load(coarse)))
    p, q = p / p.sum(1, keepdims=True), q / q.sum(1, keepdims=True)
    assert found["kl_divergence"] == pytest.approx((p * np.log(p / q)).sum(1).mean(), rel=1e-4)
    assert 0 < found["top1_agreement"] == (p.argmax(1) == q.argmax(1)).mean() < 1
    assert [found["reference"]["perplexity"], found["perplexity"]] == pytest.approx(
        [np.exp(-np.log(each[range(59), ids[1:]]).mean()) for each in (p, q)], rel=1e-5
    )


def test_a_reference_needs_the_same_tokens(tiny, tmp_path):
    tokens = models.byte_vocabulary()["tokenizer.ggml.tokens"]
    swapped = {"tokenizer.ggml.tokens": [tokens[1], tokens[0], *tokens[2:]]}
    other = jaxir.load(models.write_llama(tmp_path / "other.gguf", metadata=swapped))
    with pytest.raises(jaxir.JaxirError, match="different tokenizers"):
        compare(tiny, other, "some text")
