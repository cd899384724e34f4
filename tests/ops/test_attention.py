import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxir.ops.attention import Cells, attention
from jaxir.ops.backend import XLA
from jaxir.ops.cache import CACHE_FORMATS, PAGE, Pool
from jaxir.ops.native.backend import CPU
from tests.support.models import assert_close

SHAPES = {  # heads, kv_heads, key_dim, value_dim, window, sinks, softcap
    "grouped": (6, 2, 64, 64, 0, 0, None),
    "odd": (3, 3, 13, 13, 0, 0, None),
    "window": (2, 1, 40, 40, 37, 3, 2.0),
    "sparse": (4, 2, 16, 16, 0, 0, None),  # with CHOSEN and SINK_LOGITS
    "latent": (50, 1, 44, 36, 0, 0, None),
}
LENGTH, WIDTH, CHUNK = 150, 5, 23
CHOSEN = np.random.default_rng(2).random((2, LENGTH, 7)) < 0.3
SINK_LOGITS = np.array([-9, 0.5, 3, 6], np.float32)


@functools.cache
def case(name):
    heads, kv_heads, key_dim, value_dim, *_ = SHAPES[name]
    rng = np.random.default_rng(0)
    q, k, v = (
        rng.normal(size=(2, LENGTH, n, key_dim)).astype(np.float32) for n in (heads, kv_heads, kv_heads)
    )
    return q, k, (k if name == "latent" else v)[..., :value_dim]


def run(name, format, backend, spans, stale=0):
    """Feed two sequences, on shuffled pages, by calls that each take these positions of both."""
    _, kv_heads, key_dim, value_dim, window, sinks, softcap = SHAPES[name]
    pool = Pool.empty(2, kv_heads, key_dim, 0 if name == "latent" else value_dim, 2 * WIDTH, format)
    if stale:
        pool = Pool(pool.keys, pool.key_scales, pool.values + stale, pool.value_scales, format)
    table = jnp.asarray(np.random.default_rng(1).permutation(2 * WIDTH).reshape(2, WIDTH), jnp.int32)
    eager = backend.kernels.attention and not backend.mesh
    attend = attention if eager else jax.jit(attention, static_argnums=(10, 12))
    outputs = []
    for span in spans:
        own = np.tile([*span, -1], (2, 1))  # with a row of padding
        first = np.maximum(own - window + 1, 0) * bool(window)
        arrays = np.arange(2)[:, None] + 0 * own, own, first, np.minimum(first, sinks), 0 * own - 1
        q, k, v = (jnp.asarray(x[:, own[0]].reshape(own.size, *x.shape[2:])) for x in case(name))
        cells = Cells(*(jnp.asarray(a, jnp.int32) for a in arrays))
        more = (jnp.asarray(SINK_LOGITS), CHUNK) if name == "sparse" else ()
        cells = cells._replace(chunks=jnp.asarray(CHOSEN[:, own[0]]) if more else None)
        out, pool = attend(q, k, v, pool, 1, table, cells, 0.3, softcap, None, backend, *more)
        out = np.asarray(out).reshape(*own.shape, *out.shape[1:])
        assert not out[:, -1].any()
        outputs.append(out[:, :-1])
    return np.concatenate(outputs, 1), pool


