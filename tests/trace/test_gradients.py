"""Gradients through every cache format, against the f32 cache's. test_forward.py checks that one's."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from gguf import GGMLQuantizationType as Storage

import jaxir
from jaxir.nnx import LanguageModel
from jaxir.ops.cache import CACHE_FORMATS, Pool
from tests.convert.test_gemma4_and_gpt_oss import saved
from tests.reference import published
from tests.support import models
from tests.support.hybrid import hybrid_document
from tests.support.models import quick_and_slow

TOKENS = np.random.default_rng(0).integers(15, size=(1, 7)).astype(np.int32)
NARROW = [format for format in reversed(CACHE_FORMATS) if format != "f32"]
SMALL = 2.0**-40  # far below f16's range
step = jax.jit(jaxir.forward)


def loss_of(logits):
    return -jax.nn.log_softmax(logits[0, -1])[3] * SMALL


def whole(model, state):
    return loss_of(jaxir.forward(model, state, TOKENS)[0])


def in_two(model, state, forward=jaxir.forward):
    _, state = forward(model, state, TOKENS[:, :4])
    return loss_of(forward(model, state, TOKENS[:, 4:])[0])


def by_scan(model, state):
    _, logits = jax.lax.scan(lambda s, t: jaxir.forward(model, s, t)[::-1], state, TOKENS.T[:, None])
    return loss_of(logits[-1])


def by_tree(model, state):
    """The last four tokens are a path of a tree, or three are, and one follows the commit."""
    _, state = jaxir.forward(model, state, TOKENS[:, :3])
    logits, state = jaxir.forward(model, state, TOKENS[:, [3, 0, 4, 5, 6]], parents=[-1, 0, 0, 2, 3])
    after, _ = jaxir.forward(model, jaxir.commit(model, state, np.array([3])), TOKENS[:, 6:])
    return (loss_of(logits) + loss_of(after)) / 2


def start(model, format):
    return jaxir.init_state(replace(model, kv_format=format), 1, 8)


@functools.cache
def expected_gradient(path):
    model = jaxir.load(path, backend="xla", precision="exact").model
    return model, jax.jit(jax.grad(whole))(model, start(model, "f32"))


def assert_same(got, expected, tolerance=1e-4):
    for ours, theirs in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        models.assert_close(np.float32(ours) / SMALL, theirs / SMALL, tolerance)


@pytest.fixture(scope="module")
def llama_file(tmp_path_factory):
    return models.write_llama(tmp_path_factory.mktemp("float") / "model.gguf", Storage.F32, width=32)


@pytest.fixture(scope="module")
def llama(llama_file):
    model, expected = expected_gradient(llama_file)
    assert all(np.abs(leaf).max() > 1e-2 * SMALL for leaf in jax.tree.leaves(expected))
    return model, expected


@pytest.mark.parametrize("format", quick_and_slow(NARROW, 1))
def test_two_calls_have_the_gradient_of_one_on_an_f32_cache(llama, format):
    model, expected = llama
    assert_same(jax.jit(jax.grad(in_two))(model, start(model, format)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda f: jax.grad(jax.jit(f)), jax.grad])
def test_in_any_order_of_jit_and_grad(llama, transform):
    model, expected = llama
    assert_same(transform(in_two)(model, start(model, "f16")), expected)


@pytest.mark.parametrize("loss", quick_and_slow([by_scan, functools.partial(in_two, forward=step)], 1))
def test_out_of_a_scan_or_a_jit_the_gradient_is_right_or_refused(llama, loss):
    model, expected = llama
    assert_same(jax.jit(jax.grad(lambda m: loss(m, start(m, "bf16"))))(model), expected)
    with pytest.raises(jaxir.JaxirError, match='kv_format="f32"'):
        jax.eval_shape(jax.grad(loss), model, start(model, "bf16"))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["q8", "f32"])
def test_through_a_tree_and_its_commit(llama, format):
    model, expected = llama
    assert_same(jax.jit(jax.grad(by_tree))(model, start(model, format)), expected)


@pytest.mark.slow
def test_through_decode(llama):
    def loss(model, state):
        _, state = jaxir.forward(model, state, TOKENS[:, :5])
        _, state = jaxir.decode(model, state, TOKENS[:, 5], jax.random.key(0), 1)
        return loss_of(jaxir.forward(model, state, TOKENS[:, 6:])[0])

    model, expected = llama
    for gradient in (jax.grad(loss), jax.jit(jax.grad(loss))):
        assert_same(gradient(model, start(model, "q8")), expected)


@pytest.mark.slow
def test_a_cache_from_outside_is_a_constant_and_the_state_goes_on_in_its_format(llama):
    def loss(model, state):
        _, state = step(model, state, TOKENS[:, :4])
        logits, state = jaxir.forward(model, jax.lax.stop_gradient(state), TOKENS[:, 4:6])
        return loss_of(logits), state

    model, gradient = llama[0], jax.jit(jax.grad(loss, has_aux=True))
    (got, state), (expected, exact) = (gradient(model, start(model, format)) for format in ("f16", "f32"))
    assert_same(got, expected, 1e-2)
    assert state.pools["kv"].format == "f16"
    models.assert_close(step(model, state, TOKENS[:, 6:])[0], step(model, exact, TOKENS[:, 6:])[0], 1e-2)


@pytest.mark.slow
def test_on_the_kernels_by_default_a_prompts_embeddings_get_their_gradient(tiny, tiny_file):
    def loss(vectors, model):
        _, state = jaxir.forward(model, jaxir.init_state(model, 1, 8), [[-1, -1]], embeddings=vectors)
        return loss_of(jaxir.forward(model, state, TOKENS[:, :1])[0])

    vectors = np.random.default_rng(0).normal(size=(1, 2, 64)).astype(np.float32)
    exact = jaxir.load(tiny_file, backend="xla", precision="exact").model
    got, expected = (jax.jit(jax.grad(loss))(vectors, model) for model in (tiny.model, exact))
    assert np.abs(expected).max() > 1e-2 * SMALL
    assert_same(got, expected)


@pytest.mark.slow
def test_through_the_flax_module(llama):
    def loss(module):
        module(TOKENS[:, :4])
        return loss_of(module(TOKENS[:, 4:]))

    model, expected = llama
    assert_same(nnx.jit(nnx.grad(loss))(LanguageModel(replace(model, kv_format="bf16"), 1, 8)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hybrid", "deepseek_v3_4layers", "pk_mor_window", "pk_state"])
def test_other_kinds_of_attention(tmp_path, name):
    document = hybrid_document() if name == "hybrid" else published.published(name)
    models.write_document(tmp_path / "model.gguf", document)
    model, expected = expected_gradient(tmp_path / "model.gguf")
    assert_same(jax.jit(jax.grad(by_tree))(model, start(model, "q4")), expected)


@pytest.mark.slow
def test_layers_that_share_a_cache(tmp_path):
    saved(
        "gemma4-shared-keys-own-embeddings",
        tmp_path,
        num_hidden_layers=4,
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * 2,
    )
    model, expected = expected_gradient(tmp_path)
    assert_same(jax.jit(jax.grad(by_tree))(model, start(model, "bf16")), expected)


@pytest.mark.parametrize("format", NARROW)
def test_a_pool_comes_back_from_f32_as_it_was(format):
    k = jnp.asarray(np.random.default_rng(0).normal(size=(2, 3, 32, 2, 40)), jnp.float32)
    pool = Pool.holding(k, 2 * k, format)
    jax.tree.map(np.testing.assert_array_equal, pool.converted("f32").converted(format), pool)
