"""A model that has been read and planned, but that takes no memory yet."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxir.api.adapters import Adapters
from jaxir.convert.checkpoint import Checkpoint
from jaxir.convert.noise import Noise
from jaxir.convert.packing import pack_model, stack_bytes
from jaxir.engine.memory import Footprint
from jaxir.ops.backend import Backend
from jaxir.ops.mesh_cache import pool_placement
from jaxir.trace.model import Model
from jaxir.trace.plan import Plan
from jaxir.trace.sharding import saved_placements
from jaxir.trace.state import empty_pools, page_bytes, recurrent_bytes

_SAMPLED = 16


@dataclass(frozen=True)
class Blueprint:
    checkpoint: Checkpoint
    plan: Plan
    backend: Backend
    kv_format: str
    widen: frozenset[str] = frozenset()
    """The stacks whose quantised matrices become bf16."""
    adapters: Adapters | None = None
    shared: frozenset[str] = frozenset()
    """The stacks that a draft model takes from its target."""

    def in_bf16(self, tables: bool) -> "Blueprint":
        """Where products round their operands to bf16 anyway, only widening `tables` changes a value."""
        return replace(self, widen=frozenset(self.plan.stacks.keys() - (() if tables else self.plan.tables)))

    def footprint(self) -> Footprint:
        sizes = stack_bytes(self.checkpoint.tensors, self.plan, self.backend, self.widen)
        stacks = [size for name, size in zip(self.plan.stacks, sizes, strict=True) if name not in self.shared]
        page = whole_page = page_bytes(self.plan, self.kv_format)
        state = recurrent_bytes(self.plan)
        if mesh := self.backend.mesh:
            pools = jax.eval_shape(partial(empty_pools, self.plan, dict.fromkeys(page, 1), self.kv_format))
            page = {name: _shard_bytes(pool, pool_placement(pool, mesh)) for name, pool in pools.items()}
            states = [
                jax.ShapeDtypeStruct((len(spec.layers), *shape), np.float32)
                for spec in self.plan.recurrent.values()
                for shape in spec.shapes.values()
            ]
            state = _shard_bytes(states, saved_placements(states, mesh))
        weights = sum(stacks) + (self.adapters.nbytes if self.adapters else 0)
        return Footprint(self.plan, weights, page, state, whole_page, max(stacks))

    def outline(self) -> list[Any]:
        """Enough to tell it from another model: the graph, the tensors' types, and the start of a few."""
        tensors = [
            self.checkpoint.tensors[name] for spec in self.plan.stacks.values() for name in spec.tensors
        ]
        sample = [each for each in tensors[:: -(-len(tensors) // _SAMPLED)] if not isinstance(each, Noise)]
        return [
            self.plan.document.json,
            [(each.shape, each.storage.name) for each in tensors],
            [each.read().flat[:1024].tobytes() for each in sample],
        ]

    def build(self, target: Model | None = None) -> Model:
        shared = {name: target.matrices[name] for name in self.shared} if target else None
        model = pack_model(self.checkpoint, self.plan, self.backend, self.kv_format, self.widen, shared)
        return self.adapters.bank(model) if self.adapters else model


def _shard_bytes(arrays: Any, places: Any) -> int:
    pairs = zip(jax.tree.leaves(arrays), jax.tree.leaves(places), strict=True)
    return sum(math.prod(place.shard_shape(array.shape)) * array.dtype.itemsize for array, place in pairs)
