"""What one model keeps on the device between calls, and the small programs that change it in place."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Bool, Float, Int

from jaxir.ops import grammar
from jaxir.ops.cache import Pool
from jaxir.ops.mesh import constrain, placement, read_item, write_item
from jaxir.ops.mesh_cache import pool_placement
from jaxir.trace.model import Model
from jaxir.trace.recurrent import initial_recurrent
from jaxir.trace.sharding import pool_placements, recurrent_placements, saved_placements
from jaxir.trace.state import Embedded, Recurrent, State, empty_pools, table_width

Index = Int[Array, ""]
Edits = Int[Array, "3 edits"]
"""Rows, columns and values. A negative row is padding."""


class SequenceState(NamedTuple):
    """What sequences keep besides their pages."""

    recurrent: Recurrent
    depths: Int[Array, "slots ctx"] | None

    def placements(self, mesh: Mesh) -> "SequenceState":
        whole = jax.tree.map(lambda _: placement(mesh), self)
        return whole._replace(recurrent=recurrent_placements(self.recurrent, mesh))


class Slots(NamedTuple):
    """A running sequence has a slot: a row in each array but the pools. Every program donates them."""

    pools: dict[str, Pool]
    ids: Int[Array, "slots ctx"]
    tables: Int[Array, "page_groups*slots table_width"]
    states: SequenceState
    grammar: Int[Array, "slots grammar_state"]
    paused: Bool[Array, " slots"]
    adapters: Int[Array, " slots"] | None

    @staticmethod
    def empty(model: Model, count: int, ctx: int, pages: dict[str, int]) -> "Slots":
        return Slots(
            pools=empty_pools(model.plan, pages, model.kv_format),
            ids=jnp.zeros((count, ctx), jnp.int32),
            tables=jnp.zeros((len(model.plan.page_groups) * count, table_width(model.plan, ctx)), jnp.int32),
            states=_initial(model, count, ctx),
            grammar=grammar.initial_state(count),
            paused=jnp.zeros(count, bool),
            adapters=jnp.zeros(count, jnp.int32) if model.adapters else None,
        )

    def state(
        self, slots: Int[Array, " batch"], length: Int[Array, " batch"], embedded: Embedded | None = None
    ) -> State:
        """As the step takes them, for a batch of these slots."""
        return State(
            length=length,
            error=jnp.zeros_like(length),
            tokens=self.ids,
            depths=self.states.depths,
            table=self.tables,
            pools=self.pools,
            recurrent=self.states.recurrent,
            grammar=grammar.initial_state(len(length)),
            embedded=embedded,
            slots=slots,
            adapter=None if self.adapters is None else self.adapters[slots],
        )

    def after(self, state: State) -> "Slots":
        return self._replace(
            pools=state.pools, ids=state.tokens, states=SequenceState(state.recurrent, state.depths)
        )

    def placements(self, mesh: Mesh) -> "Slots":
        whole = jax.tree.map(lambda _: placement(mesh), self)
        return whole._replace(pools=pool_placements(self.pools, mesh), states=self.states.placements(mesh))

    def placed(self, mesh: Mesh | None) -> "Slots":
        return jax.lax.with_sharding_constraint(self, self.placements(mesh)) if mesh else self


def everywhere(arrays: Any, mesh: Mesh | None) -> Any:
    """Left to itself, XLA would lay them out on a mesh differently for each program, and so compile again."""
    return constrain(arrays, mesh) if mesh else arrays


def _initial(model: Model, count: int, ctx: int) -> SequenceState:
    depths = jnp.zeros((count, ctx), jnp.int32) if model.plan.routes_depth else None
    return SequenceState(initial_recurrent(model, count), depths)


_in_place = partial(jax.jit, static_argnames="mesh", donate_argnums=0)


@_in_place
def edit(slots: Slots, ids: Edits, tables: Edits, mesh: Mesh | None) -> Slots:
    def apply(array: Array, edits: Edits) -> Array:
        if not array.size:
            return array
        return array.at[edits[0], edits[1]].set(edits[2], mode="drop", wrap_negative_indices=False)

    return slots._replace(ids=apply(slots.ids, ids), tables=apply(slots.tables, tables)).placed(mesh)


@_in_place
def set_bias(
    biases: Float[Array, "rows vocab"], row: Index, bias: Float[Array, " vocab"], mesh: Mesh | None
) -> Array:
    return everywhere(biases.at[row].set(bias), mesh)


@partial(jax.jit, static_argnames="ctx", keep_unused=True)  # which puts the result on the model's mesh
def initial_state(model: Model, ctx: int) -> SequenceState:
    return _saved(_initial(model, 1, ctx), model.backend.mesh)


@partial(jax.jit, static_argnames="mesh")
def read_state(states: SequenceState, slot: Index, mesh: Mesh | None) -> SequenceState:
    def read(array: Array, place: NamedSharding | None = None) -> Array:
        return read_item(array, 0, slot, place)[None]

    return _saved(jax.tree.map(read, states, *[states.placements(mesh)] if mesh else []), mesh)


@_in_place
def write_state(states: SequenceState, slot: Index, state: SequenceState, mesh: Mesh | None) -> SequenceState:
    def write(array: Array, new: Array, place: NamedSharding | None = None) -> Array:
        return write_item(array, 0, slot, new[0], place)

    return jax.tree.map(write, states, state, *[states.placements(mesh)] if mesh else [])


def _saved(state: SequenceState, mesh: Mesh | None) -> SequenceState:
    return jax.lax.with_sharding_constraint(state, saved_placements(state, mesh)) if mesh else state


@partial(jax.jit, static_argnames="mesh")
def read_page(pool: Pool, page: Index, mesh: Mesh | None = None) -> Pool:
    def read(array: Array, place: NamedSharding | None = None) -> Array:
        return read_item(array, 1, page, place) if array.size else array.sum(1, dtype=array.dtype)

    return jax.tree.map(read, pool, *[pool_placement(pool, mesh)] if mesh else [])


@_in_place
def write_page(pool: Pool, page: Index, contents: Pool, mesh: Mesh | None = None) -> Pool:
    def write(array: Array, new: Array, place: NamedSharding | None = None) -> Array:
        return write_item(array, 1, page, new, place) if array.size else everywhere(array, mesh)

    return jax.tree.map(write, pool, contents, *[pool_placement(pool, mesh)] if mesh else [])


@_in_place
def copy_page(pool: Pool, source: Index, target: Index, mesh: Mesh | None = None) -> Pool:
    # Without the barrier, XLA fuses the read into the write, and so copies the whole pool.
    return write_page(pool, target, jax.lax.optimization_barrier(read_page(pool, source, mesh)), mesh)
