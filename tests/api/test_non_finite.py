"""NaN and infinity fail the request that meets them, and no other.

The poisoned model is the tiny one but for a token that gives NaN, so the tiny one has the right answers.
"""

import json

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxir
from jaxir.cli import app
from jaxir.evaluate.batch.job import run_job
from jaxir.evaluate.perplexity import perplexity
from jaxir.ops.tree import Tree
from jaxir.ops.verify import verify_greedy, verify_sampled
from tests.reference import weights as reference_weights
from tests.support import models
from tests.support.hybrid import hybrid_document
from tests.support.models import POISON, assert_close
from tests.support.server import serving

TEXT = "The same forty or so bytes begin each prompt"
SHORT = {"max_tokens": 8, "ignore_eos": True, "banned_tokens": [POISON]}


def failing(pattern=""):
    return pytest.raises(jaxir.JaxirError, match=f"{pattern}.*non-finite logits")


@pytest.fixture(scope="module")
def poisoned_file(tmp_path_factory):
    return models.write_poisoned(tmp_path_factory.mktemp("poisoned") / "model.gguf")


@pytest.fixture(scope="module")
def poisoned(poisoned_file):
    return jaxir.load(poisoned_file)


@pytest.mark.parametrize(
    "call",
    [
        lambda llm: llm.generate("a~b"),
        lambda llm: llm.generate("a~", temperature=0.8, top_p=0.9, logprobs=2),
        lambda llm: llm.generate("a", logit_bias={POISON: 100}),
        lambda llm: llm.generate("a~", schema={"type": "boolean"}),
        lambda llm: llm.chat([{"role": "user", "content": "~"}]),
        lambda llm: llm.logits([1, POISON]),
        lambda llm: perplexity(llm, "one ~ two"),
    ],
)
def test_every_call_names_the_cause(poisoned, call):
    with failing():
        call(poisoned)


def test_a_list_names_the_item(poisoned):
    with failing(r"prompts\[1\]"):
        poisoned.generate_batch(["a", "b~"], **SHORT)
    with failing(r"pairs\[2\]"):
        poisoned.score([("z", "b"), ("a", "bc"), ("a", "~c")])


@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
def test_one_such_logit_is_enough_even_if_it_is_never_chosen(tmp_path, number):
    keys, tensors = models.llama()
    tensors["output.weight"][7, 0] = number
    llm = jaxir.load(models.write(tmp_path / "model.gguf", keys, tensors))
    with failing():
        llm.generate("a", max_tokens=1, banned_tokens=[7])
    with failing():
        llm.score([("a", "b")])


def test_a_stream_gives_what_came_before_and_a_stop_before_them_is_no_error(poisoned):
    stream = poisoned.stream("a", logit_bias={POISON: 100})
    assert next(stream).text == "~"
    with failing():
        next(stream)
    assert poisoned.generate("a", logit_bias={POISON: 100}, stop="~").finish_reason == "stop"


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_other_requests_and_the_prefix_cache_are_untouched(tiny_file, poisoned_file, backend):
    clean, llm = (jaxir.load(file, backend=backend, ctx=128) for file in (tiny_file, poisoned_file))
    batcher = llm.batcher()
    bad, beside = (batcher.admit(TEXT + end, **SHORT) for end in ("~ and more", "!"))
    batcher.flush()
    with failing():
        _ = bad.result
    assert beside.result == clean.generate(TEXT + "!", **SHORT)
    for prompt in (TEXT + " or", TEXT[:33], TEXT[:5]):
        after = llm.generate(prompt, **SHORT)
        assert after.usage.cached_tokens >= min(len(prompt) - 1, len(TEXT))
        assert after == clean.generate(prompt, **SHORT)


def test_pages_that_held_nan_serve_again(tiny, poisoned_file):
    llm = jaxir.load(poisoned_file, cache_bytes=3 * 16_384)
    with failing():
        llm.generate("~" * (llm.ctx - 1))
    assert llm.generate(TEXT, **SHORT) == tiny.generate(TEXT, **SHORT)


