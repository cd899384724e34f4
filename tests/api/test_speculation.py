"""Speculation through the engine: the same answers, in fewer passes."""

import json
import random
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxir
from jaxir.engine.device import programs
from jaxir.engine.speculation.costs import Costs
from jaxir.ops import verify
from jaxir.ops.backend import XLA
from tests.reference import documents, published
from tests.support import engines, models
from tests.support.compilations import compilations
from tests.support.hybrid import hybrid_document

TREE = "fixed:width=2,depth=3,nodes=7"
PROMPTS = [np.random.default_rng(size).integers(20, size=size).tolist() for size in (1, 14)]
LONG = {"max_tokens": 70, "ignore_eos": True}
SETTINGS = {
    "greedy": {},
    "seeded": {"temperature": 0.9, "seed": 3, "top_k": 40, "top_p": 0.95},
    "steered": {
        "repeat_penalty": 1.3,
        "presence_penalty": 0.4,
        "frequency_penalty": 0.2,
        "logit_bias": {5: 3},
    },
}


def write_draft(path, noise=0.15, rows=models.VOCAB, metadata=None):
    """The tiny model with its weights disturbed, so that it is right only some of the time."""
    (keys, tensors), rng = models.llama(), np.random.default_rng(1)
    tensors = {
        name: np.float32(a + noise * a.std() * rng.normal(size=a.shape)) for name, a in tensors.items()
    }
    for name in ("token_embd.weight", "output.weight"):
        tensors[name] = np.resize(tensors[name], (rows, tensors[name].shape[1]))
    for name in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type"):
        keys[name] = keys[name][:rows]
    return models.write(path, keys | (metadata or {}), tensors)


@pytest.fixture(scope="module")
def draft_file(tmp_path_factory):
    return write_draft(tmp_path_factory.mktemp("draft") / "draft.gguf", rows=models.PADDING)


@pytest.fixture(scope="module")
def paired(tiny_file, draft_file):
    return jaxir.load(tiny_file, draft=draft_file, draft_policy=TREE)


def hostile(answers, vocab, seed=0):
    """Right, half right, wrong and empty drafts in turn, in any shape and with twins."""
    rng = random.Random(seed)

    def draft(ids):
        truth = next(each for each in answers if each[: len(ids)] == ids)[len(ids) :]
        tokens, parents, depths = [], [], {-1: 0}
        for node in range(rng.choice([0, 3, 7, 40])):
            parents.append(rng.choice([node - 1, node - 1, rng.randrange(-1, node)]))
            depths[node] = depths[parents[-1]] + 1
            right = depths[node] <= len(truth) and rng.random() < 0.7
            tokens.append(truth[depths[node] - 1] if right else rng.randrange(vocab))
        return tokens, parents

    return draft


def check_drafters(llm, drafters, **settings):
    expected = llm.generate_batch(PROMPTS, draft=False, logprobs=2, **LONG, **settings)
    answers = [prompt + each.tokens for prompt, each in zip(PROMPTS, expected, strict=True)]
    for drafter in drafters:
        draft = hostile(answers, llm.model.plan.vocab) if drafter == "hostile" else drafter
        policy = "fixed:width=2,depth=5,nodes=7"
        results = llm.generate_batch(
            PROMPTS, draft=draft, draft_policy=policy, logprobs=2, **LONG, **settings
        )
        assert results == expected
        usages = [each.usage for each in results]
        assert all(each.passes + each.accepted == 70 for each in usages)
        assert drafter == "ngram" or all(5 < each.accepted < each.drafted for each in usages)


@pytest.mark.parametrize("name", SETTINGS)
def test_any_drafter_gives_the_tokens_and_logprobs_of_plain_decoding(paired, name):
    check_drafters(paired, [None, "ngram", "hostile"], **SETTINGS[name])


@pytest.mark.slow
def test_a_recurrent_windowed_mixture_as_target_and_as_draft(tmp_path):
    models.write_document(path := tmp_path / "model.gguf", hybrid_document())
    llm = jaxir.load(path, draft=path)
    check_drafters(llm, [None], **SETTINGS["seeded"])
    check_drafters(llm, ["hostile"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        "alternating windows",
        "dense then experts",
        "recurrent",
        "depth routing",
        "longrope",
        "turns",
        "plain",
        "mesh",
    ],
)
def test_other_targets(tmp_path, kind):
    special = {
        "longrope": lambda: published.published("phi3_longrope"),
        "turns": lambda: documents.random_document(4),
        "plain": hybrid_document,
        "mesh": lambda: documents.deep("dense", 4),
    }
    models.write_document(
        path := tmp_path / "model.gguf", special[kind]() if kind in special else documents.deep(kind, 4)
    )
    keywords = {"plain": {"backend": "xla"}, "mesh": {"mesh": "data=2,tensor=2"}}
    llm = jaxir.load(path, precision="exact", **keywords[kind]) if kind in keywords else jaxir.load(path)
    prompt, settings = [4, 5, 6, 7], {"max_tokens": 50, "ignore_eos": True}
    expected = llm.generate(prompt, **settings)
    out = llm.generate(
        prompt, draft=hostile([prompt + expected.tokens], llm.model.plan.vocab), draft_policy=TREE, **settings
    )
    assert out == expected
    assert 0 < out.usage.accepted < out.usage.drafted


