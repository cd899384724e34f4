"""How a plan's weights and state lie on a mesh. It follows from the ops and from how values flow."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from jaxir.ops.cache import Pool
from jaxir.ops.mesh import DATA, along, placement
from jaxir.ops.mesh_cache import pool_placement
from jaxir.ops.packed import Split
from jaxir.trace.frame import Frame, Rule
from jaxir.trace.plan import Plan, Step
from jaxir.trace.state import Recurrent, State

_BY_ROLE = {
    ("embedding", "weight"): (Split.ROWS,),
    ("mla_attention", "k_b"): (Split.CHOICES,),
    ("mla_attention", "v_b"): (Split.CHOICES,),
    ("moe_ffn", "experts.gate"): (Split.ROWS, Split.CHOICES),
    ("moe_ffn", "experts.up"): (Split.ROWS, Split.CHOICES),
    ("moe_ffn", "experts.down"): (Split.COLUMNS, Split.CHOICES),
    ("experts", "gate.weight"): (Split.ROWS, Split.CHOICES),
    ("experts", "up.weight"): (Split.ROWS, Split.CHOICES),
    ("experts", "down.weight"): (Split.COLUMNS, Split.CHOICES),
}


def preferred_splits(plan: Plan) -> dict[str, tuple[Split, ...]]:
    """For each stack, the ways to divide it along the tensor axis, best first.

    A projection of a whole value is split by rows, which leaves each device some of the features: its
    heads, say. A projection of such a value is split by columns, and one sum makes the result whole.
    """
    splits: dict[str, tuple[Split, ...]] = {}
    divided: set[str] = set()
    for first in [*(step for step, _ in plan.steps()), *plan.head]:
        for step in (first, *first.siblings):
            node, reads_divided = step.node, not divided.isdisjoint(step.node.inputs)
            if node.op == "linear":
                splits.setdefault(
                    step.places["weight"].name, (Split.COLUMNS if reads_divided else Split.ROWS,)
                )
                writes_divided = not reads_divided
            else:
                writes_divided = reads_divided and not _mixes_features(step)
            for role, place in step.places.items():
                if (node.op, role) in _BY_ROLE:
                    splits.setdefault(place.name, _BY_ROLE[node.op, role])
            divided = divided.union(node.outputs) if writes_divided else divided.difference(node.outputs)
    return splits


def _mixes_features(step: Step) -> bool:
    node = step.node
    if node.op in ("rmsnorm", "layernorm", "unit_rms"):  # unless each head is normalised alone
        return not 0 < (node.attributes.get("group") or 0) < step.reads[0].width
    return node.op in ("rms_row", "moe_ffn", "experts")


def pool_placements(pools: Mapping[str, Pool], mesh: Mesh) -> dict[str, Pool]:
    return {name: pool_placement(pool, mesh) for name, pool in pools.items()}


def recurrent_placements(recurrent: Recurrent, mesh: Mesh) -> Recurrent:
    """The data axis divides the slots."""
    return jax.tree.map(lambda array: placement(mesh, along(mesh, DATA, array.shape[0])), recurrent)


def state_placements(state: State, mesh: Mesh) -> State:
    return replace(
        jax.tree.map(lambda _: placement(mesh), state),
        pools=pool_placements(state.pools, mesh),
        recurrent=recurrent_placements(state.recurrent, mesh),
    )


def saved_placements(state: Any, mesh: Mesh) -> Any:
    """For one sequence's state outside its slot: the data axis divides the first dimension that it can."""

    def place(array: Any) -> NamedSharding:
        axes = [along(mesh, DATA, size) for size in array.shape]
        return placement(mesh, *axes[: axes.index(DATA) + 1] if DATA in axes else ())

    return jax.tree.map(place, state)


def keeping_placement(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """The same rules, which on a mesh leave the state where they found it, so that it can be donated
    and the next call finds its program compiled."""
    return {op: partial(_run_placed, rule) for op, rule in rules.items()}


def _run_placed(rule: Rule, frame: Frame, step: Step, *inputs: Any) -> Any:
    mesh, before = frame.model.backend.mesh, frame.state
    if mesh is None:
        return rule(frame, step, *inputs)
    results = rule(frame, step, *inputs)
    if (state := frame.state) is not before:
        frame.state = jax.lax.with_sharding_constraint(state, state_placements(state, mesh))
    return results