@pytest.mark.parametrize("backend", models.quick_and_slow(["cpu", "xla"], 1))
def test_recurrent_checkpoints_are_untouched(tmp_path, backend):
    document, ids = hybrid_document(), [1, 2, 4, 5] * 10
    weights = reference_weights.random_weights(document, 0)
    weights["token_embd.weight"][3, 0] = np.nan
    models.write_document(tmp_path / "model.gguf", document, weights=weights)
    llm = jaxir.load(tmp_path / "model.gguf", backend=backend, precision="exact")
    with failing():
        llm.score([([*ids, 3, 1], [2])])
    expected = jax.nn.log_softmax(llm.logits([*ids, 1, 1]))[-1, 2]
    for _ in range(2):  # the second resumes from the first's checkpoint
        assert_close(llm.score([([*ids, 1, 1], [2])])[0].logprob, expected)


def test_a_session_stays_as_it_was(tiny, poisoned):
    session = poisoned.session()
    session.forward([1, 2, 3])
    with pytest.raises(jaxir.JaxirError, match=r"non-finite logits .* at position 4"):
        session.forward([4, POISON, 5])
    with failing():
        session.generate([4], logit_bias={POISON: 100})
    assert session.tokens == [1, 2, 3]
    np.testing.assert_array_equal(session.forward([6]), tiny.logits([1, 2, 3, 6])[-1:])


@pytest.mark.parametrize("backend", models.quick_and_slow(["cpu", "xla"], 1))
def test_a_rejected_node_changes_nothing_and_an_accepted_one_fails(poisoned_file, backend):
    llm = jaxir.load(poisoned_file, backend=backend, precision="exact" if backend == "xla" else "fast")
    plain = llm.generate(TEXT, **SHORT)

    def draft(ids):
        return [plain.tokens[len(ids) - len(TEXT)], POISON, POISON], [-1, 0, -1]

    drafted = llm.generate(TEXT, draft=draft, draft_policy="fixed:nodes=3", **SHORT)
    assert drafted == plain
    assert drafted.usage.accepted > 0
    with failing():
        llm.generate(TEXT, draft=draft, draft_policy="fixed:nodes=3", logit_bias={POISON: 100})


@pytest.mark.slow
def test_a_draft_model_that_gives_nan_changes_nothing(tiny, tiny_file, poisoned_file):
    llm = jaxir.load(tiny_file, draft=poisoned_file, draft_policy="fixed:width=2,depth=2,nodes=3")
    for prompt, sampling in (
        ("a~b", {}),
        ("a~b", {"temperature": 1, "seed": 1}),
        ("a", {"logit_bias": {POISON: 9}}),
    ):
        assert llm.generate(prompt, max_tokens=12, **sampling) == tiny.generate(
            prompt, max_tokens=12, **sampling
        )
    unseeded = llm.generate("a~b", max_tokens=12, temperature=1, top_k=1)
    assert unseeded.tokens == tiny.generate("a~b", max_tokens=12).tokens


def test_the_verifiers_give_no_token_for_nan_and_take_a_mask():
    tree = Tree(np.array([[0, 1]] * 2), np.array([[-1, 0]] * 2), np.array([2, 2]))
    logits = np.float32([[[-np.inf, 0], [0, np.nan]], [[-np.inf, 0], [0, -np.inf]]])
    tree, logits = jax.device_put((tree, logits))
    for verdict in (verify_greedy(tree, logits), verify_sampled(tree, logits, jax.random.key(0))):
        assert verdict.tokens.tolist() == [[1, -1], [1, 0]]


def test_decode_stops_that_sequence_and_sets_its_error(tiny, poisoned):
    def run(model):
        state = jaxir.init_state(model, 2, 8)
        return jaxir.decode(model, state, np.array([POISON, 5]), jax.random.key(0), 3, banned_tokens=[POISON])

    tokens, state = run(poisoned.model)
    assert tokens.tolist() == [[-1] * 3, run(tiny.model)[0][1].tolist()]
    assert state.error.tolist() == [32, 0]