def test_a_perfect_draft_is_accepted_whole_under_any_steering(tiny_file):
    llm = jaxir.load(tiny_file, draft=tiny_file, draft_policy="fixed:depth=3,nodes=7")
    for settings in (*SETTINGS.values(), {"temperature": 1.0}):
        assert llm.generate(PROMPTS[1], max_tokens=64, ignore_eos=True, **settings).usage.passes == 16


def test_stops_budgets_streams_and_sessions(paired, tiny):
    settings = {"temperature": 1.0, "seed": 1, "allowed_tokens": range(97, 123), "max_tokens": 50}
    whole = tiny.generate("go", **settings)
    for extra in ({"stop": whole.text[20:23]}, {"end_tokens": whole.tokens[9:10]}, {"max_tokens": 7}):
        expected = tiny.generate("go", **settings | extra)
        assert paired.generate("go", **settings | extra) == expected
        assert jaxir.Completion.of(list(paired.stream("go", **settings | extra))) == expected
    short = paired.generate("go", max_passes=5, **settings)
    assert (short.usage.passes, short.finish_reason) == (5, "length")
    assert short.tokens == whole.tokens[: 5 + short.usage.accepted]
    frugal = paired.generate("go", max_drafted=10, **settings)
    assert (frugal, frugal.usage.drafted) == (whole, 10)
    session = paired.session()
    session.generate("go", **settings | {"stop": whole.text[20:23]})
    np.testing.assert_array_equal(session.forward([1]), tiny.logits(session.tokens)[-1:])


def test_requests_in_one_batch_have_their_own_drafters_and_failures(paired, tiny):
    def broken(ids):
        raise ZeroDivisionError

    batcher, settings = paired.batcher(), {"max_tokens": 20, "ignore_eos": True}
    for pair in ((None, "ngram"), (False, None), (broken, None)):
        tickets = [batcher.admit(PROMPTS[1], draft=draft, **settings) for draft in pair]
        batcher.flush()
        assert tickets[1].result == tiny.generate(PROMPTS[1], **settings)
    with pytest.raises(ZeroDivisionError):
        _ = tickets[0].result
    speculator = engines.speculator(paired)
    assert not any(pool.users for pool in speculator.cache.pools.values())


def test_a_grammar_drafts_its_forced_text_with_or_without_a_model(paired, tiny):
    keys = ["customer_account_identifier", "is_eligible_for_a_refund"]
    schema = {
        "type": "object",
        "properties": {key: {"type": "boolean"} for key in keys},
        "required": keys,
        "additionalProperties": False,
    }
    settings = {"schema": schema, "temperature": 1.0, "seed": 0}
    expected = tiny.generate("go", draft=False, **settings)
    assert list(json.loads(expected.text)) == keys
    assert expected.usage.passes == len(expected.tokens)
    for llm in (tiny, paired):
        out = llm.generate("go", **settings)
        assert out == expected
        assert out.usage.passes < len(out.tokens) / 2.5


def test_the_default_drafts_while_it_pays_and_otherwise_only_probes(tiny_file, tmp_path):
    def usage(draft):
        llm = jaxir.load(tiny_file, draft=draft)
        engines.speculator(llm).costs[1, 8, True] = Costs(tuple(1 + 0.1 * np.arange(8)), 0.05, 0.2)
        return llm.generate([1], max_tokens=300, ignore_eos=True, temperature=1.0, seed=0).usage

    assert usage(tiny_file).passes < 110
    useless = usage(write_draft(tmp_path / "draft.gguf", noise=100, rows=models.PADDING))
    assert 8 < useless.drafted < 60


