"""RoPE, the recurrences, grammars and the sampler on the CUDA kernels, against their plain definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxir.ops import grammar, sampling
from jaxir.ops.backend import XLA
from jaxir.ops.convolution import convolve
from jaxir.ops.cuda.backend import CUDA
from jaxir.ops.delta_rule import delta_rule
from jaxir.ops.rope import rope
from jaxir.schema import Grammar, json_value, until
from tests.ops import test_folds, test_grammar
from tests.ops.test_rows import normal
from tests.support.models import assert_close

pytestmark = pytest.mark.slow  # the check at first use runs each of these kernels in the quick tests


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("rows", "head_dim", "pairs", "sets"), [(1, 2, 1, 1), (19, 70, 7, 19)])
def test_rope(rows, head_dim, pairs, sets, interleaved):
    positions, frequencies = jnp.arange(rows) * 97, jnp.abs(normal(sets, pairs))
    operands = normal(rows, 3, head_dim), normal(rows, 1, head_dim), positions, frequencies, 1.25, interleaved
    jax.tree.map(assert_close, rope(*operands, CUDA), rope(*operands, XLA))


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (5, 23, 83), (2, 128, 128), (1, 200, 9)])
def test_delta_rule(sizes, apart):
    operands = test_folds.operands(*sizes)
    jax.tree.map(assert_close, delta_rule(*operands, CUDA, apart), delta_rule(*operands, XLA))


@pytest.mark.parametrize("erases", [False, True])
def test_delta_rule_with_shared_terms(erases):
    few, full = test_folds.shared_operands(erases)
    jax.tree.map(assert_close, delta_rule(*few, CUDA), delta_rule(*full, XLA))


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize(("past", "channels"), [(1, 1), (4, 300)])
def test_convolution(past, channels, apart):
    sequence = jnp.tile(test_folds.SEQUENCE, 11)
    given = normal(3, 2, past, channels), 1, sequence, normal(77, channels), normal(channels * (past + 1))
    jax.tree.map(assert_close, convolve(*given, CUDA, apart), convolve(*given, XLA))


def test_a_state_with_more_sequences_than_there_are_rows():
    sequence = jnp.concatenate([test_folds.SEQUENCE * 20, jnp.arange(33), jnp.array([32])])
    given = normal(50, 2, 3, 5), 1, sequence, normal(41, 5), normal(20)
    jax.tree.map(assert_close, convolve(*given, CUDA), convolve(*given, XLA))


def test_walks_through_grammars_meet_the_same_masks():
    keys = {"properties": {key: {"$ref": "#"} for key in ("a", "ab", "b")}, "additionalProperties": False}
    schemas = [keys | {"type": "object"}, test_grammar.CHAIN, {"pattern": "^\\S+ [a-z]+$", "maxLength": 12}]
    grammars = [*map(Grammar.from_schema, schemas), Grammar(until("l>", then=json_value(True))), None]
    tables = test_grammar.SMALL.stack(grammars)
    assert np.any(tables.suspects)
    liking = np.zeros(len(tables.tokens.kinds), np.float32)
    liking[[*b'"]},l>']] = 3
    walks = [test_grammar.wander(tables, jax.random.key(0), liking, backend) for backend in (CUDA, XLA)]
    jax.tree.map(np.testing.assert_array_equal, *walks)
    state = grammar.initial_state(5)
    np.testing.assert_array_equal(
        grammar.advance(tables, state, jnp.int32([-1, 9999, 0, -2, -3]), CUDA), state
    )


@pytest.mark.parametrize("vocab", [7, 5003])
def test_the_sampler_keeps_draws_and_lists_the_same_tokens(vocab):
    logits = jnp.round(normal(6, vocab) * 8) / 4  # with ties
    keys, history = jnp.arange(12, dtype=jnp.uint32).reshape(6, 2), jnp.int32(np.arange(24).reshape(6, 4) % 7)
    plain = sampling.Sampler.plain(keys, jnp.float32([0, 1, 1, 0.5, 2, 1]), 0 * logits)
    sampler = plain._replace(
        top_k=jnp.int32([3, 0, 1, 900, 5, 0]),
        top_p=jnp.float32([0.5, 1, 1, 0.9, 0.3, 0.999]),
        repeat_penalty=jnp.float32([1, 1, 1, 1, 1.5, 1]),
        repeat_window=jnp.full(6, 4),
        bias=plain.bias.at[:, 2:6].set(-np.inf),
    )

    def run(sampler, backend):
        tokens = sampling.sample(logits, sampler, history, jnp.full(6, 4), backend=backend)
        odds = sampling.temper(logits + sampler.bias, sampler, backend)
        return tokens, odds > -np.inf, sampling.logprobs(logits, tokens, backend).top_ids

    compiled = jax.jit(run, static_argnums=1)
    for each in (plain, sampler):
        jax.tree.map(np.testing.assert_array_equal, compiled(each, CUDA), compiled(each, XLA))
