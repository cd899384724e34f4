import numpy as np
import pytest

import jaxir
from jaxir.evaluate.perplexity import every_token, perplexity, second_halves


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
