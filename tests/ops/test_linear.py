from dataclasses import replace

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Storage

from jaxir.convert.checkpoint import Tensor
from jaxir.convert.packing import pack_stack
from jaxir.ops.backend import XLA
from jaxir.ops.formats import FORMATS
from jaxir.ops.fused import Gated, Normed, fused_linear
from jaxir.ops.linear import linear
from jaxir.ops.native.backend import CPU
from jaxir.ops.packed import Stack
from tests.support.models import assert_close, random_blocks

EXACT, INT8 = CPU.in_f32(), CPU
QUANTISED = [name for name, format in FORMATS.items() if format.low_bits]


def stack(names, rows, columns, tiled, choices=1, seed=0):
    """A stack with one member in each named format, and gguf-py's values for it."""
    rng = np.random.default_rng(seed)
    stored = [(Storage[name], random_blocks(rng, Storage[name], choices * rows, columns)) for name in names]
    tensors = [Tensor((choices, rows, columns), storage, lambda data=data: data) for storage, data in stored]
    values = np.stack(
        [gguf.dequantize(data, storage).reshape(choices, rows, columns) for storage, data in stored]
    )
    return pack_stack(tensors, (choices, rows, columns), tiled), values


def odd_columns(name):
    return 3 * FORMATS[name].block if name in QUANTISED else 45


def inputs(rows, columns):
    return jnp.asarray(np.random.default_rng(1).normal(size=(rows, columns)), jnp.float32)


def first(rows):
    return jnp.zeros(rows, jnp.int32)


@jax.jit
def matrix_of(packed):
    return packed.matrix(0)


def as_int8(x):
    runs = np.asarray(x).reshape(len(x), -1, 32)
    peak = np.abs(runs).max(-1, keepdims=True)
    return (np.rint(runs * (np.float32(127) / peak)) * (peak / 127)).reshape(x.shape)


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_values_are_gguf_pys_bit_for_bit_and_stay_packed(name, tiled):
    packed, values = stack([name], 70, odd_columns(name), tiled)
    ids = jnp.array([69, 0, 33, 33])
    matrix, rows = jax.jit(lambda s: (s.matrix(0), s.rows(0, ids)))(packed)
    np.testing.assert_array_equal(matrix.view(jnp.uint32), values[0, 0].view(np.uint32))
    np.testing.assert_array_equal(rows.view(jnp.uint32), values[0, 0][ids].view(np.uint32))
    block, size = gguf.GGML_QUANT_SIZES[Storage[name]]
    assert (
        FORMATS[name].block_bytes / FORMATS[name].block
        <= (1.25 if size / block < 2 / 8 else 1.1) * size / block
    )


def test_every_type_that_gguf_py_dequantises_is_packed():
    assert {storage.name for storage in gguf.quants._type_traits} <= FORMATS.keys()


@pytest.mark.parametrize("name", ["NVFP4", "TQ1_0"])
def test_bytes_that_ggml_never_writes_are_read_as_it_reads_them(kernels, name):
    blocks = random_blocks(np.random.default_rng(0), Storage[name], 256, 256)
    blocks[:, [0, 3, 50]] = np.arange(256)[:, None]
    packed = pack_stack([Tensor((256, 256), Storage[name], lambda: blocks)], (1, 256, 256), tiled=True)
    expected = gguf.dequantize(blocks, Storage[name])
    assert np.asarray(matrix_of(packed)).tobytes() == expected.tobytes()
    np.testing.assert_array_equal(linear(jnp.eye(256), (packed,), 0, first(256), EXACT)[0].T, expected)


def test_mxfp4_is_exact_at_every_exponent():
    blocks = random_blocks(np.random.default_rng(0), Storage.MXFP4, 256, 32)
    blocks[:, 0] = np.arange(256)
    packed = pack_stack([Tensor((256, 32), Storage.MXFP4, lambda: blocks)], (1, 256, 32), tiled=True)
    with np.errstate(over="ignore"):
        expected = gguf.dequantize(blocks, Storage.MXFP4)
    assert np.asarray(matrix_of(packed)).tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", FORMATS)
def test_plain_product(name):
    packed, values = stack([name], 37, odd_columns(name), tiled=False)
    x = inputs(5, odd_columns(name))
    (y,) = jax.jit(lambda *operands: linear(*operands, XLA))(x, (packed,), 0, first(5))
    assert_close(y, np.float64(x) @ values[0, 0].T)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_one_row_as_a_multiply_and_a_sum(dtype):
    packed, values = stack(["Q2_K", "BF16", "Q6_K"], 37, 256, tiled=False, choices=2)
    (x,), times = inputs(1, 256), jax.jit(Stack.times, static_argnames="dtype")
    for member in range(3):
        matrix, row = (np.float64(np.asarray(each).astype(dtype)) for each in (values[member, 1], x))
        assert_close(times(packed, x, member, 1, dtype), matrix @ row)


