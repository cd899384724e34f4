"""Trees of tokens as arrays of a fixed size. A chain is the tree of width one."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped


class Tree(NamedTuple):
    """A tree for each sequence. Nodes from `count` on are padding."""

    tokens: Int[Array, "*batch nodes"]
    parents: Int[Array, "*batch nodes"]
    """An earlier node, or -1 for a node that follows the sequence itself."""
    count: Int[Array, "*batch"]  # type: ignore[assignment]

    @property
    def used(self) -> Bool[Array, "batch nodes"]:
        return jnp.arange(self.tokens.shape[1])[None] < self.count[:, None]


def chain(tokens: Int[Array, "batch nodes"], count: Int[Array, " batch"]) -> Tree:
    return Tree(
        tokens, jnp.broadcast_to(jnp.arange(tokens.shape[1], dtype=jnp.int32) - 1, tokens.shape), count
    )


def is_well_formed(tree: Tree) -> Bool[Array, " batch"]:
    earlier = (tree.parents >= -1) & (tree.parents < jnp.arange(tree.parents.shape[1])[None])
    return (earlier | ~tree.used).all(1)


def lineage(tree: Tree) -> Bool[Array, "batch nodes nodes"]:
    """For each node, itself and its ancestors. Padding has none."""
    index = jnp.arange(size := tree.parents.shape[1])[None, None]
    reach = ((index == index.mT) | (index == tree.parents[..., None])) & tree.used[..., None]
    for _ in range((size - 1).bit_length()):
        reach = (reach[..., None] & reach[:, None]).any(2)
    return reach


def depths(tree: Tree) -> Int[Array, "batch nodes"]:
    """The number of each node's ancestors; -1 for padding."""
    return lineage(tree).sum(2, dtype=jnp.int32) - 1


def path_to(tree: Tree, ends: Int[Array, "batch n"]) -> Int[Array, "batch n nodes"]:
    """The nodes from a root down to each of `ends`, then -1. An end of -1 gives an empty path."""
    index = jnp.arange(tree.parents.shape[1], dtype=jnp.int32)[None, None, None]
    on_path = pick(lineage(tree), ends) & (ends >= 0)[..., None]
    at_depth = on_path[:, :, None] & (depths(tree)[:, None, None] == index.mT)
    return jnp.where(at_depth, index, -1).max(3)


def pick(
    values: Shaped[Array, "batch nodes ..."], nodes: Int[Array, "batch ..."]
) -> Shaped[Array, "batch ..."]:
    """Each sequence's values at its own nodes. A node out of range reads the nearest."""
    sequence = jnp.arange(len(values)).reshape(-1, *[1] * (nodes.ndim - 1))
    return values.at[sequence, nodes].get(mode="clip", wrap_negative_indices=False)
