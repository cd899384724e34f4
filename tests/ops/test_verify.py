"""Verification and drafting, on made-up logits."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxir.engine.speculation.costs import Costs
from jaxir.engine.speculation.pace import Pace, Round
from jaxir.engine.speculation.policy import Policy
from jaxir.ops import drafting, verify
from jaxir.ops.tree import Tree, chain

VOCAB = 5
P = np.float32([[0.4, 0.3, 0.2, 0.1, 0], [0.2] * 5, [0, 0, 1, 0, 0], [0.05, 0.05, 0.1, 0.3, 0.5]])
Q = np.float32([[0.1, 0.1, 0.1, 0.3, 0.4], [0.2] * 5, [0.5, 0.2, 0.1, 0.1, 0.1], [0.6, 0.2, 0.2, 0, 0]])
given_siblings = jax.jit(verify.given_siblings)


def tree_of(tokens, parents, copies=1):
    return Tree(
        *(jnp.tile(jnp.int32(each), (copies, 1)) for each in (tokens, parents)), jnp.full(copies, len(tokens))
    )


@pytest.mark.parametrize("count", [0, 1, 2, 3])
def test_by_enumeration_sampled_siblings_leave_the_targets_distribution(count):
    total, accepted = np.zeros(P.shape), 0
    for tokens in itertools.permutations(range(VOCAB), count):
        drawn = np.float64(Q[:, tokens])
        left = 1 - (drawn.cumsum(1) - drawn)
        chance = np.prod(drawn / np.maximum(left, 1e-9), 1, keepdims=True)
        given = np.asarray(given_siblings(P, Q, np.int32([[*tokens, -1, -1, -1][:3]] * len(P))))
        total += chance * given
        accepted += (chance * given[:, tokens]).sum(1)
    np.testing.assert_allclose(total, P, atol=1e-6)
    if count == 1:  # which no verifier can better
        np.testing.assert_allclose(accepted, np.minimum(P, Q).sum(1), atol=1e-6)


def test_by_enumeration_any_picked_siblings_leave_the_targets_distribution():
    for tokens in itertools.product(range(VOCAB), repeat=3):
        np.testing.assert_allclose(given_siblings(P, None, np.int32([tokens] * len(P))), P, atol=1e-6)


def test_greedy_follows_the_best_tokens_for_as_long_as_the_tree_has_them():
    tree = tree_of([9, 1, 2, 3, 4, 0], [-1, 0, 0, 1, 2, 4], 4)._replace(count=jnp.int32([6, 4, 6, 0]))
    best = np.array([[2, 0, 4, 0, 0, 3], [2, 0, 4, 0, 0, 3], [3, 0, 0, 0, 0, 0], [1] * 6])
    tokens, last = jax.jit(verify.verify_greedy)(tree, jax.nn.one_hot(best, VOCAB))
    assert [[token for token in row if token >= 0] for row in tokens.tolist()] == [
        [2, 4, 0, 3],
        [2, 4],
        [3],
        [],
    ]
    assert last.tolist() == [5, 2, 0, -1]


def test_sampling_down_a_tree_gives_each_node_its_own_distribution():
    runs, rng = 40_000, np.random.default_rng(0)
    target, draft = (jnp.log(np.broadcast_to(each[[0, 3, 3]], (runs, 3, VOCAB))) for each in (P, Q))
    children = np.argsort(-(np.log(Q[0]) + rng.gumbel(size=(runs, VOCAB))))[:, :2]
    tree = tree_of([0, 0, 0], [-1, 0, 0], runs)._replace(tokens=jnp.int32(np.pad(children, ((0, 0), (1, 0)))))
    tokens = np.asarray(jax.jit(verify.verify_sampled)(tree, target, jax.random.key(0), draft).tokens)
    for drawn, expected in ((tokens[:, 0], P[0]), (tokens[tokens[:, 1] >= 0, 1], P[3])):
        np.testing.assert_allclose(np.bincount(drawn, minlength=VOCAB) / len(drawn), expected, atol=0.012)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_verification_exports_for_accelerators(platform):
    tree, logits = chain(jnp.zeros((2, 4), jnp.int32), jnp.int32([4, 2])), jnp.zeros((2, 4, VOCAB))

    def both(tokens, logits, key):
        own = tree._replace(tokens=tokens)
        return *verify.verify_greedy(own, logits), *verify.verify_sampled(own, logits, key, logits)

    exported = jax.export.export(jax.jit(both), platforms=[platform])(tree.tokens, logits, jax.random.key(0))
    assert "callback" not in exported.mlir_module()


@pytest.mark.parametrize(
    ("history", "guess"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 7, 7, 1, 2], [3, 4, 5]),
        ([2, 3, 3, 3, 2, 4, 4, 4, 2], [4, 4, 4]),
        ([5, 6, 5], [6, 5, 6]),
        ([1, 2, 3], []),
        ([1], []),
    ],
)
def test_look_up_continues_the_latest_of_the_longest_matches(history, guess):
    buffer = jnp.int32([[*history, *[history[-1]] * (20 - len(history))]])
    tokens, chances = jax.jit(drafting.look_up, static_argnums=2)(buffer, jnp.int32([len(history) - 1]), 3)
    assert np.asarray(tokens)[np.asarray(chances) > 0].tolist() == guess


@jax.jit
def grow(shape, chances, perplexity):
    def offer(_, tree, frontier):
        everywhere = (*frontier.shape, 3)
        offers = jnp.broadcast_to(jnp.arange(3), everywhere), jnp.broadcast_to(chances, everywhere)
        return drafting.Offers(*offers, jnp.full(frontier.shape, perplexity)), None

    return drafting.grow(jnp.int32([7]), shape, offer, lambda *_: None, None)[0]


@pytest.mark.parametrize(
    ("policy", "row_cost", "perplexity", "by_depth"),
    [
        ("fixed:width=2,depth=3", 9, 1, [1, 2, 4, 8]),
        ("fixed:width=3,depth=4,nodes=8", 9, 1, [1, 3, 3, 1, 1]),
        ("fixed:depth=9,nodes=5", 9, 1, [1] * 6),
        ("adaptive", 9, 1.2, [1, 1, 1, 1]),
        ("adaptive", 9, 1.9, [1, 2, 4, 8]),
        ("auto", 0.02, 1, [1, 3, 6, 4, 1, 1]),
        ("auto", 0.2, 1, [1, 1, 1]),
        ("auto", 0.9, 1, [1]),
    ],
)
def test_policies_shape_the_tree(policy, row_cost, perplexity, by_depth):
    policy, costs = Policy.parse(policy), Costs(tuple(1 + row_cost * np.arange(16)), 0.0, 0.02)
    shape = jax.tree.map(lambda a: a[None], Pace(policy, True).shape(costs, policy.nodes or 15))
    (tokens, parents, count), _ = jax.tree.map(
        lambda a: a[0].tolist(), grow(shape, np.float32([0.6, 0.2, 0.1]), float(perplexity))
    )
    assert np.bincount(Round(tokens, parents[:count], [], False, []).depths).tolist() == by_depth
    for parent in range(count):
        children = [token for token, its in zip(tokens[:count], parents, strict=False) if its == parent]
        assert children == list(range(len(children)))
