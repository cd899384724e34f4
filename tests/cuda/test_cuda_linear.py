"""Products on the CUDA kernels, against gguf-py's values in f64."""

from dataclasses import replace

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Storage

from jaxir.convert.checkpoint import Tensor
from jaxir.convert.packing import pack_stack
from jaxir.ops.cuda.backend import CUDA
from jaxir.ops.formats import FORMATS
from jaxir.ops.fused import Gated, Normed, fused_linear
from jaxir.ops.linear import linear
from tests.ops.test_linear import first, inputs, mixed_case, odd_columns, stack
from tests.support.models import assert_close, quick_and_slow, random_blocks


def assert_product(y, x, matrices):
    """Within seven times the error that rounding the terms to bf16 is likely to make."""
    x, matrices = np.float64(x), np.broadcast_to(np.float64(matrices), (len(x), *matrices.shape[-2:]))
    expected, spread = (np.einsum("ri,roi->ro", x**power, matrices**power) for power in (1, 2))
    assert y.shape == expected.shape
    np.testing.assert_array_less(np.abs(np.asarray(y) - expected), 0.02 * np.sqrt(spread) + 1e-30)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "outputs"), [(1, 37), (3, 1), (75, 70), (131, 19)])
@pytest.mark.parametrize("name", FORMATS)
def test_every_type_on_odd_shapes(name, rows, outputs):
    packed, values = stack([name], outputs, odd_columns(name), tiled=False)
    x = inputs(rows, odd_columns(name))
    assert_product(linear(x, (packed,), 0, first(rows), CUDA)[0], x, values[0, 0])


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_each_weight_is_decoded_within_a_rounding_or_two_of_its_group(name):
    packed, values = stack([name], 5, 256, tiled=False)
    decoded = linear(jnp.eye(256), (packed,), 0, first(256), CUDA)[0].T
    peaks = np.abs(values[0, 0]).reshape(5, -1, 16).max(2).repeat(16, 1)
    np.testing.assert_array_less(np.abs(decoded - values[0, 0]), peaks / 64 + 1e-30)


@pytest.mark.parametrize(
    ("rows", "outputs", "columns"),
    quick_and_slow([(1, 21, 3360), (13, 21, 3360), (1, 8200, 160), (30, 4100, 544), (1, 3, 20512)], 1),
)
def test_warps_share_long_rows_and_wide_bands_in_a_fixed_order(rows, outputs, columns):
    """The emulator runs each launch in the opposite order to the one before."""
    packed, values = stack(["Q4_1"], outputs, columns, tiled=False)
    x = inputs(rows, columns)
    (y,), *again = (linear(x, (packed,), 0, first(rows), CUDA) for _ in range(3))
    assert_product(y, x, values[0, 0])
    np.testing.assert_array_equal(again, [[y], [y]])


@pytest.mark.parametrize("rows", quick_and_slow([23, 3], 1))
def test_each_rows_choice_is_taken_from_mixed_formats(rows):
    stacks, values, x, choice = mixed_case(tiled=False)
    x, choice = x[:rows], choice[:rows].at[1].set(-1).at[2].set(5)
    live = np.asarray((choice >= 0) & (choice < 5))[:, None]
    for member in range(3):
        for y, matrices in zip(linear(x, stacks, member, choice, CUDA), values, strict=True):
            assert_product(y, x * live.astype(np.float32), matrices[member][np.asarray(choice) % 5])


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 130])
def test_a_scale_multiplies_the_product_and_its_transpose_but_not_the_residual(rows):
    packed, values = stack(["NVFP4", "NVFP4"], 37, 64, tiled=False)
    packed, x, y = replace(packed, scales=jnp.array([[7.0], [0.3]])), inputs(rows, 64), inputs(rows, 37)
    assert_product(fused_linear(x, (packed,), 1, first(rows), CUDA, y)[0] - y, x, 0.3 * values[1, 0])
    assert_product(CUDA.kernels.transposed(y, packed, 1, first(rows), CUDA), y, 0.3 * values[1, 0].T)


@pytest.mark.slow
def test_nvfp4_is_exact_at_every_factor():
    blocks = random_blocks(np.random.default_rng(0), Storage.NVFP4, 64, 64)
    blocks[:, :4] = np.arange(256).reshape(64, 4)
    packed = pack_stack([Tensor((64, 64), Storage.NVFP4, lambda: blocks)], (1, 64, 64), tiled=False)
    decoded = linear(jnp.eye(64), (packed,), 0, first(64), CUDA)[0].T
    np.testing.assert_array_equal(decoded, gguf.dequantize(blocks, Storage.NVFP4))


@pytest.mark.slow
def test_an_expert_takes_far_more_rows_than_its_share():
    packed, values = stack(["Q8_0"], 20, 64, tiled=False, choices=40)
    x, choice = inputs(150, 64), np.where(np.arange(150) % 7, 31, np.arange(150) % 40)
    assert_product(linear(x, (packed,), 0, jnp.int32(choice), CUDA)[0], x, values[0][choice])


@pytest.mark.parametrize("rows", quick_and_slow([5, 1, 130], 1))
@pytest.mark.parametrize("name", quick_and_slow(["F32", "Q8_0"], 1))
def test_a_norm_a_gate_and_a_residual_are_fused(name, rows):
    packed, values = stack([name], 37, columns := odd_columns(name), tiled=False)
    x, up, gains = jnp.split(inputs(2 * rows + 2, columns), [rows, 2 * rows])
    x, residual, live = x.at[0, :2].set([9.0, -100.0]), inputs(rows, 37), np.arange(rows) != 2
    wide, gain = np.float64(x), np.float64(gains[1:])
    for given, computed in (
        (
            Normed(x, gains, 1, jnp.float32(0.5)),
            wide / np.sqrt((wide**2).mean(1, keepdims=True) + 0.5) * gain,
        ),
        (Gated(x, up), wide / (1 + np.exp(-wide)) * np.float64(up)),
    ):
        summed, alone = fused_linear(given, (packed, packed), 0, jnp.int32(live) - 1, CUDA, residual)
        assert_product(alone, computed * live[:, None], values[0, 0])
        assert_close(summed, alone + residual)


def test_a_product_maps_keeps_nan_to_its_row_and_has_its_definitions_gradient():
    packed, values = stack(["Q8_0"], 37, 64, tiled=False)
    x = inputs(6, 64).reshape(2, 3, 64)

    def multiply(rows):
        return linear(rows, (packed,), 0, first(3), CUDA)[0]

    y = jax.vmap(multiply)(x.at[1, 2, 5].set(np.nan)).reshape(6, 37)
    assert_product(y[:5], x.reshape(6, 64)[:5], values[0, 0])
    assert np.isnan(y[5]).all()
    gradient = jax.grad(lambda rows: multiply(rows).sum())(x[0])
    assert_product(gradient, np.ones((3, 37)), values[0, 0].T)


@pytest.mark.parametrize("choices", quick_and_slow([1, 3], 1))
def test_a_gradient_multiplies_by_the_transposed_matrix(choices):
    packed, values = stack(["Q4_K", "Q8_0"], 21, 256, tiled=False, choices=choices)
    y, choice = inputs(5, 21), jnp.arange(5) % (choices + 1) - 1

    def multiply(x):
        return linear(x, (packed,), 0, choice, replace(CUDA, training=True))[0]

    (got,) = jax.jit(lambda x: jax.vjp(multiply, x)[1](y))(inputs(5, 256))
    assert_product(got, y * np.float32(choice >= 0)[:, None], values[0][np.asarray(choice)].mT)
