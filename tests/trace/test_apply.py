"""`apply` and adapters, against the NumPy interpreter on merged weights."""

import itertools
import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxir
from jaxir.trace.adapter import with_bank
from tests.reference import documents, interpreter, published
from tests.support import meshes, models
from tests.support.adapters import merged, random_adapter
from tests.support.compilations import compilations
from tests.support.hybrid import hybrid_document
from tests.support.models import assert_close, quick_and_slow

TOKENS = np.random.default_rng(0).integers(256, size=(3, 9)).astype(np.int32)
LENGTHS = np.array([9, 4, 7], np.int32)
GIVEN = np.arange(9)[None] < LENGTHS[:, None]


def loss(adapter, model, tokens=TOKENS, lengths=LENGTHS):
    scores = jaxir.apply(model, tokens, lengths, adapter, targets=jnp.roll(tokens, 1, 1) % model.plan.vocab)
    return scores.sum(), scores


gradient = jax.jit(jax.grad(loss, has_aux=True))


def check(tmp_path, document, backend, count=21):
    """The gradient is compared with a central difference in float64, along a random direction."""
    weights = models.write_document(tmp_path / "model.gguf", document)
    model = jaxir.load(tmp_path / "model.gguf", backend=backend, precision="exact").model
    adapter, direction = (random_adapter(model, seed, size=0.03) for seed in (0, 1))

    def reference(ids, step=0.0):
        moved = jax.tree.map(lambda a, d: np.float64(a) + step * np.float64(d), adapter, direction)
        result = interpreter.run(document, merged(weights, model, moved), ids)
        targets = np.roll(np.pad(ids, (0, 2)), 1)[: len(ids)] % model.plan.vocab
        return log_softmax(result.logits, 1)[np.arange(len(ids)), targets], result.margin

    for seed in itertools.count():
        ids = documents.random_ids(document, np.random.default_rng(seed), min(model.plan.ctx - 2, count))
        if reference(ids)[1] > 1e-4:
            break
    tokens = np.int32([np.ones(len(ids) + 2), np.pad(ids, (0, 2))])
    slopes, scores = gradient(adapter, model, tokens, np.int32([0, len(ids)]))
    assert_close(scores, [0 * tokens[0], np.pad(reference(ids)[0], (0, 2))], 2e-5)
    terms = [np.vdot(*pair) for pair in zip(*map(jax.tree.leaves, (slopes, direction)), strict=True)]
    expected = (reference(ids, 1e-7)[0] - reference(ids, -1e-7)[0]).sum() / 2e-7
    assert abs(sum(terms) - expected) < 1e-3 * np.abs(terms).sum()


@pytest.mark.parametrize(
    ("name", "backend"),
    quick_and_slow(
        itertools.product([*published.NAMES[3:], *published.NAMES[:3], "hybrid"], ["cpu", "xla"]), 1
    ),
)
def test_documents_with_an_adapter_on_every_matrix(tmp_path, name, backend):
    check(tmp_path, hybrid_document() if name == "hybrid" else published.published(name), backend)


