import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxir.ops.sampling import Sampler, logprobs, sample
from tests.support.data import reference

DRAWS = 20_000
LOGITS = np.array([2.0, -1.0, 1.5, 0.0, 0.7, -3.0, 1.0, 0.2], np.float32)
DEFAULTS = {
    "temperature": 0.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repeat_penalty": 1.0,
    "repeat_window": 64,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "prompt_length": 0,
}
compiled_sample = jax.jit(sample)


def draw(logits, history=(0,), seeds=(0,), **settings):
    """One token for each seed."""
    batch = len(seeds)
    sampler = Sampler(
        key=jnp.asarray([[0, seed] for seed in seeds], jnp.uint32),
        bias=jnp.zeros((batch, len(logits)), jnp.float32),
        **{
            k: jnp.asarray(np.broadcast_to(v, batch), type(DEFAULTS[k]))
            for k, v in (DEFAULTS | settings).items()
        },
    )
    rows = (jnp.asarray(np.tile(a, (batch, 1))) for a in (np.float32(logits), [*history, 0, 0]))
    return np.asarray(compiled_sample(next(rows), sampler, next(rows), jnp.full(batch, len(history))))


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.5},
        {"temperature": 1.0, "top_k": 3},
        {"temperature": 1.0, "top_p": 0.7},
        {"temperature": 1.0, "top_p": 0.0},
        {"temperature": 1.0, "min_p": 0.3},
        {"temperature": 2.0, "top_k": 6, "top_p": 0.9, "min_p": 0.45},
    ],
    ids=str,
)
def test_draws_follow_transformers_distribution(settings):
    torch, transformers = reference("torch"), reference("transformers")
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    scores = torch.tensor(LOGITS[None])
    for name, value in settings.items():
        scores = warpers[name](value)(None, scores)
    expected = scores.softmax(-1).numpy()[0]
    shares = np.bincount(draw(LOGITS, seeds=range(DRAWS), **settings), minlength=len(LOGITS)) / DRAWS
    assert (np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / DRAWS)).all()


def test_a_draw_depends_on_its_seed_and_position_but_not_on_its_neighbours():
    logits = np.random.default_rng(0).normal(size=5000)
    mixed = {"temperature": [1.0, 0.0, 0.7, 1.3], "top_k": [0, 0, 40, 0], "top_p": [1.0, 1.0, 1.0, 0.6]}
    together = draw(logits, seeds=range(4), **mixed)
    alone = [draw(logits, seeds=[n], **{name: row[n] for name, row in mixed.items()})[0] for n in range(4)]
    assert together.tolist() == alone
    assert together[1] == logits.argmax()
    assert draw(logits, history=(0, 0), temperature=1.0)[0] != together[0]


@pytest.mark.parametrize("kept", [100, 300])
def test_cuts_inside_and_beyond_the_shortlist(kept):
    logits = np.random.default_rng(0).permutation(np.linspace(0, 0.5, 400))
    best = np.argsort(-logits)[:kept]
    share = np.exp(logits[best]).sum() / np.exp(logits).sum()
    for cut in ({"top_k": kept}, {"top_p": share - 1e-4}):
        assert set(draw(logits, seeds=range(5000), temperature=1.0, **cut)) == set(best)


def test_repeat_penalty_reaches_back_over_its_window():
    logits, history = [2.0, 1.5, -1.0, -1.5], (0, 3, 3)
    assert draw(logits, history, repeat_penalty=2.0, repeat_window=3)[0] == 1
    assert draw(logits, history, repeat_penalty=2.0, repeat_window=2)[0] == 0
    assert draw([-9.0, -9.0, -1.0, -1.5], (2,), repeat_penalty=2.0)[0] == 3


def test_presence_and_frequency_count_only_generated_tokens():
    logits, history = [2.0, 1.5, 0.0], (0, 0, 0, 0)
    assert draw(logits, history, presence_penalty=9.0, frequency_penalty=9.0, prompt_length=4)[0] == 0
    assert draw(logits, history, presence_penalty=0.6, prompt_length=3)[0] == 1
    assert draw(logits, history, presence_penalty=0.4, prompt_length=0)[0] == 0
    assert draw(logits, history, frequency_penalty=0.2, prompt_length=2)[0] == 0
    assert draw(logits, history, frequency_penalty=0.2, prompt_length=1)[0] == 1


def test_logprobs():
    logits = np.random.default_rng(0).normal(size=(3, 60_000)).astype(np.float32) * 4
    expected = logits - np.log(np.exp(np.float64(logits)).sum(1, keepdims=True))
    tokens = np.array([5, 0, 59_999])
    chosen, top_ids, top = jax.jit(logprobs)(logits, tokens)
    np.testing.assert_allclose(chosen, expected[range(3), tokens], atol=1e-5)
    np.testing.assert_array_equal(top_ids, np.argsort(-logits)[:, :20])
    np.testing.assert_allclose(top, -np.sort(-expected)[:, :20], atol=1e-5)
    np.testing.assert_array_equal(jax.jit(logprobs)(logits[1:2], tokens[1:2]).top[0], top[1])
