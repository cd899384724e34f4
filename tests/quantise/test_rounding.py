"""Each type's rounding, read back by gguf-py and set beside ggml's."""

import ctypes

import gguf
import jax.numpy as jnp
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Storage
from scipy.linalg import block_diag

from jaxir.convert.quantise.feedback import round_with_feedback
from jaxir.convert.quantise.matrices import Matrix
from jaxir.convert.quantise.moments import Moments, Sample, moments_of
from jaxir.convert.quantise.plain import round_plainly
from jaxir.convert.quantise.stages import bands_of
from jaxir.errors import JaxirError
from jaxir.ops.formats import FORMATS
from tests.support.models import quick_and_slow
from tests.support.transformers_models import llama_cpp_checkout

QUICK = ["Q4_K", "IQ2_XXS"]
TYPES = [*QUICK, *(name for name, format in FORMATS.items() if format.low_bits and name not in QUICK)]
RNG = np.random.default_rng(0)
WEIGHTS = np.float32(RNG.standard_t(8, (64, 512)) * 0.05)
IMPORTANCE = np.float32(np.exp(RNG.normal(size=512)))


def matrix(values):
    return Matrix("w", np.float32(values).view(np.uint8), Storage.F32)


def error(blocks, name, importance=1, values=WEIGHTS):
    squares = np.square(gguf.dequantize(blocks, Storage[name]) - values)
    return (importance * squares).sum() / (importance * np.square(values)).sum()


def by_ggml(name, importance):
    ggml = ctypes.CDLL(str(llama_cpp_checkout() / "build/bin/libggml-base.so"))
    ggml.ggml_quantize_chunk.argtypes = [
        ctypes.c_int,
        *[ctypes.c_void_p] * 2,
        *[ctypes.c_int64] * 3,
        ctypes.c_void_p,
    ]
    blocks = np.zeros(gguf.quant_shape_to_byte_shape(WEIGHTS.shape, Storage[name]), np.uint8)
    weighed = None if importance is None else importance.ctypes.data
    ggml.ggml_quantize_chunk(
        Storage[name], WEIGHTS.ctypes.data, blocks.ctypes.data, 0, *WEIGHTS.shape, weighed
    )
    return blocks


@pytest.mark.parametrize("name", quick_and_slow(TYPES, 2))
def test_the_error_is_near_the_bound_for_its_bits(name):
    """No code of b bits has less than 4 ** -b on normal values."""
    block, size = gguf.GGML_QUANT_SIZES[Storage[name]]
    values = np.float32(RNG.integers(-1, 2, WEIGHTS.shape) / 4) if name.startswith("TQ") else WEIGHTS
    assert error(round_plainly(matrix(values), Storage[name]), name, 1, values) < 8 * 4 ** (-8 * size / block)


@pytest.mark.slow
@pytest.mark.parametrize("name", TYPES)
def test_it_loses_no_more_than_ggml(name):
    plain = np.ones(512, np.float32) if name.startswith(("IQ1", "IQ2")) else None  # ggml needs one for these
    for ours, theirs in ((None, plain), (IMPORTANCE, IMPORTANCE)):
        weights = 1 if ours is None else ours
        got = error(round_plainly(matrix(WEIGHTS), Storage[name], ours), name, weights)
        assert got < 1.04 * error(by_ggml(name, theirs), name, weights)


@pytest.mark.parametrize("name", quick_and_slow(TYPES, 1))
def test_odd_rows_stay_finite_and_zeros_stay_zero(name):
    spike = np.eye(1, 512, 7)[0]
    rows = np.float32([0 * spike, 0 * spike + 1, 0 * spike - 1, spike, 1e-30 * WEIGHTS[0], 1e9 * WEIGHTS[0]])
    got = gguf.dequantize(round_plainly(matrix(rows), Storage[name], IMPORTANCE), Storage[name])
    assert np.isfinite(got).all()
    assert not got[0].any()
    np.testing.assert_allclose(got[1:3].mean(1), [1, -1], atol=0.3)


def test_weights_that_are_not_finite_are_named():
    values = np.where(WEIGHTS > 0.2, np.inf, WEIGHTS)
    with pytest.raises(JaxirError, match="w has values that are NaN or infinite"):
        round_plainly(matrix(values), Storage.Q8_0)
    np.testing.assert_array_equal(
        round_plainly(matrix(values), Storage.F16).view(np.float16), np.float16(values)
    )


