import jax
import numpy as np
import pytest

from jaxir.ops.backend import XLA
from jaxir.ops.full_attention import full_attention, memorise
from jaxir.ops.native.backend import CPU

FORMATS = pytest.mark.parametrize(("format", "tolerance"), [("f32", 1e-5), ("f16", 5e-3), ("q8", 5e-2)])


def check(attend, backend, format, tolerance):
    """Each query sees all of its own sequence."""
    rng = np.random.default_rng(0)
    q = rng.standard_normal((2, 5, 3, 24), np.float32)
    k, v = rng.standard_normal((2, 2, 2, 150, 3, 24), np.float32)
    lengths, live = np.array([150, 33], np.int32), np.arange(5) < np.array([[5], [2]])
    memory = jax.jit(memorise, static_argnums=3)(k, v, lengths, format)

    expected = np.zeros_like(q)
    for n, length in enumerate(lengths):
        odds = np.exp(np.einsum("rhd,chd->rhc", q[n], k[1, n, :length]) / 24**0.5)
        expected[n] = np.einsum("rhc,chd->rhd", odds / odds.sum(2, keepdims=True), v[1, n, :length])
    expected[~live] = 0
    np.testing.assert_allclose(
        attend(*jax.device_put((q, live)), memory, 1, backend), expected, atol=tolerance
    )


@FORMATS
@pytest.mark.usefixtures("kernels")
def test_the_kernel(format, tolerance):
    check(full_attention, CPU.in_f32(), format, tolerance)


@FORMATS
def test_the_definition(format, tolerance):
    check(jax.jit(full_attention, static_argnums=4), XLA, format, tolerance)
