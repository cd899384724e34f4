"""The kernel for attention's gradient, against JAX's gradient of the definition."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxir.ops.attention import Cells, Scoring
from jaxir.ops.backend import XLA
from jaxir.ops.dense_attention import Sources, dense_attention
from jaxir.ops.native.backend import CPU
from tests.support.models import assert_close


@functools.cache
def case(span, window, sinks, softcap):
    rng, positions = np.random.default_rng(0), np.tile(np.arange(span, dtype=np.int32), (2, 1))
    shapes = (4, 40), (2, 40), (2, 7), (4, 7)
    q, k, v, slopes = (jnp.asarray(rng.normal(size=(2, span, *each)), jnp.float32) for each in shapes)
    own = jnp.where(positions < np.array([[span], [span // 3]], np.int32), positions, -1)
    first = jnp.maximum(own - window + 1, 0)
    cells = Cells.causal(jnp.arange(2), own)._replace(first=first, prefix=jnp.minimum(first, sinks)).by_row()
    scoring = Scoring(jnp.float32(0.2), softcap and jnp.float32(softcap), softcap and jnp.arange(4.0))

    def attend(q, k, v):
        return dense_attention(q, jnp.asarray(positions), cells, Sources(k, v, own), scoring, None, 0, XLA)

    expected = jax.jit(lambda *operands: jax.vjp(attend, *operands)[1](slopes))(q, k, v)
    return (slopes, q, cells, Sources(k, v, own), scoring), expected


@pytest.mark.parametrize(
    "settings", [(1, 9, 0, None), (131, 999, 0, None), (131, 9, 0, 1.5), (131, 9, 3, None)]
)
def test_the_kernel_gives_the_definitions_gradient(kernels, settings):
    operands, expected = case(*settings)
    jax.tree.map(assert_close, CPU.kernels.attention_gradient(*operands, CPU), expected)
