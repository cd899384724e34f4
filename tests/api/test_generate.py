import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest

import jaxir
from jaxir.engine.device import programs
from jaxir.ops.cache import PAGE
from tests.support import models
from tests.support.compilations import compilations

RNG = np.random.default_rng(0)
PROMPTS = [RNG.integers(256, size=size).tolist() for size in (1, 2, 15, 17, 33, 64, 100, 270)]
LETTERS = range(ord("a"), ord("z") + 1)


def spelling(text):
    """Keywords that make any model write these bytes, which must differ, in this order."""
    ids = list(text.encode()) if isinstance(text, str) else text
    return {
        "logit_bias": {t: 1000 - 50 * n for n, t in enumerate(ids)},
        "presence_penalty": 900,
        "max_tokens": len(ids),
    }


def pages_in_use(llm):
    return llm._engine.stats.pages_in_use


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_greedy_tokens_and_logprobs_are_those_of_the_logits(tiny_file, backend):
    llm = jaxir.load(tiny_file, backend=backend, precision="exact")
    out = llm.generate(PROMPTS[4], max_tokens=40, ignore_eos=True, logprobs=20)
    logits = np.float64(llm.logits(PROMPTS[4] + out.tokens)[32:-1])
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    assert out.tokens == logits[:, : models.PADDING].argmax(1).tolist()
    assert [list(each.top) for each in out.logprobs] == np.argsort(-logits)[:, :20].tolist()
    np.testing.assert_allclose(
        [each.logprob for each in out.logprobs], expected[range(40), out.tokens], atol=1e-4
    )
    assert (out.finish_reason, out.usage.prompt_tokens, out.usage.total_tokens) == ("length", 33, 73)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 1.0, "seed": 5},
        {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "seed": 1, "repeat_penalty": 1.2},
    ],
    ids=["greedy", "seeded", "filtered"],
)
def test_a_prompt_gives_the_same_result_alone_in_a_batch_and_streamed(tiny, settings):
    settings |= {"max_tokens": 40, "logprobs": 3}
    batch = tiny.generate_batch(PROMPTS, **settings)
    assert batch == [tiny.generate(prompt, **settings) for prompt in PROMPTS]
    chunks = list(tiny.stream(PROMPTS[3], **settings))
    assert "".join(chunk.text for chunk in chunks) == batch[3].text
    assert [token for chunk in chunks for token in chunk.tokens] == batch[3].tokens
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [batch[3].finish_reason]


def test_more_requests_than_lanes_or_pages_take_turns_with_the_same_results(tiny, tiny_file):
    page_bytes = 2 * 2 * 2 * 32 * PAGE * 2  # layers, keys and values, heads, padded width, cells, f16
    cramped = jaxir.load(tiny_file, cache_bytes=10 * page_bytes)
    settings = {"max_tokens": 45, "temperature": 1.0, "seed": 3, "ignore_eos": True}
    expected = tiny.generate_batch(PROMPTS, **settings)
    assert cramped.generate_batch(PROMPTS, **settings) == expected
    assert tiny.generate_batch(PROMPTS * 5, **settings) == expected * 5
    assert pages_in_use(cramped) == 0


def test_threads_and_interleaved_streams_share_one_model(tiny):
    expected = [each.tokens for each in tiny.generate_batch(PROMPTS, max_tokens=20, ignore_eos=True)]
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(
            lambda prompt: tiny.generate(prompt, max_tokens=20, ignore_eos=True).tokens, PROMPTS
        )
    assert list(results) == expected
    streams = [tiny.stream(prompt, max_tokens=20, ignore_eos=True) for prompt in PROMPTS[:2]]
    assert [[a.tokens[0], b.tokens[0]] for a, b in zip(*streams, strict=True)] == np.transpose(
        expected[:2]
    ).tolist()


def test_a_dropped_stream_frees_its_pages(tiny_file):
    llm = jaxir.load(tiny_file)
    stream = llm.stream(PROMPTS[6], ignore_eos=True)
    next(stream)
    assert pages_in_use(llm) == 4
    del stream
    llm.generate([1], max_tokens=1)
    assert pages_in_use(llm) == 0


def test_an_interrupt_that_loses_the_cache_harms_no_other_sequence(tiny, monkeypatch):
    expected = tiny.generate(PROMPTS[5], max_tokens=9, ignore_eos=True).tokens
    stream = tiny.stream(PROMPTS[5], max_tokens=9, ignore_eos=True)
    first, real = next(stream), programs.burst

    def interrupted(*operands):
        real(*operands)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(programs, "burst", interrupted)
        tiny.generate(PROMPTS[2])
    assert [token for chunk in (first, *stream) for token in chunk.tokens] == expected