def correlated(count, seed):
    mixing = np.random.default_rng(1).normal(size=(512, 512)) * np.geomspace(1, 0.01, 512)[:, None]
    return np.float32(np.random.default_rng(seed).normal(size=(count, 512)) @ mixing)


def moments(inputs, outputs=None):
    samples = (Sample(jnp.asarray(a)[None], np.arange(len(a))) for a in (inputs, outputs) if a is not None)
    return moments_of(np.ones(len(inputs), np.float32), *samples)


@pytest.mark.parametrize("name", quick_and_slow([name for name in TYPES if not name.startswith("TQ")], 1))
def test_feedback_lowers_the_error_on_other_inputs(name):
    inputs, others = correlated(4096, 2), correlated(256, 3)
    plain, fed = (
        np.square(others @ (gguf.dequantize(blocks, Storage[name]) - WEIGHTS).T).sum()
        for blocks in (
            round_plainly(matrix(WEIGHTS), Storage[name], np.square(inputs).mean(0)),
            round_with_feedback(matrix(WEIGHTS), Storage[name], moments(inputs)),
        )
    )
    assert fed < 0.7 * plain


def test_inputs_that_the_text_lacked_are_guessed_from_the_rows():
    random = np.random.default_rng(2)
    topics = random.normal(size=(16, 512)) / 4
    values = np.float32(random.normal(size=(512, 512)) + random.normal(size=(512, 16)) @ topics)
    unrelated = moments(np.float32(random.normal(size=(4096, 512))))
    errors = (
        gguf.dequantize(round_with_feedback(matrix(values), Storage.Q4_K, unrelated), Storage.Q4_K) - values
    )
    along = np.square(errors @ topics.T).sum() / np.square(topics).sum() / len(errors)
    assert along < 0.6 * np.square(errors).mean()


def test_a_matrix_makes_up_for_inputs_that_have_drifted():
    inputs = correlated(4096, 2)
    blocks = round_with_feedback(matrix(WEIGHTS), Storage.Q4_K, moments(0.8 * inputs, inputs @ WEIGHTS.T))
    left, before = (
        np.square(inputs @ (0.8 * each - WEIGHTS).T).sum()
        for each in (gguf.dequantize(blocks, Storage.Q4_K), WEIGHTS)
    )
    assert left < 0.5 * before


def slopes(count, seed, outputs):
    """Each run of 32 outputs moves the predictions mostly in a few directions, as a head's queries do."""
    heads = np.random.default_rng(1).normal(size=(10, 32, 32)) * np.geomspace(1, 0.01, 32)[:, None]
    return np.float32(np.random.default_rng(seed).normal(size=(count, 320)) @ block_diag(*heads))[:, :outputs]


@pytest.mark.parametrize(("name", "rows"), quick_and_slow([("Q4_K", 300), ("IQ2_XXS", 64), ("Q4_0", 21)], 1))
def test_rows_make_up_for_each_other_under_other_gradients(name, rows):
    values = np.float32(np.random.default_rng(4).normal(size=(rows, 512))) * IMPORTANCE[:rows, None] ** 0.25
    values[3] = 0
    sizes, seen = np.maximum(values.std(1), 1), moments(correlated(4096, 2))
    alone, together = (
        gguf.dequantize(round_with_feedback(matrix(values), Storage[name], seen, bands), Storage[name])
        for bands in (None, bands_of(slopes(4096, 5, rows) / sizes))
    )
    left, before = (
        np.square(slopes(256, 6, rows) / sizes @ (each - values) @ correlated(256, 3).T).sum()
        for each in (together, alone)
    )
    assert left < 0.75 * before
    assert np.abs(together[3]).max() < 1e-4


@pytest.mark.parametrize("size", [0, 1])
def test_rows_that_do_not_act_together_are_rounded_alone(size):
    bands = bands_of(np.float32(size * np.random.default_rng(5).normal(size=(4096, 64))))
    seen = moments(correlated(4096, 2))
    np.testing.assert_array_equal(
        *(round_with_feedback(matrix(WEIGHTS), Storage.Q4_K, seen, each) for each in (None, bands))
    )


def test_what_no_token_reached_is_rounded_plainly():
    blocks = round_with_feedback(matrix(WEIGHTS), Storage.Q4_0, Moments(jnp.zeros((512, 512)), None, 0))
    np.testing.assert_array_equal(blocks, gguf.quantize(WEIGHTS, Storage.Q4_0))
