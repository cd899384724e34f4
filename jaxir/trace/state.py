"""What a batch of sequences carries from call to call, and the rows that a call adds."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxir.ops.cache import PAGE, Pool
from jaxir.ops.tree import Tree
from jaxir.trace.plan import Plan

Recurrent = dict[str, dict[str, Float[Array, "slots layers ..."]]]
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
    """`length` and `error` are for callers to read. The rest is the core's own.

    What is large lies in slots, one for each sequence. A batch may take only some of them.
    """

    length: Int[Array, " batch"]
    error: Int[Array, " batch"]
    """0, or a sum: 1 for a bad id, 2 for a full context, 4 for a LongRoPE switch, 8 for no legal token,
    16 for a malformed tree, 32 for non-finite logits."""
    tokens: Int[Array, "slots ctx"]
    depths: Int[Array, "slots ctx"] | None
    """Each token's recursion depth, under `depth_route`."""
    table: Int[Array, "page_groups*slots table_width"]
    pools: dict[str, Pool]
    recurrent: Recurrent
    grammar: Int[Array, "batch grammar_state"]
    """Where each sequence is in the grammar that it is being decoded under."""
    tree: Tree | None = None
    """What has been scored, but is not part of the sequence until a path of it is committed."""
    tape: Tape = field(default_factory=dict)
    initial: Recurrent | None = None
    """One empty sequence's recurrent state, for `reset`, unless that is zeros."""
    adapter: Int[Array, " batch"] | None = None
    """Each sequence's among `Model.adapters`, or -1 for none. Without it, all take the first."""
    embedded: Embedded | None = None
    """Set for the length of a call."""
    witness: Float[Array, " batch"] | None = None
    """Beside pools that are not f32: zeros, which have a tangent whenever the pools ought to."""

    slots: Int[Array, " batch"] | None = None
    """Each sequence's, unless the batch takes them all in order."""

    @property
    def slot(self) -> Int[Array, " batch"]:
        return jnp.arange(len(self.length), dtype=jnp.int32) if self.slots is None else self.slots

    def tokens_at(self, positions: Int[Array, "batch *n"]) -> Int[Array, "batch *n"]:
        """A position out of range reads the nearest."""
        slot = self.slot.reshape(-1, *[1] * (positions.ndim - 1))
        return self.tokens.at[slot, positions].get(mode="clip", wrap_negative_indices=False)

    def with_tokens(self, rows: "Rows") -> "State":
        at = jnp.where(rows.positions < 0, self.tokens.shape[1], rows.positions)
        return replace(self, tokens=self.tokens.at[rows.slot[:, None], at].set(rows.tokens, mode="drop"))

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
    slot: Int[Array, " groups"]
    tiles: Int[Array, "tiles width"] | None = None
    """Set for a ragged batch, whose groups are single rows, many to a slot. See `tiles.py`."""
    hidden: Float[Array, "groups*span width"] | None = None
    """What `previous_hidden` gives each row."""


def next_rows(state: State, tokens: Int[Array, "batch span"], lengths: Int[Array, " batch"]) -> Rows:
    """One group for each sequence, which continues it by its first `lengths` tokens."""
    offsets = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
    positions = jnp.where(offsets < lengths[:, None], state.length[:, None] + offsets, -1)
    sequence = jnp.arange(len(tokens), dtype=jnp.int32)
    return Rows(tokens, positions, sequence, state.length + lengths, state.slot)


def table_width(plan: Plan, ctx: int) -> int:
    """With turns, a table has two halves: the state rows in order, then every row by its position."""
    return -(-ctx // PAGE) * (2 if plan.has_turns else 1)


def whole_pages(plan: Plan, ctx: int) -> dict[str, int]:
    """The pages of each pool that fill a sequence's tables."""
    groups = Counter(group.pool for group in plan.page_groups)
    return {pool: count * table_width(plan, ctx) for pool, count in groups.items()}


def empty_pools(plan: Plan, pages: Mapping[str, int], format: str) -> dict[str, Pool]:
    return {name: Pool.empty(*spec, pages[name], format) for name, spec in plan.pools.items()}


def page_bytes(plan: Plan, format: str) -> dict[str, int]:
    """What a page of each pool takes."""
    pools = jax.eval_shape(lambda: empty_pools(plan, dict.fromkeys(plan.pools, 1), format))
    return {name: sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(pools[name])) for name in pools}


def bytes_of(pages: Mapping[str, int], page_bytes: Mapping[str, int]) -> int:
    return sum(count * page_bytes[pool] for pool, count in pages.items())


def recurrent_bytes(plan: Plan) -> int:
    """What one sequence's recurrent state takes."""
    specs = plan.recurrent.values()
    return sum(4 * len(spec.layers) * math.prod(shape) for spec in specs for shape in spec.shapes.values())
