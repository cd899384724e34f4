"""Builds draft trees: from a guess at what comes next, or level by level from a model's offers."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxir.ops.sampling import Logits
from jaxir.ops.tree import Tree, chain, pick

MAX_WIDTH = 8
LONGEST_MATCH = 16

Carry = TypeVar("Carry")
Frontier = Int[Array, "batch frontier"]


class Shape(NamedTuple):
    """A policy, as data. Prices are in tokens: what the time taken would otherwise have yielded."""

    width: Int[Array, " batch"]
    depth: Int[Array, " batch"]
    nodes: Int[Array, " batch"]
    by_entropy: Bool[Array, " batch"]
    """Give a node no more children than the draft's perplexity there."""
    priced: Bool[Array, " batch"]
    """Add only what is worth its price. Otherwise fill the limits, and save a node for each level."""
    trust: Float[Array, " batch"]
    """What the drafter's own estimates are multiplied by."""
    acceptance: Float[Array, " batch"]
    """The chance that a node has a child that is accepted, before its children are known."""
    node_price: Float[Array, "batch size"]
    branch_price: Float[Array, " batch"]
    """Added for a node that is not its parent's first child."""
    level_price: Float[Array, " batch"]


class Draft(NamedTuple):
    tree: Tree
    chances: Float[Array, "*batch size"]
    """Each node's estimated probability of being accepted. It is 1 for the root, and 0 for padding."""


class Offers(NamedTuple):
    """The children that a model proposes for some nodes, in order."""

    tokens: Int[Array, "*nodes width"]
    chances: Float[Array, "*nodes width"]
    """Of being accepted if the parent is: never rising, and negative where there is no token."""
    perplexity: Float[Array, "*nodes"]


def from_guess(
    root: Int[Array, " batch"], tokens: Int[Array, "batch n"], chances: Float[Array, "batch n"], shape: Shape
) -> Draft:
    """The chain of as much of a guess as is allowed and worth it. A chance of 0 ends the guess."""
    reached = jnp.cumprod(jnp.minimum(chances * shape.trust[:, None], 1), 1)
    allowed = (reached > 0) & (
        jnp.arange(tokens.shape[1])[None] < jnp.minimum(shape.depth, shape.nodes)[:, None]
    )
    profit = jnp.where(shape.priced[:, None], reached - shape.node_price[:, 1:], 1)
    count = 1 + jnp.cumsum(jnp.pad(jnp.where(allowed, profit, -1), ((0, 0), (1, 0))), 1).argmax(1)
    tree = chain(jnp.concatenate([root[:, None], jnp.maximum(tokens, 0)], 1), count)
    return Draft(tree, jnp.where(tree.used, jnp.pad(reached, ((0, 0), (1, 0)), constant_values=1), 0))


def look_up(
    history: Int[Array, "batch ctx"], newest: Int[Array, " batch"], count: int
) -> tuple[Int[Array, "batch count"], Float[Array, "batch count"]]:
    """What followed the latest of the longest earlier matches of the text up to position `newest`."""
    ctx = history.shape[1]
    position, padded = (
        jnp.arange(ctx)[None],
        jnp.pad(history, ((0, 0), (LONGEST_MATCH, 0)), constant_values=-1),
    )
    tail = pick(padded, newest[:, None] + LONGEST_MATCH - jnp.arange(LONGEST_MATCH)[None])
    matching, lengths = position < newest[:, None], jnp.zeros_like(history)
    for back in range(LONGEST_MATCH):
        matching &= padded[:, LONGEST_MATCH - back :][:, :ctx] == tail[:, back, None]
        lengths += matching.astype(jnp.int32)
    length = lengths.max(1, keepdims=True)
    end = jnp.where((lengths == length) & (length > 0), position, -1).max(1, keepdims=True)
    ahead = jnp.arange(count)[None]
    # A match that runs into the present goes on repeating.
    tokens = pick(history, end + 1 + ahead % (newest[:, None] - end))
    matched = (length + ahead).astype(jnp.float32)
    return tokens, jnp.where(length > 0, 1 - 2 / (matched + 1.5), 0)


def offers_from(
    leads: Logits, odds: Logits, sampled: Bool[Array, " batch"], width: int
) -> tuple[Offers, Float[Array, "batch vocab"]]:
    """The best tokens by `leads`: a draft's logits, plus any noise on their scale. Also their distribution.

    A ranked token is accepted if its lead survives the target's other logits. A `sampled` one may not be
    judged by its own draw, so it is judged by `odds`, the log-odds that it was drawn from. The numbers
    are fitted to SmolLM2-135M drafting for 1.7B; a sequence's running trust scales them.
    """
    top, tokens = jax.lax.top_k(leads, width)
    judged = jnp.where(sampled[:, None], odds, leads)
    judged -= judged.max(1, keepdims=True)
    shares = jax.nn.softmax(judged)
    peak, rank = shares.max(1, keepdims=True), jnp.arange(width, dtype=jnp.float32)[None]
    entropy = -jnp.where(shares > 0, shares * judged, 0).sum(1) - jnp.log(peak[:, 0])
    ranked = jnp.where(rank == 0, 0.08 + 0.92 * peak, pick(shares, tokens))
    drawn = jnp.where(rank == 0, 0.2 + 0.78 * peak, (0.8 - 0.78 * peak) * 0.65 * 0.5**rank)
    chances = jnp.where(top > -jnp.inf, jnp.where(sampled[:, None], drawn, ranked), -1)
    return Offers(tokens, chances, jnp.exp(entropy)), shares