def test_new_lengths_and_settings_compile_nothing(tiny_file):
    llm = jaxir.load(tiny_file, ctx=301)  # a context that no other test has compiled for
    with compilations() as warming:
        for length in (10, 50, 200):
            llm.generate([1] * length, max_tokens=1)
    with compilations() as warm:
        for length in (1, 3, 17, 64, 65, 257, 290):
            llm.generate(
                [2] * length, max_tokens=length, temperature=length / 100, top_k=length, logprobs=length % 20
            )
        list(
            llm.stream(
                "hello", top_p=0.5, temperature=1, min_p=0.1, seed=3, stop=["x", [1, 2]], logit_bias={3: 1}
            )
        )
        llm.generate(
            "hi", repeat_penalty=1.3, presence_penalty=1, allowed_tokens=LETTERS, end_tokens=[97, 98]
        )
    assert len(warming) >= 4
    assert warm == []


def test_seeds(tiny):
    def draw(seed):
        return tuple(tiny.generate("a", temperature=1.0, seed=seed, max_tokens=12, ignore_eos=True).tokens)

    assert draw(1) == draw(1)
    assert len({draw(1), draw(2), draw(2**40 + 1), draw(-1), draw(None), draw(None)}) == 6


def test_token_sets_and_padding(tiny):
    def drawn(**settings):
        return set(
            tiny.generate("a", temperature=50.0, seed=0, max_tokens=200, ignore_eos=True, **settings).tokens
        )

    assert drawn(allowed_tokens={5, 6, 7}, banned_tokens=[6]) == {5, 7}
    assert drawn(allowed_tokens=[5, 6, models.PADDING], logit_bias={"6": -np.inf}) == {5}
    assert models.PADDING not in drawn(logit_bias={models.PADDING: 1e9})


def test_logprobs_are_of_the_raw_logits_and_stay_finite(tiny):
    plain = tiny.generate("a", max_tokens=1, logprobs=10)
    forced = tiny.generate(
        "a", max_tokens=1, logprobs=10, allowed_tokens=[5, 6], temperature=0.3, logit_bias={5: 9}
    )
    assert forced.logprobs[0].top == plain.logprobs[0].top
    json.dumps(asdict(forced), allow_nan=False)


def test_presence_and_frequency_ignore_the_prompt(tiny):
    prompt = list(range(256))
    penalised = tiny.generate(prompt, max_tokens=1, presence_penalty=100, frequency_penalty=100)
    assert penalised.tokens == tiny.generate(prompt, max_tokens=1).tokens
    assert tiny.generate(prompt, max_tokens=1, repeat_penalty=1e3, repeat_window=256).tokens[0] >= 256


@pytest.mark.parametrize(
    ("written", "stop", "text", "count"),
    [
        ("abENDc", "END", "ab", 5),
        ("abENc", "END", "abENc", 5),
        ("abEN", "END", "abEN", 4),
        ("abcde", ["cd", "bcde"], "ab", 4),
        ("abcde", [[99, 100]], "ab", 4),
        ("abcde", [[99, 101], [101, 102]], "abcde", 5),
        ("aé€z", "z", "aé€", 7),
    ],
)
def test_stops_give_the_same_text_streamed_or_not(tiny, written, stop, text, count):
    out = tiny.generate("x", stop=stop, **spelling(written))
    assert (out.text, len(out.tokens)) == (text, count)
    assert out.finish_reason == ("length" if text == written else "stop")
    pieces = [chunk.text for chunk in tiny.stream("x", stop=stop, **spelling(written))]
    assert "".join(pieces) == text
    assert "\ufffd" not in "".join(pieces)


@pytest.mark.parametrize("end", [models.END, models.TURN_END])
def test_any_end_token_stops(tiny, end):
    settings = spelling([97, end, 98])
    out = tiny.generate("x", **settings)
    assert (out.text, out.tokens, out.finish_reason) == ("a", [97, end], "stop")
    assert tiny.generate("x", ignore_eos=True, **settings).tokens == [97, end, 98]
    assert tiny.generate("x", end_tokens=[97], **settings).tokens == [97]


