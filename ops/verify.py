"""Decides how much of a draft tree to keep. Node 0 is the root: a token that is certain, and has been run.

Every way of verifying is one descent: draw a token at a node, and go on from the child that holds it.
They differ in the draw, and each draw has exactly the target's distribution. Logits that hold a NaN or
plus infinity give no token, and so end it.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxir.ops.sampling import best
from jaxir.ops.tree import Tree, pick

Carry = TypeVar("Carry")
Lanes = Int[Array, " batch"]
Probabilities = Float[Array, "batch vocab"]
TreeLogits = Float[Array, "batch nodes vocab"]


class Verdict(NamedTuple):
    tokens: Int[Array, "batch nodes"]
    """The accepted tokens and one more, then -1."""
    last: Lanes
    """The deepest accepted node, to commit; -1 for an empty tree."""


def descend(
    tree: Tree, draw: Callable[[Carry, Lanes], tuple[Lanes, Bool[Array, " batch"], Carry]], carry: Carry
) -> tuple[Verdict, Carry]:
    """`draw(carry, node)` gives the token after each node, whether more may follow, and the next carry.

    A sequence that has stopped has the node -1, and what is drawn for it is ignored.
    """

    def body(loop: tuple[Array, Lanes, Verdict, Carry]) -> tuple[Array, Lanes, Verdict, Carry]:
        depth, node, verdict, carry = loop
        token, more, carry = draw(carry, node)
        tokens = verdict.tokens.at[:, depth].set(jnp.where(node >= 0, token, -1))
        holds = _children(tree, node) & (tree.tokens == token[:, None]) & more[:, None]
        child = jnp.where(holds.any(1), holds.argmax(1), -1)
        return depth + 1, child, Verdict(tokens, jnp.maximum(verdict.last, child)), carry

    root = jnp.where(tree.count > 0, 0, -1).astype(jnp.int32)
    start = (jnp.int32(0), root, Verdict(jnp.full_like(tree.tokens, -1), root), carry)
    return jax.lax.while_loop(lambda loop: (loop[1] >= 0).any(), body, start)[2:]


def verify_greedy(tree: Tree, logits: TreeLogits) -> Verdict:
    def draw(_: None, node: Lanes) -> tuple[Lanes, Bool[Array, " batch"], None]:
        row = pick(logits, node)
        return _if_finite(row, best(row)), node >= 0, None

    return descend(tree, draw, None)[0]


def verify_sampled(
    tree: Tree, logits: TreeLogits, key: PRNGKeyArray, draft_logits: TreeLogits | None = None
) -> Verdict:
    """Tokens with exactly the distribution of `logits`.

    With `draft_logits`, each node's children must have been drawn from them in order, without
    replacement, and their number chosen without regard to the draws. Otherwise they may be any tokens.
    """

    def draw(key: PRNGKeyArray, node: Lanes) -> tuple[Lanes, Bool[Array, " batch"], PRNGKeyArray]:
        key, own = jax.random.split(key)
        draft = None if draft_logits is None else jax.nn.softmax(pick(draft_logits, node))
        row = pick(logits, node)
        odds = given_siblings(jax.nn.softmax(row), draft, siblings(tree, node))
        return _if_finite(row, jax.random.categorical(own, jnp.log(odds))), node >= 0, key

    return descend(tree, draw, key)[0]


def siblings(tree: Tree, node: Lanes) -> Int[Array, "batch nodes"]:
    """The tokens of each node's children, in order, then -1."""
    children = _children(tree, node)
    rank = jnp.where(children, jnp.cumsum(children, 1, dtype=jnp.int32) - 1, -1)
    return jnp.where(rank[:, None] == jnp.arange(rank.shape[1])[None, :, None], tree.tokens[:, None], -1).max(
        2
    )


def given_siblings(
    target: Probabilities, draft: Probabilities | None, tokens: Int[Array, "batch n"]
) -> Probabilities:
    """The next token's distribution given the siblings. Over their own draw, it averages to `target`.

    Each in turn is accepted with the probability min(1, p / q). If it is not, p becomes the residual
    max(p - q, 0), and q loses the token. For siblings that were not drawn, q is all on the token.
    """

    def try_sibling(rank: Int[Array, ""], carry: tuple[Array, ...]) -> tuple[Array, ...]:
        p, q, unsettled, settled = carry
        is_it = jnp.arange(p.shape[1])[None] == tokens[:, rank, None]
        q = is_it.astype(jnp.float32) if draft is None else q
        own_p, own_q = (jnp.where(is_it, each, 0).sum(1, keepdims=True) for each in (p, q))
        accepted = unsettled * jnp.where(own_q > 0, jnp.minimum(own_p / own_q, 1), 0)
        residual = jnp.where(own_q > 0, jnp.maximum(p - q, 0), p)
        return (
            _normalised(residual, p),
            _normalised(jnp.where(is_it, 0, q), q),
            unsettled - accepted,
            settled + jnp.where(is_it, accepted, 0),
        )

    start = (target, target if draft is None else draft, jnp.ones_like(target[:, :1]), jnp.zeros_like(target))
    p, _, unsettled, settled = jax.lax.fori_loop(0, (tokens >= 0).sum(1).max(), try_sibling, start)
    return settled + unsettled * p


def _if_finite(logits: Float[Array, "batch vocab"], tokens: Lanes) -> Lanes:
    """A caller may have masked some logits with minus infinity."""
    return jnp.where((logits < jnp.inf).all(1) & (logits > -jnp.inf).any(1), tokens, -1)


def _children(tree: Tree, node: Lanes) -> Bool[Array, "batch nodes"]:
    return tree.used & (tree.parents == node[:, None]) & (node >= 0)[:, None]


def _normalised(odds: Probabilities, otherwise: Probabilities) -> Probabilities:
    total = odds.sum(1, keepdims=True)
    return jnp.where(total > 0, odds / total, otherwise)
