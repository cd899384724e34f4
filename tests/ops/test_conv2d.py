from dataclasses import replace

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Storage
from numpy.lib.stride_tricks import sliding_window_view

from jaxir.convert.checkpoint import Tensor
from jaxir.convert.packing import pack_stack
from jaxir.ops.backend import XLA
from jaxir.ops.conv2d import Grid, Window, conv2d, max_pool
from jaxir.ops.native.backend import CPU

ROOM, OUTPUTS = 16 * 12, 40
CASES = [  # a window, the image's size and channels, the filters' type, and whether there is a residual
    (Window(1), (13, 11, 45), "F32", True),
    (Window(1, 2), (13, 12, 32), "F16", False),
    (Window(3), (16, 12, 5), "F32", True),
    (Window(3, 2), (1, 9, 32), "Q8_0", True),
    (Window(7, 2), (15, 2, 3), "F32", False),
]


def grid(image):
    """Its padding is not zeros."""
    cells = np.full((ROOM, image.shape[2]), 1e9, np.float32)
    cells[: image[..., 0].size] = image.reshape(-1, image.shape[2])
    return Grid(jnp.asarray(cells), jnp.array(image.shape[:2]))


def patches(image, window, outside):
    reach = (window.side // 2,) * 2
    padded = np.pad(image, (reach, reach, (0, 0)), constant_values=outside)
    views = sliding_window_view(padded, (window.side,) * 2, (0, 1))[:: window.stride, :: window.stride]
    return views.shape[:2], views.transpose(0, 1, 3, 4, 2).reshape(-1, window.side**2, image.shape[2])


def check(window, shape, type, has_residual, backend, conv2d=conv2d):
    rng, columns = np.random.default_rng(0), window.side**2 * shape[2]
    image, bias = rng.standard_normal(shape, np.float32), rng.standard_normal(OUTPUTS, np.float32)
    stored = gguf.quantize(rng.standard_normal((2, OUTPUTS, columns), np.float32), Storage[type])
    tensors = [Tensor((OUTPUTS, columns), Storage[type], lambda a=a: a.view(np.uint8)) for a in stored]
    filters = pack_stack(tensors, (1, OUTPUTS, columns), tiled=backend.tiled)
    before = rng.standard_normal((ROOM // window.stride**2, OUTPUTS), np.float32) * has_residual
    residual = jnp.array(before) if has_residual else None
    result = conv2d(grid(image), filters, 1, jnp.asarray(bias), residual, window, has_residual, backend)

    size, seen = patches(image, window, 0)
    expected = before.copy()
    expected[: len(seen)] += seen.reshape(len(seen), -1) @ gguf.dequantize(stored[1], Storage[type]).T + bias
    if has_residual:
        expected[: len(seen)] = expected[: len(seen)].clip(0)
    assert tuple(result.size) == size
    rounds = type == "Q8_0" and backend.activations == "int8"
    np.testing.assert_allclose(result.cells, expected, atol=0.3 if rounds else 1e-4)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("activations", ["f32", "int8"])
def test_the_kernel_convolves(activations):
    for case in CASES:
        check(*case, replace(CPU, activations=activations))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_definition_convolves(case):
    check(*case, XLA, jax.jit(conv2d, static_argnums=(5, 6, 7)))


@pytest.mark.parametrize("shape", [(16, 12, 3), (7, 5, 3), (1, 1, 3)])
def test_pooling_sees_nothing_past_the_edges(shape):
    image = -np.random.default_rng(0).random(shape, np.float32)
    result = jax.jit(max_pool, static_argnums=1)(grid(image), Window(3, 2))
    size, seen = patches(image, Window(3, 2), -np.inf)
    assert tuple(result.size) == size
    np.testing.assert_array_equal(result.cells[: len(seen)], seen.max(1))
