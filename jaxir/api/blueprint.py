"""A model that has been read and planned, but that takes no memory yet."""

import math
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np

from jaxir.convert.checkpoint import Checkpoint
from jaxir.convert.packing import pack_model, stack_bytes
from jaxir.engine import programs
from jaxir.engine.memory import Footprint
from jaxir.engine.runner import Runner
from jaxir.ops.backend import Backend
from jaxir.trace.plan import Plan
from jaxir.trace.sharding import pool_placements
from jaxir.trace.state import empty_pools, page_bytes, recurrent_bytes


@dataclass(frozen=True)
class Blueprint:
    checkpoint: Checkpoint
    plan: Plan
    backend: Backend
    kv_format: str
    widen: frozenset[str] = frozenset()
    """The stacks whose quantised matrices become bf16."""

    def in_bf16(self, tables: bool) -> "Blueprint":
        """Where products round their operands to bf16 anyway, only widening `tables` changes a value."""
        return replace(self, widen=frozenset(self.plan.stacks.keys() - (() if tables else self.plan.tables)))

    def footprint(self) -> Footprint:
        stacks = list(stack_bytes(self.checkpoint.tensors, self.plan, self.backend, self.widen))
        page = whole_page = page_bytes(self.plan, self.kv_format)
        if mesh := self.backend.mesh:
            pools = jax.eval_shape(partial(empty_pools, self.plan, 1, self.kv_format))
            shards = zip(jax.tree.leaves(pools), jax.tree.leaves(pool_placements(pools, mesh)), strict=True)
            page = sum(math.prod(place.shard_shape(a.shape)) * a.dtype.itemsize for a, place in shards)
        return Footprint(self.plan, sum(stacks), page, recurrent_bytes(self.plan), whole_page, max(stacks))

    def build(self, ctx: int, pages: int, states: int) -> Runner:
        """A model with no attention has no use for pages that were counted for its partner."""
        pages = pages if self.plan.pools else 0
        pools = self._empty_pools(pages)  # which the device clears while the weights are read
        model = pack_model(self.checkpoint, self.plan, self.backend, self.kv_format, self.widen)
        return Runner(model, ctx, pages, pools, states)

    def _empty_pools(self, pages: int) -> programs.Pools:
        make = partial(empty_pools, self.plan, pages, self.kv_format)
        if self.backend.name == "cpu":  # which would run a program at once, but copies in the background
            zeros = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), jax.eval_shape(make))
            return jax.device_put(zeros, may_alias=False)
        if not (mesh := self.backend.mesh):
            return programs.empty_pools(self.plan, pages, self.kv_format)
        return jax.jit(make, out_shardings=pool_placements(jax.eval_shape(make), mesh))()
