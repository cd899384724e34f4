"""What a batch of sequences carries from call to call, and the rows that a call adds."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxir.ops.cache import PAGE, Pool
from jaxir.ops.tree import Tree
from jaxir.trace.plan import Plan

Recurrent = dict[str, dict[str, Float[Array, "batch layers ..."]]]
Tape = dict[tuple[int, int], tuple[Float[Array, "iterations batch nodes _"], ...]]
"""By loop and step, the inputs that a tree's nodes gave to each step that keeps state."""


class Embedded(NamedTuple):
    """Vectors that take the place of some tokens' embeddings, at the positions from `start` on."""

    vectors: Float[Array, "batch span width"]
    present: Bool[Array, "batch span"]
    start: Int[Array, " batch"]

    def over(self, x: Float[Array, "rows width"], rows: "Rows") -> Float[Array, "rows width"]:
        offsets = rows.positions - self.start[rows.sequence, None]
        at = rows.sequence[:, None], offsets
        present = self.present.at[at].get(mode="fill", fill_value=False, wrap_negative_indices=False)
        return jnp.where(present.reshape(-1, 1), self.vectors[at].reshape(x.shape), x)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class State:
    """`length` and `error` are for callers to read. The rest is the core's own."""

    length: Int[Array, " batch"]
    error: Int[Array, " batch"]
    """0, or a sum: 1 for a bad id, 2 for a full context, 4 for a LongRoPE switch, 8 for no legal token,
    16 for a malformed tree, 32 for non-finite logits."""
    tokens: Int[Array, "batch ctx"]
    depths: Int[Array, "batch ctx"] | None
    """Each token's recursion depth, under `depth_route`."""
    table: Int[Array, "batch table_width"]
    pools: dict[str, Pool]
    recurrent: Recurrent
    grammar: Int[Array, "batch grammar_state"]
    """Where each sequence is in the grammar that it is being decoded under."""
    tree: Tree | None = None
    """What has been scored, but is not part of the sequence until a path of it is committed."""
    tape: Tape = field(default_factory=dict)
    adapter: Int[Array, " batch"] | None = None
    """Each sequence's among `Model.adapters`, or -1 for none. Without it, all take the first."""
    embedded: Embedded | None = None
    """Set for the length of a call."""
    witness: Float[Array, " batch"] | None = None
    """Beside pools that are not f32: zeros, which have a tangent whenever the pools ought to."""

    def with_tokens(self, rows: "Rows") -> "State":
        at = jnp.where(rows.positions < 0, self.tokens.shape[1], rows.positions)
        return replace(self, tokens=self.tokens.at[rows.sequence[:, None], at].set(rows.tokens, mode="drop"))

    def without_tree(self) -> "State":
        return replace(self, tree=None, tape={})


class Rows(NamedTuple):
    """Groups of rows, each from one sequence, in order. A step takes prefill and decode rows alike."""

    tokens: Int[Array, "groups span"]
    positions: Int[Array, "groups span"]
    """Negative for padding."""
    sequence: Int[Array, " groups"]
    extent: Int[Array, " batch"]
    """Each sequence's length once its whole prompt is in, which chooses LongRoPE's factors."""


def next_rows(state: State, tokens: Int[Array, "batch span"], lengths: Int[Array, " batch"]) -> Rows:
    """One group for each sequence, which continues it by its first `lengths` tokens."""
    offsets = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
    positions = jnp.where(offsets < lengths[:, None], state.length[:, None] + offsets, -1)
    return Rows(tokens, positions, jnp.arange(len(tokens), dtype=jnp.int32), state.length + lengths)


def table_width(plan: Plan, ctx: int) -> int:
    """With turns, a table has two halves: the state rows in order, then every row by its position."""
    return -(-ctx // PAGE) * (2 if "turn_state" in plan.masks else 1)


def empty_pools(plan: Plan, pages: int, format: str) -> dict[str, Pool]:
    return {name: Pool.empty(*spec, pages, format) for name, spec in plan.pools.items()}


def page_bytes(plan: Plan, format: str) -> int:
    """What one page takes, over all slots and layers."""
    pools = jax.eval_shape(lambda: empty_pools(plan, 1, format))
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(pools))


def recurrent_bytes(plan: Plan) -> int:
    """What one sequence's recurrent state takes."""
    specs = plan.recurrent.values()
    return sum(4 * len(spec.layers) * math.prod(shape) for spec in specs for shape in spec.shapes.values())
