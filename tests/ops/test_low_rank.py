"""Low-rank terms and the transposed product, against NumPy."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxir.ops.backend import XLA
from jaxir.ops.formats import FORMATS
from jaxir.ops.fused import Gated, fused_linear
from jaxir.ops.linear import linear
from jaxir.ops.low_rank import Adapted, Factors
from jaxir.ops.native.backend import CPU
from tests.ops.test_linear import EXACT, first, inputs, mixed_case, odd_columns, stack
from tests.support.models import assert_close


def factors(choices, outputs, columns, rank=11):
    """Three adapters for two members, in values that bf16 holds."""
    rng = np.random.default_rng(3)
    draws = (rng.normal(size=(3, 2, choices, rank, size)) for size in (columns, outputs))
    return Factors(*(jnp.asarray(each, jnp.bfloat16).astype(jnp.float32) for each in draws))


def check_terms(backend, choices, narrow, transform=lambda f: f):
    packed, values = stack(["F32", "F16"], 37, 45, backend.tiled, choices)
    rng, (x, up), residual = np.random.default_rng(4), jnp.split(inputs(18, 45), 2), inputs(9, 37)
    choice, adapter = (jnp.asarray(rng.integers(-1, n, 9), jnp.int32) for n in (choices, 3))
    a, b = given = factors(choices, 37, 45)
    if narrow:
        given = Factors(*(each.astype(jnp.bfloat16).view(jnp.uint16) for each in given))

    @transform
    def multiply(adapted):
        return fused_linear(Gated(x, up), (packed,) * 3, 1, choice, backend, residual, adapted)

    got, base = multiply(Adapted((given, None, given), adapter)), multiply(None)
    terms = np.einsum("rko,rki->roi", np.float64(b[adapter, 1, choice]), a[adapter, 1, choice])
    matrices = values[1][np.asarray(choice)] + terms * np.asarray(adapter >= 0)[:, None, None]
    expected = np.einsum("ri,roi->ro", jax.nn.silu(x) * up, matrices) * np.asarray(choice >= 0)[:, None]
    assert_close(got[0], expected + residual)
    np.testing.assert_array_equal(got[1], base[1])
    assert_close(got[2], expected)
    np.testing.assert_array_equal(got[0][adapter < 0], base[0][adapter < 0])


@pytest.mark.parametrize(("choices", "narrow"), [(1, False), (4, True)])
def test_the_kernel_adds_each_rows_term(kernels, choices, narrow):
    check_terms(EXACT, choices, narrow)


@pytest.mark.parametrize(("choices", "narrow"), [(1, True), (4, False)])
def test_plain_xla_adds_each_rows_term(choices, narrow):
    check_terms(XLA, choices, narrow, jax.jit)


def test_a_terms_bits_depend_on_neither_the_batch_nor_padding_nor_storage(kernels):
    packed, _ = stack(["Q8_0"] * 2, 37, 96, tiled=True)
    x, alone = inputs(7, 96), factors(1, 37, 96)
    padded = (jnp.pad(each, [(0, 0)] * 3 + [(0, 5), (0, 0)]) for each in alone)
    bank = Factors(*(each.astype(jnp.bfloat16).view(jnp.uint16) for each in padded))
    adapter = jnp.arange(7) % 3
    (together,) = fused_linear(x, (packed,), 1, first(7), CPU, None, Adapted((bank,), adapter))
    (row,) = fused_linear(x[5:6], (packed,), 1, first(1), CPU, None, Adapted((alone,), adapter[5:6]))
    np.testing.assert_array_equal(row[0], together[5])


def test_factors_of_the_wrong_shape_never_reach_the_kernel():
    packed, _ = stack(["Q8_0"], 32, 64, tiled=True)
    with pytest.raises(ValueError, match="do not fit"):
        fused_linear(
            inputs(2, 64), (packed,), 0, first(2), CPU, None, Adapted((factors(1, 32, 32),), first(2))
        )


@pytest.mark.parametrize("name", FORMATS)
def test_transposed_kernel(kernels, name):
    packed, values = stack([name], 165, odd_columns(name), tiled=True)
    y = inputs(13, 165)
    assert_close(CPU.kernels.transposed(y, packed, 0, first(13), CPU), np.float64(y) @ values[0, 0])


def test_transposed_kernel_takes_many_rows_and_their_choices(kernels):
    (packed, _), (values, _), _, _ = mixed_case(tiled=True)
    y, choice = inputs(800, 40), np.random.default_rng(0).choice([-1, 0, 4], 800, p=[0.1, 0.1, 0.8])
    expected = np.einsum("ro,roi->ri", np.float64(y), values[1][choice]) * (choice >= 0)[:, None]
    assert_close(CPU.kernels.transposed(y, packed, 1, jnp.asarray(choice), CPU), expected)


@pytest.mark.parametrize("backend", [CPU, XLA])
def test_in_training_values_are_the_kernels_and_every_derivative_is_the_matrixs(backend):
    (packed, _), (values, _), x, choice = mixed_case(backend.tiled)
    matrices = np.float64(values[2][np.asarray(choice)]) * np.asarray(choice >= 0)[:, None, None]
    ys = inputs(46, 40).reshape(2, 23, 40)

    def multiply(x, training=True):
        return linear(x, (packed,), 2, choice, replace(backend, training=training))[0]

    @jax.jit
    def derivatives(x):
        y, backward = jax.vjp(multiply, x)
        second = jax.jvp(jax.grad(lambda x: jnp.square(multiply(x)).sum() / 2), (x,), (x,))[1]
        return y, multiply(x, False), jax.jvp(multiply, (x,), (x,))[1], jax.vmap(backward)(ys)[0], second

    y, plain, tangent, gradients, second = derivatives(x)
    np.testing.assert_array_equal(y, plain)
    assert_close(tangent, expected := np.einsum("ri,roi->ro", x, matrices))
    assert_close(gradients, np.einsum("bro,roi->bri", ys, matrices))
    assert_close(second, np.einsum("ro,roi->ri", expected, matrices))
