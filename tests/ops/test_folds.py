"""The recurrences that have kernels: each against its plain definition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxir.ops.backend import XLA
from jaxir.ops.convolution import convolve
from jaxir.ops.delta_rule import Terms, delta_rule
from jaxir.ops.native.backend import CPU
from tests.support.models import assert_close

SEQUENCE = jnp.array([2, 2, -1, 0, 2, -1, 0], jnp.int32)


def operands(heads, keys, values):
    def normal(*shape):
        return jnp.asarray(rng.normal(size=shape) / keys**0.5, jnp.float32)

    rng = np.random.default_rng(0)
    terms = [normal(len(SEQUENCE), heads, values if name == "value" else keys) for name in Terms._fields]
    return normal(3, 2, heads, keys, values), 1, SEQUENCE, Terms(*terms)


def shared_operands(erases):
    """With terms that serve several of six heads, and the same terms in full."""
    *rest, terms = operands(6, 23, 83)
    few = terms._replace(decay=terms.decay[:, :3, :1], key=terms.key[:, :2], query=terms.query[:, :1])
    full = few._replace(
        decay=few.decay.repeat(2, 1).repeat(23, 2), key=few.key.repeat(3, 1), query=few.query.repeat(6, 1)
    )
    if not erases:
        few, full = few._replace(probe=None, erase=None), full._replace(erase=0 * full.erase)
    return (*rest, few), (*rest, full)


@pytest.mark.parametrize("erases", [False, True])
def test_heads_and_keys_may_share_terms(kernels, erases):
    few, full = shared_operands(erases)
    jax.tree.map(np.testing.assert_array_equal, delta_rule(*few, CPU), delta_rule(*full, CPU))
    jax.tree.map(assert_close, delta_rule(*few, XLA), delta_rule(*full, XLA))


def test_terms_that_do_not_fit_are_refused():
    *rest, terms = operands(6, 4, 3)
    for change in ({"key": terms.key[:, :4]}, {"key": terms.key[..., :1]}, {"probe": None}):
        with pytest.raises(ValueError, match="do not fit"):
            delta_rule(*rest, terms._replace(**change), CPU)


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (5, 23, 83)])
def test_delta_rule(kernels, sizes, apart):
    expected = delta_rule(*operands(*sizes), XLA)
    jax.tree.map(assert_close, delta_rule(*operands(*sizes), CPU, apart), expected)


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize(("past", "channels"), [(1, 1), (4, 300)])
def test_convolution(kernels, past, channels, apart):
    rng, shapes = np.random.default_rng(0), [(3, 2, past, channels), (7, channels), channels * (past + 1)]
    states, x, weight = (jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in shapes)
    given = states, 1, SEQUENCE, x, weight
    jax.tree.map(assert_close, convolve(*given, CPU, apart), convolve(*given, XLA))


def test_output_alone_copies_no_state():
    def recalled(*given):
        return delta_rule(*given, CPU, apart=True)[1]

    given = operands(5, 23, 83)
    assert jax.jit(recalled).lower(*given).compile().memory_analysis().temp_size_in_bytes < given[0].nbytes
