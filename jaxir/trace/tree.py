"""Scores a tree of tokens without adding it to the sequence, then commits one path."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxir.ops import tree as trees
from jaxir.ops.tree import Tree
from jaxir.trace.frame import Frame
from jaxir.trace.model import Model
from jaxir.trace.paths import Path, Paths, blank_tape, replay, rows_along
from jaxir.trace.plan import Plan
from jaxir.trace.state import Rows, State
from jaxir.trace.step import RULES, Hidden, run_loops, run_trunk


def _whole_paths(plan: Plan) -> bool:
    """Whether steps depend on each other's state, so that all of the trunk must follow each path."""
    return plan.shares_state or plan.routes_depth


def open_tree(model: Model, state: State, tree: Tree) -> State:
    tape = {} if _whole_paths(model.plan) else blank_tape(model.plan, *tree.tokens.shape)
    return replace(state, tree=tree, tape=tape)


def run_tree(
    model: Model,
    state: State,
    nodes: Int[Array, "batch span"] | None = None,
    fixed: bool = False,
    previous: Float[Array, "batch*span width"] | None = None,
) -> tuple[Hidden, State]:
    """Run all of the open tree, or only `nodes` (-1 for padding), whose ancestors have been run.

    `fixed` runs as many paths as there could be, since reverse differentiation needs a loop of known length.
    `previous` has the final hidden state of each row's parent, for a model that reads it.
    """
    assert state.tree
    paths = Paths.through(state.tree, nodes)
    paths = paths._replace(needed=paths.depth.shape[1]) if fixed else paths
    rows = Rows(
        state.tree.tokens if nodes is None else trees.pick(state.tree.tokens, nodes),
        jnp.where(paths.depth >= 0, state.length[:, None] + paths.depth, -1),
        jnp.arange(len(state.length), dtype=jnp.int32),
        state.length + paths.depth.max(1) + 1,
        state.slot,
        hidden=previous,
    )
    frame = Frame.over(model, state, rows)
    if not _whole_paths(model.plan):
        frame.paths = paths
        return run_loops(frame)

    def along(state: State, path: Path, _: Array) -> tuple[dict[str, Array], State]:
        hidden, state = run_trunk(model, state, rows_along(state, path)._replace(extent=rows.extent))
        return hidden.values, state

    values, state = paths.run(along, state, Hidden.blank(model.plan, rows.tokens.size).values)
    return Hidden(values, frame.choice, frame.extent, frame.adapter), state


def close_tree(model: Model, state: State, ends: Int[Array, " batch"]) -> State:
    """Add the path down to each of `ends` to its sequence, and drop the rest. -1 drops it all."""
    assert state.tree
    path = trees.path_to(state.tree, ends[:, None])[:, 0]
    rows, nothing = rows_along(state, path), jnp.zeros(path.size, bool)
    if _whole_paths(model.plan):
        return run_trunk(model, state, rows)[1].without_tree()

    def keep(number: int, index: int, iteration: Int[Array, ""], state: State) -> State:
        step = model.plan.trunk[number].steps[index]
        frame = replace(Frame.over(model, state, rows), loop=number, iteration=iteration)
        _, after = replay(RULES[step.node.op], frame, step, index, state, path, nothing)
        return replace(state, pools=after.pools, recurrent=after.recurrent)

    for number, index in state.tape:
        state = jax.lax.fori_loop(0, model.plan.trunk[number].count, partial(keep, number, index), state)
    return replace(state.with_tokens(rows), length=rows.extent).without_tree()
