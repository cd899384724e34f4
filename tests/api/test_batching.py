"""Scores, the prefix cache, and requests that come and go."""

import numpy as np
import pytest

import jaxir
from jaxir.engine.device import programs, slots
from jaxir.ops.cache import PAGE
from tests.support import engines, models
from tests.support.hybrid import hybrid_document

RNG = np.random.default_rng(0)
PAGE_BYTES = 2 * 2 * 2 * 32 * PAGE * 2  # layers, keys and values, heads, padded width, cells, f16


def ids(count, below=256):
    return RNG.integers(below, size=count).tolist()


@pytest.fixture(scope="module")
def hybrid_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("hybrid") / "model.gguf"
    models.write_document(path, hybrid_document())
    return path


@pytest.fixture(params=["tiny_file", "hybrid_file"])
def fresh(request):
    return jaxir.load(request.getfixturevalue(request.param))


@pytest.fixture
def prefilled(monkeypatch):
    """The number of rows in each call that prefills."""
    counts, real = [], programs.prefill

    def counting(model, slots, rows, *rest):
        counts.append(int((rows.positions >= 0).sum()))
        return real(model, slots, rows, *rest)

    monkeypatch.setattr(programs, "prefill", counting)
    return counts


def test_scores_equal_the_logits_and_run_what_is_shared_once(fresh, prefilled):
    vocab = fresh.model.plan.vocab - 6
    shots = ids(50, vocab)
    contexts = [[*shots, n, *ids(9, vocab)] for n in range(3)]
    greedy = fresh.logits(contexts[0])[-1].argmax()
    endings = [[int(greedy)], [1], [2, *ids(39, vocab)], [3, 4, 5], [3, 4, 6]]
    pairs = [(context, ending) for ending in endings for context in contexts]
    prefilled.clear()
    scores = fresh.score(pairs)
    recurrent = bool(fresh.model.plan.recurrent)  # whose second context finds the fork, and runs up to it
    assert sum(prefilled) == 50 * (1 + recurrent) + 3 * (9 + 1 + 40 + 3)
    for (context, ending), score in zip(pairs, scores, strict=True):
        logits = np.float64(fresh.logits(context + ending)[len(context) - 1 : -1])
        expected = logits[range(len(ending)), ending] - np.log(np.exp(logits).sum(1))
        assert score.logprob == pytest.approx(expected.sum(), abs=1e-4)
        assert score.is_greedy == (logits.argmax(1).tolist() == ending)
        assert (score.tokens, score.context_tokens) == (ending, 60)
    assert scores[0].is_greedy
    assert [fresh.score([pair])[0] for pair in pairs] == scores


def test_a_token_that_spans_the_boundary_is_scored(tmp_path):
    vocabulary = models.byte_vocabulary()
    vocabulary["tokenizer.ggml.tokens"][0] = "ab"
    llm = jaxir.load(models.write_llama(tmp_path / "model.gguf", metadata=vocabulary))
    inside, alone, empty = llm.score([("ta", "ble"), ("a", "b"), ("", "t")])
    assert (inside.context_tokens, inside.tokens) == (1, [0, *b"le"])
    assert [alone, empty] == llm.score([([models.END], [0]), ([], [ord("t")])])


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([("a", "b"), ("a", "")], r"pairs\[1\]: the continuation is empty"),
        (["ab"], "a context and a continuation"),
        ([([1] * 320, [1, 1])], "321 tokens, but the context holds 320"),
        ([("a", [999])], "not 999"),
        ("ab", "pairs must be"),
    ],
)
def test_a_bad_pair_is_named(tiny, pairs, message):
    with pytest.raises(jaxir.JaxirError, match=message):
        tiny.score(pairs)


def test_a_second_turn_runs_only_what_is_new_and_gives_the_same_tokens(fresh, prefilled):
    settings = {"max_tokens": 10, "ignore_eos": True, "temperature": 1.0, "seed": 1, "logprobs": 0}
    prompt = ids(40, 20)
    first = fresh.generate(prompt, **settings)
    prompt += first.tokens + ids(5, 20)
    prefilled.clear()
    second = fresh.generate(prompt, **settings)
    assert (first.usage.cached_tokens, second.usage.cached_tokens, prefilled) == (0, 49, [5])
    assert second == fresh.session().generate(prompt, **settings)


def test_sequences_that_share_a_prefix_fit_together(tiny, tiny_file):
    llm = jaxir.load(tiny_file, cache_bytes=10 * PAGE_BYTES)
    shared, batcher = ids(6 * PAGE), llm.batcher()
    prompts = [[*shared, n] for n in range(4)]
    tickets = [batcher.admit(prompt, max_tokens=12, ignore_eos=True) for prompt in prompts]
    while not (finished := batcher.step()):
        pass
    assert finished == tickets
    assert [each.result.usage.cached_tokens for each in tickets] == [0] + [6 * PAGE] * 3
    assert [each.result for each in tickets] == tiny.generate_batch(prompts, max_tokens=12, ignore_eos=True)


def test_requests_come_and_go_with_their_own_settings_and_results(tiny, tiny_file):
    llm = jaxir.load(tiny_file, cache_bytes=10 * PAGE_BYTES)
    batcher, messages, long = llm.batcher(), [{"role": "user", "content": "hi"}], ids(200)
    expected = {
        batcher.admit(long, max_tokens=100, ignore_eos=True): tiny.generate(
            long, max_tokens=100, ignore_eos=True
        ),
        batcher.admit_chat(messages, temperature=1, seed=2): tiny.chat(messages, temperature=1, seed=2),
    }
    dropped = batcher.admit("c", ignore_eos=True)
    finished = [ticket for _ in range(4) for ticket in batcher.step()]
    with pytest.raises(jaxir.JaxirError, match="not finished"):
        _ = dropped.result
    batcher.cancel(dropped)
    expected[batcher.admit_score(long, [[1], [2, 3]])] = tiny.score([(long, [1]), (long, [2, 3])])
    expected[batcher.admit("d", max_tokens=0)] = tiny.generate("d", max_tokens=0)
    assert {ticket: ticket.result for ticket in finished + batcher.flush()} == expected
    assert (len(batcher), llm._engine.stats.pages, llm._engine.stats.pages_in_use) == (0, 10, 0)
    with pytest.raises(jaxir.JaxirError, match="cancelled"):
        _ = dropped.result


def test_a_stream_goes_on_between_the_chunks_of_a_long_prompt(tiny_file, prefilled):
    llm = jaxir.load(tiny_file)
    stream, batcher = llm.stream("a", ignore_eos=True), llm.batcher()
    next(stream)
    ticket = batcher.admit(ids(300))
    next(stream)
    assert prefilled == [256]
    batcher.cancel(ticket)


def test_copying_a_page_does_not_copy_the_pool(tiny):
    (pool,) = engines.slots(tiny).pools.values()
    memory = slots.copy_page.lower(pool, np.int32(0), np.int32(1)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * PAGE_BYTES
