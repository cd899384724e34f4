"""Attention on the CUDA kernels, against the textbook and the plain definition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxir.ops.attention import Cells, attention
from jaxir.ops.backend import XLA
from jaxir.ops.cache import CACHE_FORMATS, PAGE, Pool
from jaxir.ops.cuda.backend import CUDA
from jaxir.ops.full_attention import full_attention
from tests.ops import test_attention as cases
from tests.ops import test_full_attention
from tests.support.models import assert_close, quick_and_slow

TOLERANCE = 0.02
EVERY_CASE = [(name, format) for name in cases.SHAPES for format in CACHE_FORMATS]


@pytest.mark.parametrize(
    ("name", "format"), quick_and_slow(dict.fromkeys([("sparse", "f16"), ("latent", "q4"), *EVERY_CASE]), 1)
)
def test_rows_are_stored_and_attended_to_as_the_definition_has_it(name, format):
    (out, pool), (expected, expected_pool) = (
        cases.run(name, format, CUDA, cases.CHUNKS),
        cases.plain_run(name, format),
    )
    assert_close(out, expected, TOLERANCE)
    jax.tree.map(np.testing.assert_array_equal, pool, expected_pool)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["window", "odd", "grouped"])
def test_single_rows_agree_with_the_textbook_whatever_a_page_held_before(name):
    spans = [range(140), *(range(each, each + 1) for each in range(140, cases.LENGTH))]
    assert_close(cases.run(name, "f32", CUDA, spans, stale=np.nan)[0], cases.textbook(name), TOLERANCE)


@pytest.mark.parametrize(
    ("key_dim", "value_dim", "span"),
    quick_and_slow([(40, 40, 1), (256, 160, 1), (576, 512, 9), (1440, 8, 1)], 1),
)
def test_long_sequences_are_split_and_summed_in_a_fixed_order(key_dim, value_dim, span):
    rng, pages = np.random.default_rng(0), 41

    def normal(*shape):
        return jnp.asarray(rng.normal(size=shape), jnp.float32)

    pool = Pool.holding(*(normal(1, 3 * pages, PAGE, 1, dim) for dim in (key_dim, value_dim)), "bf16")
    own = jnp.int32([[pages * PAGE - span], [5], [700]]) + jnp.arange(span)[None]
    cells = Cells.causal(jnp.int32([2, 0, 1]), own)
    copy = jnp.where(own == 700, 3, -1)
    cells = cells._replace(first=jnp.int32([[0], [0], [500]]), prefix=jnp.int32([[40]]), copy=copy)
    table = jnp.int32(rng.permutation(3 * pages).reshape(3, pages))
    rows = normal(3 * span, 3, key_dim), normal(3 * span, 1, key_dim), normal(3 * span, 1, value_dim)
    attend = jax.jit(attention, static_argnums=10)
    expected, got, *again = (
        attend(*rows, pool, 0, table, cells, 2 * key_dim**-0.5, None, None, backend)
        for backend in (XLA, *[CUDA] * 3)
    )
    assert_close(got[0], expected[0], TOLERANCE)
    jax.tree.map(np.testing.assert_array_equal, got[1], expected[1])
    np.testing.assert_array_equal([out for out, _ in again], [got[0]] * 2)


@pytest.mark.parametrize("format", quick_and_slow(["f16", "f32", "bf16", "q8", "q4"], 1))
def test_what_the_cache_cannot_hold_is_nan_for_the_rows_that_see_it_and_no_others(format):
    cases.test_what_the_cache_cannot_hold_is_nan_for_the_rows_that_see_it_and_no_others(CUDA, format)


@pytest.mark.slow
def test_a_pool_that_is_only_read():
    test_full_attention.check(full_attention, CUDA, "bf16", 0.05)


@pytest.mark.slow
def test_indices_that_are_out_of_range_are_skipped():
    x, pool = jnp.ones((4, 1, 8)), Pool.empty(1, 1, 8, 8, 1, "f32")
    rows = [[9, 0, 0, 0], [0, 9999, 40, 0], [0, 0, -5, 0], [0, 0, 9999, 0], [-1, -1, 9999, -1]]
    cells, table = Cells(*jnp.array(rows)[:, :, None]), jnp.array([[0, 77]])
    out, _ = attention(x, x, x, pool, 5, table, cells, 1.0, None, None, CUDA)
    np.testing.assert_array_equal(out[np.array([0, 1, 3]), 0, 0], [0, 0, 1])