@pytest.mark.slow
@pytest.mark.parametrize("seed", documents.SEEDS)
def test_random_documents(tmp_path, seed):
    check(tmp_path, documents.random_document(seed), ["cpu", "xla"][seed // 6 % 2])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_a_sequence_of_many_blocks(tmp_path, backend):
    document = documents.deep(documents.DEEP_KINDS[0], 2)
    check(tmp_path, document | {"model": document["model"] | {"ctx": 700}}, backend, 650)


@pytest.fixture(scope="module")
def adapter(tiny):
    return random_adapter(tiny.model)


def run_forward(model, adapter=None, choice=None):
    state = replace(jaxir.init_state(model, 3, 32), adapter=choice)
    return np.asarray(jaxir.forward(model, state, TOKENS, lengths=LENGTHS, adapter=adapter)[0])


def test_on_the_kernels_it_has_the_bits_of_forward_even_under_a_gradient(tiny, adapter):
    logits = jaxir.apply(tiny.model, TOKENS, LENGTHS, adapter)
    np.testing.assert_array_equal(logits[GIVEN], run_forward(tiny.model, adapter)[GIVEN])
    scores = loss(adapter, tiny.model)[1]
    np.testing.assert_array_equal(gradient(adapter, tiny.model, TOKENS, LENGTHS)[1], scores)
    expected = np.take_along_axis(log_softmax(logits, 2), np.roll(TOKENS, 1, 1)[..., None], 2)[..., 0]
    assert_close(scores, expected * GIVEN)


def test_each_row_of_a_bank_has_the_bits_of_its_adapter_alone(tiny, adapter):
    other = random_adapter(tiny.model, 1, rank=9, targets=["attn_k", "output"])
    choice, expected = (
        jnp.array([1, -1, 0]),
        [run_forward(tiny.model, each) for each in (other, None, adapter)],
    )
    got = run_forward(with_bank(tiny.model, [adapter, other]), choice=choice)
    for row in range(3):
        np.testing.assert_array_equal(got[row, GIVEN[row]], expected[row][row, GIVEN[row]])
    assert np.abs(expected[0] - expected[1]).max() > 0.1
    with compilations() as compiled:
        run_forward(
            with_bank(tiny.model, [jax.tree.map(np.negative, adapter), other]), choice=jnp.array([0, 0, 1])
        )
    assert not compiled


def test_a_new_adapter_changes_nothing_and_leaves_out_the_embedding_and_the_head(tiny):
    adapter = jaxir.init_adapter(tiny.model, jax.random.key(0), rank=2)
    parts = "attn_k attn_output attn_q attn_v ffn_down ffn_gate ffn_up"
    assert list(adapter) == [f"blk.{{i}}.{part}.weight" for part in parts.split()]
    np.testing.assert_array_equal(run_forward(tiny.model, adapter), run_forward(tiny.model))


def test_a_gradient_holds_neither_every_layer_nor_all_logits(tmp_path):
    def program(layers):
        path = models.write_llama(
            tmp_path / f"{layers}.gguf", metadata={"llama.context_length": 2048}, layers=layers
        )
        model, tokens = jaxir.load(path).model, np.zeros((1, 2048), np.int32)
        traced = gradient.trace(random_adapter(model, targets="attn_q"), model, tokens, np.int32([2048]))
        text = traced.lower().as_text()
        assert "jaxir_transposed" in text
        assert f"2048x{models.VOCAB}x" not in text
        assert "2048x2048x" not in text
        return text

    assert "tensor<7x2048x64xf32>" in (text := program(7))
    assert "tensor<7x2048x128xf32>" not in text


@pytest.mark.slow
def test_forward_mode_and_vmap_agree_with_the_gradient(tiny_file, adapter):
    model, other = (
        jaxir.load(tiny_file, precision="exact").model,
        random_adapter(jaxir.load(tiny_file).model, 1),
    )
    slopes = gradient(adapter, model)[0]
    frozen = {name: term for name, term in adapter.items() if name != "output.weight"}
    in_blocks = jax.grad(lambda part: loss(adapter | part, model)[0])(frozen)
    jax.tree.map(lambda *pair: assert_close(*pair, 1e-4), in_blocks, {name: slopes[name] for name in frozen})
    _, tangent = jax.jvp(lambda a: loss(a, model)[0], (adapter,), (other,))
    assert_close(tangent, sum(map(np.vdot, *map(jax.tree.leaves, (slopes, other)))), 1e-4)
    each = jax.vmap(lambda t, n: gradient(adapter, model, t[None], n[None])[0])(TOKENS, LENGTHS)
    jax.tree.map(lambda ours, whole: assert_close(ours.sum(0), whole, 1e-4), each, slopes)
    both = jax.vmap(gradient, (0, None))(jax.tree.map(lambda *a: np.stack(a), other, adapter), model)[0]
    jax.tree.map(lambda ours, whole: assert_close(ours[1], whole, 1e-4), both, slopes)


@pytest.mark.slow
def test_the_weights_own_gradient_is_that_of_forward(tmp_path):
    path = models.write_llama(tmp_path / "model.gguf", models.Storage.F32, width=32)
    model = jaxir.load(path, backend="xla", precision="exact").model
    got = jax.grad(lambda m: jaxir.apply(m, TOKENS)[:, -1, 3].sum())(model)
    expected = jax.grad(lambda m: jaxir.forward(m, jaxir.init_state(m, 3, 9), TOKENS)[0][:, -1, 3].sum())(
        model
    )
    jax.tree.map(lambda *pair: assert_close(*pair, 1e-4), got, expected)


@pytest.mark.slow
@pytest.mark.parametrize("experts", [0, 4])
def test_on_a_mesh(tmp_path, experts):
    path, tokens = meshes.write_divisible(tmp_path / "model.gguf", experts), TOKENS[:2]
    alone, shared = (jaxir.load(path, precision="exact", mesh=m).model for m in (None, "data=2,tensor=2"))
    adapter = random_adapter(alone)
    got, expected = (gradient(adapter, model, tokens, LENGTHS[:2]) for model in (shared, alone))
    jax.tree.map(lambda *pair: assert_close(*pair, 1e-4), got, expected)


RUN_EXPORTED = """
import sys
import jax, numpy as np
sys.modules["jaxir"] = None
exported = jax.export.deserialize(bytearray(open("program", "rb").read()))
np.save("logits", exported.call(list(np.load("weights.npz").values()), np.load("tokens.npy")))
"""


@pytest.mark.slow
def test_an_exported_function_runs_without_jaxir(tiny_file, adapter, tmp_path):
    model = jaxir.load(tiny_file, backend="xla", precision="exact").model
    leaves, tree = jax.tree.flatten((model, adapter))

    @jax.jit
    def logits(leaves, tokens):
        model, adapter = jax.tree.unflatten(tree, leaves)
        return jaxir.apply(model, tokens, adapter=adapter)

    (tmp_path / "program").write_bytes(jax.export.export(logits)(leaves, TOKENS).serialize())
    np.savez(tmp_path / "weights.npz", *leaves)
    np.save(tmp_path / "tokens.npy", TOKENS)
    subprocess.run([sys.executable, "-c", RUN_EXPORTED], cwd=tmp_path, check=True)
    assert_close(np.load(tmp_path / "logits.npy"), logits(leaves, TOKENS))


@pytest.mark.slow
def test_forward_and_decode_export_too(tiny_file):
    model = jaxir.load(tiny_file, backend="xla").model
    leaves, tree = jax.tree.flatten(model)

    @jax.jit
    def generate(leaves, tokens):
        model = jax.tree.unflatten(tree, leaves)
        _, state = jaxir.forward(model, jaxir.init_state(model, 3, 16), tokens[:, :-1])
        return jaxir.decode(model, state, tokens[:, -1], jax.random.key(0), 4, temperature=0.8)[0]

    exported = jax.export.deserialize(jax.export.export(generate)(leaves, TOKENS).serialize())
    assert "jaxir_" not in exported.mlir_module()
    np.testing.assert_array_equal(exported.call(leaves, TOKENS), generate(leaves, TOKENS))


def test_under_jit_a_bad_id_makes_only_its_sequence_nan(tiny, adapter):
    tokens = TOKENS.copy()
    tokens[0, 2], tokens[1, 8] = -1, 9999  # the second is padding
    scores = gradient(adapter, tiny.model, tokens, LENGTHS)[1]
    assert np.isnan(scores[0]).all()
    assert np.isfinite(scores[1:]).all()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tokens": [1, 2]}, r"shape \[batch, rows\]"),
        ({"tokens": [[1, 2], [3]]}, "rows of one length"),
        ({"tokens": [[1.0]]}, "must be integers"),
        ({"tokens": [[1, 2**32]]}, r"tokens\[0, 1\] is 4294967296"),
        ({"tokens": np.zeros((1, 999), int)}, "999 tokens is longer"),
        ({"lengths": [1, 2]}, r"shape \[3\]"),
        ({"lengths": [1, 2, 10]}, "from 0 to the 9 rows"),
        ({"targets": TOKENS + 999}, r"targets\[0, 0\]"),
        ({"adapter": "folder"}, "init_adapter or load_adapter"),
    ],
)
def test_bad_input_is_named(tiny, keywords, message):
    with pytest.raises(jaxir.JaxirError, match=message):
        jaxir.apply(tiny.model, **{"tokens": TOKENS} | keywords)


def test_a_mismatched_adapter_and_an_unknown_target_are_named(tiny, adapter):
    with pytest.raises(jaxir.JaxirError, match=r"no matrix 'attn_qq'.*attn_q, attn_v"):
        jaxir.init_adapter(tiny.model, jax.random.key(0), targets=["attn_qq"])
    with pytest.raises(jaxir.JaxirError, match="no matrix 'other'"):
        jaxir.apply(tiny.model, TOKENS, adapter={"other": adapter["output.weight"]})
    with pytest.raises(jaxir.JaxirError, match=r"'output\.weight' have the shapes"):
        jaxir.apply(tiny.model, TOKENS, adapter={"output.weight": adapter["blk.{i}.attn_q.weight"]})
