"""The runner's hold on one model's slots: it makes them, and applies the cache's changes to them."""

from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxir.engine import operands
from jaxir.engine.cache.manager import CacheSize
from jaxir.engine.cache.sequence import Changes, Checkpoint
from jaxir.engine.device import slots as programs
from jaxir.engine.device.slots import SequenceState, Slots
from jaxir.engine.device.zeros import zeros_like
from jaxir.ops.cache import Pool
from jaxir.ops.mesh import padded_count, put, replicated_on, to_host
from jaxir.trace.model import Model
from jaxir.trace.sharding import saved_placements


class Store:
    def __init__(self, model: Model, size: CacheSize, count: int) -> None:
        self.model, self.size, self.count = model, size, padded_count(count, size.shares)
        self._mesh = model.backend.mesh
        self.clear()

    @cached_property
    def slots(self) -> Slots:
        """A slot's first rows are loaded before they are read, so all may start as zeros."""
        shapes = jax.eval_shape(
            partial(Slots.empty, count=self.count, ctx=self.size.ctx, pages=dict(self.size.pages)), self.model
        )
        if self._mesh:
            return zeros_like(shapes, shapes.placements(self._mesh))
        # A stored program commits its results to their device, which would make the others compile again.
        return jax.device_put(
            zeros_like(shapes, None), jax.tree.leaves(self.model)[0].sharding, may_alias=True
        )

    @cached_property
    def initial_state(self) -> SequenceState:
        return programs.initial_state(self.model, self.size.ctx)

    def clear(self) -> None:
        """The slots are made again when next needed, by when the old ones are gone."""
        self.__dict__.pop("slots", None)
        self._adapters = np.zeros(self.count, np.int32)

    def replace(self, model: Model) -> None:
        """The slots stay, unless they must gain a place for adapters."""
        if bool(model.adapters) != bool(self.model.adapters):
            self.clear()
        self.model = model
        self.__dict__.pop("initial_state", None)

    def apply(self, changes: Changes) -> None:
        for slot, checkpoint in changes.saves:
            checkpoint.state = programs.read_state(self.slots.states, np.int32(slot), self._mesh)
        for slot, loaded in changes.loads.items():
            state = loaded.state if loaded else self.initial_state
            states = programs.write_state(self.slots.states, np.int32(slot), state, self._mesh)
            self.slots = self.slots._replace(states=states)
        if changes.adapters and self.model.adapters:
            self._adapters[list(changes.adapters)] = list(changes.adapters.values())
            adapters = put(self._adapters.copy(), replicated_on(self._mesh))
            self.slots = self.slots._replace(adapters=adapters)
        for pool, source, target in changes.copies:
            self.slots.pools[pool] = programs.copy_page(
                self.slots.pools[pool], np.int32(source), np.int32(target), self._mesh
            )
        for ids, tables in operands.edits(changes, self.count):
            self.slots = programs.edit(self.slots, ids, tables, self._mesh)

    def read_page(self, pool: str, page: int) -> Pool:
        return to_host(programs.read_page(self.slots.pools[pool], np.int32(page), self._mesh), self._mesh)

    def write_page(self, pool: str, page: int, contents: Pool) -> None:
        self.slots.pools[pool] = programs.write_page(
            self.slots.pools[pool], np.int32(page), contents, self._mesh
        )

    def state(self, checkpoint: Checkpoint | None) -> SequenceState:
        if not self.model.plan.has_state:
            return SequenceState({}, None)
        state = checkpoint.state if checkpoint else self.initial_state
        return to_host(state, self._mesh) if self._mesh else state

    def checkpoint(self, state: SequenceState) -> Checkpoint:
        if not self._mesh:
            return Checkpoint(jax.device_put(state))
        return Checkpoint(jax.tree.map(put, state, saved_placements(state, self._mesh)))

    def preserving(self, slots: Iterable[int]) -> tuple[Changes, Changes]:
        """The changes that save these slots' states, and those that bring them back."""
        kept: dict[int, Any] = {slot: Checkpoint() for slot in slots if self.model.plan.has_state}
        return Changes(saves=list(kept.items())), Changes(loads=kept)

    def warm(self) -> None:
        """Compile its programs, and change nothing."""
        for changes in (*self.preserving([0]), Changes(ids={-1: (0, [0])})):
            self.apply(changes)
        for pool in self.size.pages:
            self.write_page(pool, 0, self.read_page(pool, 0))
            self.slots.pools[pool] = programs.copy_page(
                self.slots.pools[pool], np.int32(0), np.int32(0), self._mesh
            )
