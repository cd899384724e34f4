"""The functional core, as a caller uses it: inside their own transformations."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from gguf import GGMLQuantizationType as Storage

import jaxir
from jaxir.convert.documents import plan_for
from jaxir.convert.gguf_reader import read_gguf
from jaxir.convert.packing import pack_model
from jaxir.nnx import LanguageModel
from jaxir.ops.backend import XLA
from tests.reference import documents, interpreter, published
from tests.support import models
from tests.support.models import assert_close

TOKENS = np.random.default_rng(0).integers(256, size=(3, 40)).astype(np.int32)
KEY = jax.random.key(0)
step = jax.jit(jaxir.forward, donate_argnums=1, static_argnames="last")


def test_unequal_lengths_give_each_sequence_its_own_bits(tiny):
    lengths = np.array([40, 7, 0])
    logits, state = step(tiny.model, jaxir.init_state(tiny.model, 3, 64), TOKENS, lengths=lengths)
    more, state = step(tiny.model, state, TOKENS[:, :5], last=2)
    assert state.length.tolist() == [45, 12, 5]
    assert not state.error.any()
    for row, length in enumerate(lengths):
        alone = tiny.logits([*TOKENS[row, :length], *TOKENS[row, :5]])
        np.testing.assert_array_equal(logits[row, :length], alone[:length])
        np.testing.assert_array_equal(more[row], alone[-2:])


def test_a_bad_id_or_a_full_context_sets_the_error_and_changes_nothing(tiny):
    _, state = step(
        tiny.model, jaxir.init_state(tiny.model, 3, 8), TOKENS[:, :4], lengths=np.array([1, 1, 4])
    )
    tokens = TOKENS[:, :5].copy()
    tokens[1, 2] = models.VOCAB
    _, state = step(tiny.model, state, tokens)
    assert (state.error.tolist(), state.length.tolist()) == ([0, 1, 2], [6, 1, 4])


def test_crossing_a_longrope_switch_sets_the_error(tmp_path):
    models.write_document(tmp_path / "model.gguf", published.published("phi3_longrope"))
    model = jaxir.load(tmp_path / "model.gguf").model
    tokens = TOKENS[:2] % model.plan.vocab
    _, state = step(model, jaxir.init_state(model, 2, 64), tokens, lengths=np.array([32, 33]))
    assert step(model, state, tokens, lengths=np.array([1, 1]))[1].error.tolist() == [4, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: jaxir.init_state(m, 1, 10**6), "ctx of 1 to 320"),
        (lambda m: jaxir.forward(m, jaxir.init_state(m, 2, 8), TOKENS), r"shape \[2, rows\]"),
        (lambda m: jaxir.forward(m, jaxir.init_state(m, 3, 8), TOKENS, last=41), "last must be"),
        (lambda m: jaxir.decode(m, jaxir.init_state(m, 2, 8), TOKENS[:, 0], KEY), "2 integers"),
        (
            lambda m: jaxir.decode(m, jaxir.init_state(m, 3, 8), TOKENS[:, 0], KEY, stop="a"),
            "no keyword 'stop'",
        ),
    ],
)
def test_what_is_known_while_tracing_is_refused_then(tiny, call, message):
    with pytest.raises(jaxir.JaxirError, match=message):
        call(tiny.model)


def prefilled(model, ctx=64):
    return step(model, jaxir.init_state(model, 3, ctx), TOKENS[:, :-1])[1]


def test_decode_is_one_scan_that_donates_its_state_and_agrees_with_generate(tiny):
    state = prefilled(tiny.model)
    program = jax.make_jaxpr(lambda *operands: jaxir.decode(*operands, steps=12))(
        tiny.model, state, TOKENS[:, -1], KEY
    )
    assert str(program).count("length=12\n") == 1  # of a scan, at whatever depth the inner jit leaves it
    tokens, after = jaxir.decode(tiny.model, state, TOKENS[:, -1], KEY, steps=12, repeat_penalty=1.5)
    expected = tiny.generate_batch(TOKENS, max_tokens=12, ignore_eos=True, repeat_penalty=1.5)
    assert tokens.tolist() == [each.tokens for each in expected]
    assert after.length.tolist() == [51] * 3
    assert state.pools["kv"].keys.is_deleted()


def test_decode_takes_traced_settings_and_stops_at_the_end_of_the_context(tiny):
    @jax.jit
    def run(model, state, key, temperature):
        return jaxir.decode(model, state, TOKENS[:, -1], key, 8, temperature=temperature)

    temperatures = jnp.array([0.0, 1.0, 1.0])
    (a, state), (b, _) = (
        run(tiny.model, prefilled(tiny.model, 45), jax.random.key(n), temperatures) for n in (1, 2)
    )
    assert (a[0] == b[0]).all()
    assert (a[1:] != b[1:]).any(1).all()
    assert (a[:, :6] >= 0).all()
    assert (a[:, 6:] == -1).all()
    assert state.error.tolist() == [2] * 3


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_a_step_neither_holds_the_weights_nor_copies_the_cache(tmp_path, backend):
    model = jaxir.load(models.write_llama(tmp_path / "model.gguf", width=256), backend=backend).model
    state = jax.eval_shape(lambda: jaxir.init_state(model, 64, 320))
    lowered = step.lower(model, state, np.zeros((64, 1), np.int32))
    weight_bytes, pool_bytes = (
        sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(t)) for t in (model, state.pools)
    )
    assert len(lowered.as_text()) < weight_bytes / 8
    memory = lowered.compile().memory_analysis()
    assert memory.alias_size_in_bytes >= pool_bytes
    assert memory.temp_size_in_bytes < pool_bytes * (0.1 if backend == "cpu" else 0.9)


def test_gradients_reach_float_weights(tmp_path):
    document = published.published("pk_llama")
    weights = models.write_document(tmp_path / "model.gguf", document)
    model, ids = (
        jaxir.load(tmp_path / "model.gguf", backend="xla", precision="exact").model,
        TOKENS[:1, :9] % 15,
    )
    grads = jax.jit(jax.grad(lambda m: jaxir.forward(m, jaxir.init_state(m), ids)[0][0, -1, 3]))(model)

    def logit(nudge):
        name = "blk.0.attn_norm.weight"
        return interpreter.run(document, weights | {name: weights[name] + np.float64(nudge)}, ids[0]).logits[
            -1, 3
        ]

    slope = (logit(1e-5) - logit(-1e-5)) / 2e-5
    assert float(grads.arrays["blk.{i}.attn_norm.weight"][0].sum()) == pytest.approx(slope, rel=1e-3)


def test_the_flax_module_carries_its_state(tiny):
    module = LanguageModel(tiny.model, batch=3, ctx=64)
    logits = nnx.jit(lambda m, tokens: m(tokens))(module, TOKENS[:, :-1])
    np.testing.assert_array_equal(logits[1], tiny.logits(TOKENS[1, :-1]))
    tokens = module.decode(TOKENS[:, -1], KEY, steps=4)
    assert tokens[2].tolist() == tiny.generate(TOKENS[2], max_tokens=4, ignore_eos=True).tokens
    assert module.state.get_value().length.tolist() == [43] * 3


def accelerator_model(path):
    checkpoint = read_gguf(path)
    return pack_model(checkpoint, plan_for(checkpoint), replace(XLA, activations="bf16"), "bf16")


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_canonical_layout_lowers_for_accelerators(tmp_path, platform):
    model = accelerator_model(models.write_llama(tmp_path / "model.gguf", Storage.Q4_0))

    def generate(model, state, key):
        _, state = jaxir.forward(model, state, TOKENS[:, :-1])
        return jaxir.decode(model, state, TOKENS[:, -1], key, 4, temperature=0.8, top_p=0.9)[0]

    traced = jax.jit(generate).trace(model, jaxir.init_state(model, 3, 64), KEY)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "xbf16>" in text
    assert "callback" not in text
    assert "jaxir_" not in text


def test_the_accelerators_precision_is_close(tiny_file):
    model = accelerator_model(tiny_file)
    logits, _ = step(model, jaxir.init_state(model, 3, 64), TOKENS)
    assert_close(logits[0], jaxir.load(tiny_file, precision="exact").logits(TOKENS[0]), 0.1)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("seed", models.quick_and_slow(range(6, 12), 1))
def test_random_documents_in_a_batch_of_unequal_lengths(tmp_path, seed, backend):
    document, rng = documents.random_document(seed), np.random.default_rng(seed)
    weights = models.write_document(tmp_path / "model.gguf", document)
    model = jaxir.load(tmp_path / "model.gguf", backend=backend, precision="exact").model
    ids = np.array([documents.random_ids(document, rng, 60)[:50] for _ in range(3)])
    state, seen = jaxir.init_state(model, 3, 64), np.zeros(3, int)
    for _ in range(4):
        lengths = rng.integers(13, size=3)
        tokens = np.stack([row[at : at + 12] for row, at in zip(ids, seen, strict=True)])
        logits, state = step(model, state, tokens, lengths=lengths)
        for row in np.flatnonzero(np.asarray(state.length) > seen):
            expected = interpreter.run(document, weights, ids[row, : seen[row] + lengths[row]]).logits
            assert_close(logits[row, : lengths[row]], expected[seen[row] :])
        seen = np.asarray(state.length)
    assert seen.min() > 0