def test_an_accelerators_single_rows_take_their_choices(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *operands, cpu, default: default(*operands))
    stacks, values, x, _ = mixed_case(tiled=False)
    choice = jnp.array([4, -1, 0, 4])
    products = jax.jit(lambda *operands: linear(*operands, XLA))(x[:4], stacks, 1, choice)
    assert_chosen_products(products, values, 1, x[:4], choice)


@pytest.mark.parametrize(("rows", "outputs"), [(1, 1), (3, 37), (131, 70)])
@pytest.mark.parametrize("name", FORMATS)
def test_kernel_product(kernels, name, rows, outputs):
    packed, values = stack([name], outputs, odd_columns(name), tiled=True)
    x, matrix = inputs(rows, odd_columns(name)), np.float64(values[0, 0])
    assert_close(linear(x, (packed,), 0, first(rows), EXACT)[0], np.float64(x) @ matrix.T)
    rounded = as_int8(x) if name in QUANTISED else np.asarray(x)
    assert_close(linear(x, (packed,), 0, first(rows), INT8)[0], rounded @ matrix.T)


def test_kernel_survives_the_extremes_of_int8(kernels):
    blocks = np.full((32, 34), 0x80, np.uint8)  # every code is -128
    blocks[:, :2] = np.ones(1, np.float16).view(np.uint8)
    packed = pack_stack([Tensor((32, 32), Storage.Q8_0, lambda: blocks)], (1, 32, 32), tiled=True)
    x = jnp.array([[-127.0] * 32, [127.0] * 32, [0.0] * 32, [np.nan] + [1.0] * 31])
    (y,) = linear(x, (packed,), 0, first(4), INT8)
    np.testing.assert_array_equal(y[:3, 0], [128 * 127 * 32, -128 * 127 * 32, 0])
    assert not np.isfinite(y[3]).any()


def test_many_rows_of_every_sign_multiply_q8_0_as_ggml_writes_it(kernels):
    """Random bytes would hold -128, for which AVX2 has another loop."""
    rng = np.random.default_rng(0)
    values, x = (rng.choice([-127.0, -50.0, 0.0, 1.0, 127.0], (rows, 64)) for rows in (70, 21))
    values[:, ::32] = x[:, ::32] = 127
    blocks = gguf.quantize(np.float32(values), Storage.Q8_0)
    packed = pack_stack([Tensor((70, 64), Storage.Q8_0, lambda: blocks)], (1, 70, 64), tiled=True)
    np.testing.assert_array_equal(linear(jnp.float32(x), (packed,), 0, first(21), INT8)[0], x @ values.T)