def textbook(name):
    heads, _, _, _, window, sinks, softcap = SHAPES[name]
    q, k, v = (np.float64(x).repeat(heads // x.shape[2], 2) for x in case(name))
    scores = np.einsum("bphd,bjhd->bhpj", q, k) * 0.3
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    p, j = np.ogrid[:LENGTH, :LENGTH]
    weights = np.exp(scores) * ((j <= p) & ((j < sinks) | (j > p - (window or LENGTH))))
    sunk = 0
    if name == "sparse":
        weights *= (CHOSEN[:, p, j // CHUNK] | (j // CHUNK == p // CHUNK))[:, None]
        sunk = np.exp(SINK_LOGITS)[:, None, None]
    return np.einsum("bhpj,bjhd->bphd", weights / (weights.sum(-1, keepdims=True) + sunk), v)


CHUNKS = (range(75), range(75, LENGTH))
plain_run = functools.cache(lambda name, format: run(name, format, XLA, CHUNKS))


@pytest.mark.parametrize("name", SHAPES)
def test_plain_definition_is_the_textbooks(name):
    assert_close(plain_run(name, "f32")[0], textbook(name))


@pytest.mark.parametrize(
    ("format", "bits", "tolerance"),
    [("f16", 16, 2e-3), ("bf16", 16, 2e-2), ("q8", 8.5, 3e-2), ("q4", 4.5, 0.4)],
)
def test_cache_formats_are_really_stored(format, bits, tolerance):
    out, pool = plain_run("grouped", format)
    assert_close(out, textbook("grouped"), tolerance)
    assert sum(a.nbytes for a in jax.tree.leaves(pool)) == 2 * (2 * WIDTH * PAGE) * 2 * (2 * 64) * bits / 8


@pytest.mark.parametrize("format", CACHE_FORMATS)
@pytest.mark.parametrize("name", SHAPES)
def test_kernel_stores_and_attends_as_the_definition_does(kernels, name, format):
    (out, pool), (expected, expected_pool) = run(name, format, CPU, CHUNKS), plain_run(name, format)
    assert_close(out, expected)
    for ours, theirs in zip(jax.tree.leaves(pool), jax.tree.leaves(expected_pool), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("name", ["grouped", "window", "sparse"])
def test_kernel_gives_the_same_bits_in_any_chunking(kernels, name):
    spans = [range(1), range(1, 31), range(31, 33), range(33, 149), range(149, LENGTH)]
    np.testing.assert_array_equal(run(name, "f16", CPU, spans)[0], run(name, "f16", CPU, [range(LENGTH)])[0])


@pytest.mark.parametrize("backend", [CPU, XLA], ids=["cpu", "xla"])
def test_what_an_earlier_sequence_left_in_a_page_is_never_read(backend):
    assert_close(run("odd", "f32", backend, CHUNKS, stale=np.nan)[0], textbook("odd"))


@pytest.mark.parametrize("format", CACHE_FORMATS)
@pytest.mark.parametrize("backend", [CPU, XLA], ids=["cpu", "xla"])
def test_what_the_cache_cannot_hold_is_nan_for_the_rows_that_see_it_and_no_others(backend, format):
    largest = {"f32": np.inf, "bf16": 3.4e38, "f16": 65505, "q8": 65505 * 128, "q4": 65505 * 8}[format]
    own, pool = jnp.arange(6)[None], Pool.empty(1, 1, 8, 8, 1, format)
    cells = Cells(0 * own, own, jnp.maximum(own - 1, 0), 0 * own, 0 * own - 1)  # a window of two
    attend = jax.jit(lambda *x: attention(*x, pool, 0, jnp.array([[0]]), cells, 1.0, 5.0, None, backend)[0])
    clean = np.random.default_rng(0).normal(size=(3, 6, 1, 8)).astype(np.float32)
    for part, number in itertools.product((1, 2), (np.nan, largest, -largest)):
        spoilt = clean.copy()
        spoilt[part, 2, 0, 5] = number
        out = np.asarray(attend(*spoilt))
        assert np.isnan(out[2:4]).any((1, 2)).all()
        np.testing.assert_array_equal(out[[0, 1, 4, 5]], np.asarray(attend(*clean))[[0, 1, 4, 5]])


def test_kernel_skips_indices_that_are_out_of_range(kernels):
    x, pool = jnp.ones((4, 1, 8)), Pool.empty(1, 1, 8, 8, 1, "f32")
    rows = [[9, 0, 0, 0], [0, 9999, 40, 0], [0, 0, -5, 0], [0, 0, 9999, 0], [-1, -1, 9999, -1]]
    cells, table = Cells(*jnp.array(rows)[:, :, None]), jnp.array([[0, 77]])
    out, _ = attention(x, x, x, pool, 5, table, cells, 1.0, None, None, CPU)
    np.testing.assert_array_equal(out[np.array([0, 1, 3]), 0, 0], [0, 0, 1])