def grow(
    root: Int[Array, " batch"],
    shape: Shape,
    offer: Callable[[Carry, Tree, Frontier], tuple[Offers, Carry]],
    prepare: Callable[[Carry, Tree, Frontier], Carry],
    carry: Carry,
) -> tuple[Draft, Carry]:
    """A frontier holds the nodes that get children next, then -1. `prepare` runs all but the first, the root.

    Whether a child is added never depends on its own token, unless `offer` makes its chance do so.
    """
    batch, size = shape.node_price.shape
    shape = shape._replace(depth=jnp.minimum(shape.depth, shape.nodes))

    def add_level(loop: tuple[Array, Draft, Frontier, Carry]) -> tuple[Array, Draft, Frontier, Carry]:
        level, draft, frontier, carry = loop
        offers, carry = offer(carry, draft.tree, frontier)
        grown = _attach(draft, frontier, offers, level, shape)
        frontier = _worth_expanding(grown, draft.tree.count, level, shape)
        carry = when((frontier >= 0).any(), lambda carry: prepare(carry, grown.tree, frontier), carry)
        return level + 1, grown, frontier, carry

    bare = from_guess(root, jnp.zeros((batch, size - 1), jnp.int32), jnp.zeros((batch, size - 1)), shape)
    frontier = jnp.where((jnp.arange(size // 2)[None] == 0) & (shape.depth > 0)[:, None], 0, -1).astype(
        jnp.int32
    )
    _, draft, _, carry = jax.lax.while_loop(
        lambda loop: (loop[2] >= 0).any(), add_level, (jnp.int32(1), bare, frontier, carry)
    )
    return draft, carry


def _attach(draft: Draft, frontier: Frontier, offers: Offers, level: Int[Array, ""], shape: Shape) -> Draft:
    """Add the best offers, best first, which keeps each node's children in order."""
    tree, (batch, size), width = draft.tree, draft.chances.shape, offers.tokens.shape[2]
    rank = jnp.arange(width)[None, None]
    by_entropy = jnp.clip(jnp.rint(offers.perplexity), 1, width).astype(jnp.int32)
    most = jnp.minimum(shape.width[:, None], jnp.where(shape.by_entropy[:, None], by_entropy, width))
    valid = (frontier >= 0)[..., None] & (rank < most[..., None]) & (offers.chances >= 0)
    chances = pick(draft.chances, frontier)[..., None] * jnp.minimum(
        offers.chances * shape.trust[:, None, None], 1
    )
    worth = jnp.where(valid, chances - jnp.where(rank > 0, shape.branch_price[:, None, None], 0), -jnp.inf)
    worth, order = jax.lax.top_k(worth.reshape(batch, -1), size)

    slot = tree.count[:, None] + jnp.arange(size)[None]
    # Leave a slot for each further level, or for each at which the best node's heir is likely worth more.
    heirs = jnp.log(jnp.clip(worth / worth[:, :1], 1e-9, 1)) / jnp.log(shape.acceptance)[:, None]
    heirs = jnp.where(shape.priced[:, None], heirs.astype(jnp.int32), size)
    room = shape.nodes[:, None] - jnp.minimum(heirs, (shape.depth - level)[:, None])
    price = jnp.where(shape.priced[:, None], pick(shape.node_price, slot), -jnp.inf)
    added = jnp.cumprod(((worth > price) & (slot <= room)).astype(jnp.int32), 1).sum(1)
    source = jnp.arange(size)[None] - tree.count[:, None]
    is_new, source = (source >= 0) & (source < added[:, None]), pick(order, source)
    return Draft(
        Tree(
            jnp.where(is_new, pick(offers.tokens.reshape(batch, -1), source), tree.tokens),
            jnp.where(is_new, pick(frontier, source // width), tree.parents),
            tree.count + added,
        ),
        jnp.where(is_new, pick(chances.reshape(batch, -1), source), draft.chances),
    )


def _worth_expanding(
    draft: Draft, first: Int[Array, " batch"], level: Int[Array, ""], shape: Shape
) -> Frontier:
    """Of the nodes from `first` on."""
    count = draft.tree.count[:, None]
    nodes = first[:, None] + jnp.arange(draft.chances.shape[1] // 2, dtype=jnp.int32)[None]
    possible = (nodes < count) & (count <= shape.nodes[:, None]) & (level < shape.depth)[:, None]
    profit = pick(draft.chances, nodes) * shape.acceptance[:, None] - pick(shape.node_price, count)
    profit = jnp.where(possible, jnp.maximum(profit, 0), 0)
    pays = (profit > 0) & (profit.sum(1) > shape.level_price)[:, None]
    return jnp.where(jnp.where(shape.priced[:, None], pays, possible), nodes, -1)


def when(condition: Bool[Array, ""], update: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`update(carry)` if the condition holds. Unlike `cond`, a loop never makes XLA copy what is carried."""
    return jax.lax.while_loop(
        lambda loop: loop[0], lambda loop: (jnp.bool_(False), update(loop[1])), (condition, carry)
    )[1]