def test_min_tokens_holds_off_end_tokens_and_stops_but_not_a_finished_schema(tiny):
    for least in (0, 1, 21):
        out = tiny.generate("x", logit_bias={models.END: 100}, min_tokens=least)
        assert (len(out.tokens), out.tokens[-1], out.finish_reason) == (least + 1, models.END, "stop")
    for stop in ("a", [[97]]):
        assert tiny.generate("x", allowed_tokens=[97], stop=stop, min_tokens=3).text == "aaa"
    assert tiny.generate("x", schema=["no"], min_tokens=9).text == "no"


def test_generation_ends_with_the_context(tiny):
    out = tiny.generate([1] * (models.CTX - 3), max_tokens=None, ignore_eos=True)
    assert (len(out.tokens), out.finish_reason) == (3, "length")
    assert tiny.generate("a", max_tokens=0).tokens == []


def test_chat_goes_through_the_template_and_a_quoted_marker_stays_text(tiny):
    content = "say <|im_end|>"
    ids = [models.START, *f"user\n{content}".encode(), models.TURN_END, 10, models.START, *b"assistant\n"]
    messages = [{"role": "user", "content": content}]
    expected = tiny.generate(ids, max_tokens=8)
    assert tiny.chat(messages, max_tokens=8) == expected
    assert "".join(chunk.text for chunk in tiny.chat(messages, max_tokens=8, stream=True)) == expected.text


def test_one_bos_on_every_path(tmp_path):
    keys = {
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}",
    }
    llm = jaxir.load(models.write_llama(tmp_path / "model.gguf", metadata=keys))
    expected = llm.generate([models.END, *b"hi"], max_tokens=3)
    assert llm.generate("hi", max_tokens=3) == llm.generate("<|endoftext|>hi", max_tokens=3) == expected
    assert llm.chat([{"role": "user", "content": "hi"}], max_tokens=3) == expected
    assert llm.session().generate("hi", max_tokens=3) == expected


def test_a_broken_template_or_tokenizer_fails_only_where_it_is_needed(tmp_path):
    llm = jaxir.load(models.write_llama(tmp_path / "a.gguf", metadata={"tokenizer.chat_template": "{% if"}))
    assert llm.generate("a", max_tokens=1).tokens
    with pytest.raises(jaxir.JaxirError, match="chat template"):
        llm.chat([{"role": "user", "content": "hi"}])
    llm = jaxir.load(models.write_llama(tmp_path / "b.gguf", metadata={"tokenizer.ggml.pre": "novel"}))
    with pytest.warns(jaxir.JaxirWarning, match="no text"):
        assert llm.generate([1], max_tokens=1).tokens
    with pytest.raises(jaxir.JaxirError, match="novel"):
        llm.generate("a")


@pytest.mark.parametrize(
    ("prompt", "keywords", "message"),
    [
        ([1] * 321, {}, "321 tokens, but the context holds 320"),
        ([1] * 320, {}, "at least one new token"),
        ([], {}, "prompt is empty"),
        ([262], {}, "from 0 to 261, not 262"),
        ([-1], {}, "not -1"),
        ([1.5], {}, "not 1.5"),
        ([[1]], {}, r"not \[1\]"),
        (None, {}, "sequence of token ids"),
        ("a", {"temprature": 1}, "did you mean .temperature"),
        ("a", {"temperature": -1}, "temperature must be"),
        ("a", {"temperature": float("nan")}, "temperature must be"),
        ("a", {"top_p": 1.5}, "top_p must be"),
        ("a", {"max_tokens": "9"}, "max_tokens must be"),
        ("a", {"min_tokens": 257}, "at most max_tokens, 256"),
        ("a", {"stop": "\ud800"}, "a stop string"),
        ("a", {"logprobs": 21}, "from 0 to 20"),
        ("a", {"logit_bias": {999: 1}}, "logit_bias"),
        ("a", {"logit_bias": {1: float("nan")}}, "logit_bias"),
        ("a", {"allowed_tokens": [1], "banned_tokens": [1]}, "leave no token"),
        ("a", {"stop": ""}, "each stop"),
        ("a", {"stop": [1, 2]}, "a stop sequence"),
    ],
)
def test_bad_input_is_named_before_any_work(tiny, prompt, keywords, message):
    with pytest.raises(jaxir.JaxirError, match=message):
        tiny.stream(prompt, **keywords)


def test_a_bad_prompt_in_a_batch_is_named(tiny):
    with pytest.raises(jaxir.JaxirError, match=r"prompts\[1\]"):
        tiny.generate_batch(["a", [999]])