def test_warming_does_not_depend_on_the_token_that_it_runs(tmp_path, tiny):
    llm = jaxir.load(models.write_poisoned(tmp_path / "model.gguf", token=0))
    llm.warm(1, schemas=False)
    assert llm.generate("a", max_tokens=1) == tiny.generate("a", max_tokens=1)


@pytest.mark.parametrize("format", models.quick_and_slow(["f16", "q4", "q8"], 1))
@pytest.mark.parametrize(("large", "small"), [("attn_k", "attn_q"), ("attn_v", "attn_output")])
def test_keys_or_values_too_large_for_the_cache_are_an_error(tmp_path, format, large, small):
    keys, tensors = models.llama()
    expected = jaxir.load(models.write(tmp_path / "a.gguf", keys, tensors), kv_format="bf16").logits(
        [1, 2, 3]
    )
    tensors[f"blk.1.{large}.weight"] *= 2**24
    tensors[f"blk.1.{small}.weight"] /= 2**24
    path = models.write(tmp_path / "b.gguf", keys, tensors)
    with pytest.raises(jaxir.JaxirError, match=f"non-finite logits.*too large for the {format} cache"):
        jaxir.load(path, kv_format=format).logits([1, 2, 3])
    np.testing.assert_array_equal(jaxir.load(path, kv_format="bf16").logits([1, 2, 3]), expected)


@pytest.mark.parametrize("command", [["run", "a~"], ["run", "--raw", "~"], ["perplexity", "TEXT", "--json"]])
def test_a_command_prints_no_result_and_fails(poisoned_file, tmp_path, command):
    (text := tmp_path / "text.txt").write_text("one ~ two")
    arguments = [str(text) if each == "TEXT" else each for each in command]
    result = CliRunner().invoke(app, [*arguments, "-m", str(poisoned_file)])
    assert (result.exit_code, result.stdout.strip()) == (1, "")
    assert "non-finite logits" in str(result.exception)


def test_a_job_fails_those_rows_alone(tiny, poisoned, tmp_path):
    rows = [{"prompt": "a~"}, {"prompt": "ab"}, {"context": "a", "choices": ["b", "~b"]}]
    (source := tmp_path / "in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    run_job(lambda: poisoned, source, target := tmp_path / "out.jsonl", {"max_tokens": 1})
    answers = list(map(json.loads, target.read_text().splitlines()))
    assert ["non-finite logits" in each.get("error", "") for each in answers] == [True, False, True]
    assert answers[1]["text"] == tiny.generate("ab", max_tokens=1).text


@pytest.mark.slow
def test_the_harness_grades_nothing(poisoned):
    from lm_eval.api.instance import Instance

    from jaxir.evaluate.harness import JaxirLM

    asked = {"loglikelihood": ("~", "a"), "loglikelihood_rolling": ("~a",), "generate_until": ("~", {})}
    for kind, arguments in asked.items():
        with failing():
            getattr(JaxirLM(poisoned), kind)([Instance(kind, {}, arguments, 0)])


@pytest.mark.slow
def test_the_server_fails_that_request_and_goes_on(tiny, poisoned_file, tmp_path):
    with serving(poisoned_file, tmp_path, "--max-batch", 1) as server:
        for more in ({}, {"echo": True, "logprobs": 1}):
            status, body, _ = server.call("/v1/completions", {"prompt": TEXT + "~ and", **more})
            assert status == 400
            assert "non-finite logits" in body["error"]["message"]
        _, events, _ = server.call("/v1/completions", {"prompt": "~", "stream": True})
        assert "non-finite logits" in events
        _, body, _ = server.call("/v1/completions", {"prompt": TEXT, "max_tokens": 1, "temperature": 0})
        assert body["choices"][0]["text"] == tiny.generate(TEXT, max_tokens=1).text
