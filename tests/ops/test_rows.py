"""Norms and rotary positions: each kernel against its plain definition."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxir.ops.backend import XLA
from jaxir.ops.native.backend import CPU
from jaxir.ops.norm import norm
from jaxir.ops.rope import rope
from tests.support.models import assert_close


def normal(*shape):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape), jnp.float32)


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(("rows", "width", "group"), [(1, 3, 3), (5, 51, 17), (70, 960, 960)])
def test_norm(kernels, rows, width, group, centred):
    operands = normal(rows, width) + 3, normal(group), normal(1, group)[0] if centred else None, 1e-5
    assert_close(norm(*operands, CPU), norm(*operands, XLA))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("rows", "head_dim", "pairs", "sets"), [(1, 2, 1, 1), (19, 22, 7, 19), (40, 64, 32, 1)]
)
def test_rope(kernels, rows, head_dim, pairs, sets, interleaved):
    positions, frequencies = jnp.arange(rows) * 97, jnp.abs(normal(sets, pairs))
    operands = normal(rows, 3, head_dim), normal(rows, 1, head_dim), positions, frequencies, 1.25, interleaved
    for ours, plain in zip(rope(*operands, CPU), rope(*operands, XLA), strict=True):
        assert_close(ours, plain)
