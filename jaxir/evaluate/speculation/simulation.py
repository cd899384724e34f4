"""Runs policies on a made-up pair of models, with the engine's own drafting, pacing and verifier.

The target is a Markov chain, sure of the next token after some tokens and in doubt after others. The
draft has the same logits, disturbed. Time is modelled, in plain passes.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxir.engine.batch import bucket
from jaxir.engine.speculation.costs import Costs
from jaxir.engine.speculation.pace import Pace, Round
from jaxir.engine.speculation.policy import TREE_SIZES, Policy
from jaxir.evaluate.speculation.runs import Pair
from jaxir.ops.drafting import MAX_WIDTH, Draft, Frontier, Offers, Shape, grow, offers_from
from jaxir.ops.tree import Tree, pick
from jaxir.ops.verify import Verdict, verify_greedy, verify_sampled

DISTURBANCES = {"close draft": 0.6, "fair draft": 1.5, "poor draft": 5.0}
_VOCAB, _SEQUENCES, _PASSES = 1024, 8, 96

Table = Float[Array, "vocab vocab"]


def simulate(policies: Sequence[str], temperature: float, seed: int) -> Iterator[Pair]:
    rng = np.random.default_rng(seed % 2**64)
    target = rng.gumbel(size=(_VOCAB, _VOCAB)) * rng.uniform(1.3, 3.5, size=(_VOCAB, 1))
    noise, starts = rng.normal(size=target.shape), rng.integers(_VOCAB, size=_SEQUENCES, dtype=np.int32)
    for text in policies:
        nodes = (policy := Policy.parse(text)).most_nodes(1)
        costs = Costs.assumed(bucket(nodes + 1, TREE_SIZES))
        for category, disturbance in DISTURBANCES.items():
            tables = [
                jnp.float32(each / (temperature or 1)) for each in (target, target + disturbance * noise)
            ]
            paces, roots = [Pace(policy, True) for _ in starts], starts
            rounds, spent = [list[Round]() for _ in starts], np.zeros(len(starts))
            for key in jax.random.split(jax.random.key(seed % 2**31), _PASSES):
                shapes = [pace.shape(costs, 0 if pace.resting else nodes) for pace in paces]
                shape = jax.tree.map(lambda *row: np.stack(row), *shapes)
                drafts, verdict = jax.device_get(_pass(*tables, roots, shape, key, temperature > 0))
                for row, pace in enumerate(paces):
                    seen = Round.of(
                        drafts, row, [token for token in verdict.tokens[row].tolist() if token >= 0]
                    )
                    spent[row] += seen.cost(costs, not pace.resting)
                    pace.observe([seen], costs)
                    rounds[row].append(seen)
                roots = np.array([each[-1].emitted[-1] for each in rounds], np.int32)
            for row, own in enumerate(rounds):
                count = sum(len(each.emitted) for each in own)
                yield Pair(str(row + 1), category, text, own, count, float(spent[row]), count, float(count))


@partial(jax.jit, static_argnames="sampled")
def _pass(
    target: Table, draft: Table, roots: Int[Array, " batch"], shape: Shape, key: PRNGKeyArray, sampled: bool
) -> tuple[Draft, Verdict]:
    def offer(key: PRNGKeyArray, tree: Tree, frontier: Frontier) -> tuple[Offers, PRNGKeyArray]:
        key, own = jax.random.split(key)
        odds = draft[pick(tree.tokens, frontier).ravel()]
        scores = odds + jax.random.gumbel(own, odds.shape) if sampled else odds
        offers, _ = offers_from(scores, odds, jnp.full(len(odds), sampled), MAX_WIDTH)
        return jax.tree.map(lambda a: a.reshape(*frontier.shape, *a.shape[1:]), offers), key

    grown, key = grow(roots, shape, offer, lambda key, *_: key, key)
    tree = grown.tree
    if sampled:
        return grown, verify_sampled(tree, target[tree.tokens], key, draft[tree.tokens])
    return grown, verify_greedy(tree, target[tree.tokens])
