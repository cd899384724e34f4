import jax
import numpy as np
import pytest

from jaxir.ops.full_attention import full_attention, memorise
from jaxir.ops.mode import Mode


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(("format", "tolerance"), [("f32", 1e-5), ("f16", 5e-3), ("q8", 5e-2)])
def test_each_query_sees_all_of_its_own_sequence(native, format, tolerance):
    rng = np.random.default_rng(0)
    q = rng.standard_normal((2, 5, 3, 24), np.float32)
    k, v = rng.standard_normal((2, 2, 2, 150, 3, 24), np.float32)
    lengths, live = np.array([150, 33], np.int32), np.arange(5) < np.array([[5], [2]])

    @jax.jit
    def run(q, k, v, lengths, live):
        return full_attention(q, live, memorise(k, v, lengths, format), 1, Mode(native=native))

    expected = np.zeros_like(q)
    for n, length in enumerate(lengths):
        odds = np.exp(np.einsum("rhd,chd->rhc", q[n], k[1, n, :length]) / 24**0.5)
        expected[n] = np.einsum("rhc,chd->rhd", odds / odds.sum(2, keepdims=True), v[1, n, :length])
    expected[~live] = 0
    np.testing.assert_allclose(run(q, k, v, lengths, live), expected, atol=tolerance)