@pytest.mark.parametrize("name", ["IQ1_S", "IQ2_S", "IQ3_XXS", "IQ3_S"])
def test_kernel_sums_a_code_books_largest_levels_without_overflow(kernels, name):
    packed, values = stack([name], 4096, 256, tiled=True)
    for rows in (2, 6):
        x = jnp.array([[127.0] * 256, [-127.0] * 256] * (rows // 2))
        assert_close(linear(x, (packed,), 0, first(rows), INT8)[0], np.float64(x) @ values[0, 0].T)


def mixed_case(tiled):
    """Two stacks whose formats change from member to member, with experts and padding. One has scales."""
    pairs = [
        stack(names, rows, 256, tiled, choices=5, seed=rows)
        for names, rows in ((["Q4_K", "Q6_K", "Q4_K"], 40), (["F16", "IQ2_XS", "Q8_0"], 9))
    ]
    (packed, values), scales = pairs[0], np.linspace(0.5, 2, 15, dtype=np.float32).reshape(3, 5)
    pairs[0] = replace(packed, scales=jnp.asarray(scales)), values * scales[..., None, None]
    choice = jnp.asarray(np.random.default_rng(2).choice([-1, 0, 1, 4], 23), jnp.int32)
    return *zip(*pairs, strict=True), inputs(23, 256), choice


def assert_chosen_products(products, values, member, x, choice):
    for y, matrices in zip(products, values, strict=True):
        expected = np.einsum("ri,roi->ro", np.float64(x), matrices[member][np.asarray(choice)])
        assert_close(y, expected * (np.asarray(choice) >= 0)[:, None])


def test_kernel_takes_each_rows_choice_from_mixed_formats(kernels):
    stacks, values, x, choice = mixed_case(tiled=True)
    for member in range(3):
        assert_chosen_products(linear(x, stacks, member, choice, EXACT), values, member, x, choice)


def test_plain_takes_each_rows_choice_from_mixed_formats():
    stacks, values, x, choice = mixed_case(tiled=False)
    multiply = jax.jit(lambda *operands: linear(*operands, XLA))
    for member in range(3):
        assert_chosen_products(multiply(x, stacks, member, choice), values, member, x, choice)


@pytest.mark.parametrize(("name", "backend"), [("Q4_K", EXACT), *((name, INT8) for name in QUANTISED)])
def test_a_row_does_not_depend_on_its_neighbours(kernels, name, backend):
    packed, _ = stack([name], 100, 512, tiled=True)
    x = inputs(141, 512)
    (together,) = linear(x, (packed,), 0, first(141), backend)
    for row in (0, 77, 128, 140):
        np.testing.assert_array_equal(
            linear(x[row : row + 1], (packed,), 0, first(1), backend)[0][0], together[row]
        )


@pytest.mark.parametrize("name", QUANTISED)
def test_single_rows_that_read_several_tiles_at_once_get_the_same_bits(kernels, name):
    stacks = [stack([each], rows, 256, tiled=True, choices=3)[0] for each, rows in ((name, 429), ("F16", 40))]
    stacks[0] = replace(stacks[0], scales=jnp.array([[0.5, 1, 3]]))
    x, choice, residual = inputs(10, 256), jnp.array([2, 0] * 5), inputs(10, 429)
    together = fused_linear(x, tuple(stacks), 0, choice, INT8, residual)
    alone = fused_linear(x[:2], tuple(stacks), 0, choice[:2], INT8, residual[:2])
    for many, single in zip(together, alone, strict=True):
        np.testing.assert_array_equal(single, many[:2])


@pytest.mark.parametrize("name", ["F32", "Q8_0"])
def test_kernel_fuses_a_norm_a_gate_and_a_residual(kernels, name):
    packed, values = stack([name], 37, columns := odd_columns(name), tiled=True)
    x, up, (gain, *_) = jnp.split(inputs(15, columns), 3)
    x, residual, choice = x.at[0, :2].set([100.0, -100.0]), inputs(5, 37), jnp.array([0, 0, -1, 0, 0])
    wide = np.float64(x)
    for rows, computed in (
        (
            Normed(x, gain[None], 0, jnp.float32(0.5)),
            wide / np.sqrt((wide**2).mean(1, keepdims=True) + 0.5) * gain[None],
        ),
        (Gated(x, up), wide / (1 + np.exp(-wide)) * up),
    ):
        expected = np.asarray(computed) @ values[0, 0].T * (np.asarray(choice) >= 0)[:, None]
        summed, alone = fused_linear(rows, (packed, packed), 0, choice, EXACT, residual)
        assert_close(alone, expected)
        assert_close(summed, expected + residual)


def test_a_fused_product_has_the_gradient_of_its_parts():
    packed, values = stack(["Q8_0"], 37, 64, tiled=True)
    x, up = jnp.split(inputs(6, 64), 2)

    def fused(x, up, residual):
        return fused_linear(Gated(x, up), (packed,), 0, first(3), EXACT, residual)[0].sum()

    def plain(x, up, residual):
        return (residual + (jax.nn.silu(x) * up) @ values[0, 0].T).sum()

    got, expected = (jax.jit(jax.grad(f, (0, 1, 2)))(x, up, inputs(3, 37)) for f in (fused, plain))
    jax.tree.map(assert_close, got, expected)


def test_kernel_maps_and_differentiates():
    packed, values = stack(["Q8_0"], 37, 64, tiled=True)
    x = inputs(6, 64).reshape(2, 3, 64)

    def multiply(rows):
        return linear(rows, (packed,), 0, first(3), EXACT)[0]

    assert_close(jax.vmap(multiply)(x), np.asarray(x) @ values[0, 0].T)
    assert_close(jax.grad(lambda rows: multiply(rows).sum())(x[0]), np.tile(values[0, 0].sum(0), (3, 1)))


def test_rows_of_the_wrong_width_never_reach_the_kernel():
    packed, _ = stack(["Q8_0"], 32, 64, tiled=True)
    with pytest.raises(ValueError, match="do not fit"):
        linear(inputs(2, 96), (packed,), 0, first(2), EXACT)