def test_costs_are_measured_once_and_a_warm_engine_compiles_nothing(tiny_file, draft_file):
    llm = jaxir.load(tiny_file, draft=draft_file)
    llm.warm(2, schemas=False)
    costs = dict(engines.speculator(llm).costs)
    assert list(costs) == [(1, 8, True), (2, 8, True)]
    assert all(each.rows[0] == 1 and (np.diff(each.rows) > 0).all() for each in costs.values())
    with compilations() as compiled:
        for length in (3, 40, 41, 200):
            llm.generate_batch([[1] * length, [2]], max_tokens=length, temperature=length / 100, logprobs=1)
            llm.score([([1] * length, [3] * (length // 4 + 1))])
        llm.logits([1] * 20)
    assert (compiled, engines.speculator(llm).costs) == ([], costs)


def p_value(llm, monkeypatch, runs=600):
    """The p-value of unseeded tokens, against the logits' own distribution."""
    allowed, seeds = [3, 4, 5], random.Random(0)
    monkeypatch.setattr("secrets.randbits", seeds.getrandbits)
    settings = {
        "max_tokens": 3,
        "temperature": 2.0,
        "allowed_tokens": allowed,
        "draft_policy": "fixed:depth=2,nodes=7",
    }
    counts = np.zeros((3, 3))
    for _ in range(runs):
        counts[tuple(np.subtract(llm.generate([1], **settings).tokens[:2], 3))] += 1
    odds = np.exp(np.float64([llm.logits([1, first])[:, allowed] for first in allowed]) / 2)
    odds /= odds.sum(2, keepdims=True)
    return stats.chisquare(counts.ravel(), runs * (odds[0, 0, :, None] * odds[:, 1]).ravel()).pvalue


@pytest.mark.parametrize("verifier", models.quick_and_slow(["right", "wrong"], 1))
def test_unseeded_sampling_is_exact_and_a_wrong_verifier_is_caught(
    tiny_file, tmp_path, monkeypatch, verifier
):
    def without_residual(target, draft, tokens):
        """The classic slip: after a rejection, it draws from the target again."""
        is_it = jnp.arange(target.shape[1])[None] == tokens[:, :1]
        accepted = jnp.where(is_it, jnp.minimum(target / draft, 1), 0)
        return accepted + (1 - accepted.sum(1, keepdims=True)) * target

    if verifier == "wrong":
        monkeypatch.setattr(verify, "given_siblings", without_residual)
        monkeypatch.setattr(programs, "_native_burst", jax.jit(lambda *operands: programs._burst(*operands)))
    llm = jaxir.load(tiny_file, draft=write_draft(tmp_path / "draft.gguf", 1.0, models.PADDING))
    chance = p_value(llm, monkeypatch)
    assert chance > 0.01 if verifier == "right" else chance < 1e-4


@pytest.mark.parametrize(
    ("offer", "message"),
    [
        (([1, 2], [-1, 1]), "malformed tree: node 1 has the parent 1"),
        (([1, 2], [-1]), "malformed tree: it has 2 tokens and 1 parents"),
        (([1], [0.5]), "malformed tree"),
        ([262], "the draft must be an integer from 0 to 261, not 262"),
        (7, "must return a list"),
        ("text", "must be a sequence of token ids"),
    ],
)
def test_a_malformed_draft_is_named(tiny, offer, message):
    with pytest.raises(jaxir.JaxirError, match=message):
        tiny.generate("a", draft=lambda ids: offer, draft_policy=TREE)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"draft": "model.gguf"}, "give a draft model to load"),
        ({"draft_policy": "wide"}, "one of auto, fixed, adaptive"),
        ({"draft_policy": "fixed:width=9"}, "width must be an integer from 1 to 8"),
        ({"draft_policy": "fixed:height=2"}, "not 'height'"),
        ({"max_passes": -1}, "max_passes must be"),
    ],
)
def test_bad_settings_are_named(tiny, keywords, message):
    with pytest.raises(jaxir.JaxirError, match=message):
        tiny.generate("a", **keywords)


def test_another_vocabulary_is_named(tiny_file, tmp_path):
    tokens = models.byte_vocabulary()["tokenizer.ggml.tokens"]
    tokens[97], tokens[98] = tokens[98], tokens[97]
    with pytest.raises(
        jaxir.JaxirError, match="another vocabulary: its token 97 is b'b', and the target's is b'a'"
    ):
        jaxir.load(
            tiny_file, draft=write_draft(tmp_path / "draft.gguf", metadata={"tokenizer.ggml.tokens": tokens})
        )
    with pytest.raises(jaxir.JaxirError, match=r"the draft model: .*absent"):
        jaxir.load(tiny_file, draft=tmp_path / "absent.gguf")


def test_the_whole_loop_lowers_for_accelerators(tiny_file, monkeypatch):
    class LoweredError(Exception):
        pass

    def export(*operands):
        leaves, structure = jax.tree.flatten(operands)
        flat = jax.jit(
            lambda *leaves: jax.tree.leaves(programs._burst(*jax.tree.unflatten(structure, leaves)))
        )
        raise LoweredError(jax.export.export(flat, platforms=["cuda", "tpu"])(*leaves).mlir_module())

    monkeypatch.setattr(programs, "burst", export)
    monkeypatch.setattr("jaxir.api.load.choose_backend", lambda *_: replace(XLA, activations="bf16"))
    with pytest.raises(LoweredError, match="xbf16>") as lowered:
        jaxir.load(tiny_file, draft=tiny_file, draft_policy=TREE).generate("a", schema=["yes", "no"])
    assert "callback" not in str(lowered.value)
    assert "jaxir_" not in str(lowered.value)
