"""How the steps that keep state run over a tree: along one path from root to leaf after another.

To such a step a path is an ordinary run of rows, so a node gets the very bits that plain decoding would
give it, whatever the op. Cells past the sequence's end serve each path in turn, and recurrent state is
left as it was. The steps' inputs are taped, so that a later call can add nodes or commit a path.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxir.ops import tree as trees
from jaxir.trace.frame import Frame, Rule, Value
from jaxir.trace.plan import Plan, Step
from jaxir.trace.state import Rows, State, Tape, next_rows

Path = Int[Array, "batch nodes"]


class Paths(NamedTuple):
    """Paths that between them pass through the rows of one call."""

    nodes: Int[Array, "batch span"] | None
    """Each row's node, or None where the rows are the whole tree."""
    paths: Int[Array, "batch span nodes"]
    needed: Int[Array, ""] | int
    first: Int[Array, "batch span"]
    """The first path through each row, which gives it its result."""
    depth: Int[Array, "batch span"]

    @staticmethod
    def through(tree: trees.Tree, nodes: Int[Array, "batch span"] | None) -> "Paths":
        rows = jnp.where(tree.used, jnp.arange(tree.used.shape[1])[None], -1) if nodes is None else nodes
        is_leaf = (rows >= 0) & ~(
            (trees.pick(tree.parents, rows)[:, None] == rows[..., None]) & (rows >= 0)[:, None]
        ).any(2)
        ranks = jnp.where(is_leaf, jnp.cumsum(is_leaf, 1, dtype=jnp.int32) - 1, -1)
        ends = jnp.where(ranks[:, None] == jnp.arange(rows.shape[1])[None, :, None], rows[:, None], -1).max(2)
        paths = trees.path_to(tree, ends)
        passes = (paths[:, None] == rows[..., None, None]).any(3)
        first = jnp.where(rows >= 0, passes.argmax(2), -1)
        depth = jnp.where(rows >= 0, trees.pick(trees.depths(tree), rows), -1)
        return Paths(nodes, paths, ranks.max() + 1, first, depth)

    def run(
        self, along: Callable[[State, Path, Bool[Array, " rows"]], Any], state: State, blank: Any
    ) -> tuple[Any, State]:
        """`along(state, path, wanted)` gives a result for each place on a path, and the state after it."""
        batch, _, size = self.paths.shape
        place = (jnp.arange(batch)[:, None] * size + jnp.maximum(self.depth, 0)).ravel()

        def body(index: Int[Array, ""], carry: tuple[Any, Any]) -> tuple[Any, Any]:
            results, pools = carry
            here = self.first == index
            wanted = (here[..., None] & (self.depth[..., None] == jnp.arange(size)[None, None])).any(1)
            new, after = along(replace(state, pools=pools), self.paths[:, index], wanted.ravel())

            def merge(new: Array, old: Array) -> Array:
                return jnp.where(here.reshape(-1, *[1] * (old.ndim - 1)), new[place], old)

            return jax.tree.map(merge, new, results), after.pools

        results, pools = jax.lax.fori_loop(0, self.needed, body, (blank, state.pools))
        return results, replace(state, pools=pools)


def blank_tape(plan: Plan, batch: int, size: int) -> Tape:
    return {
        (number, index): tuple(
            jnp.zeros((loop.count, batch, size, kind.width), jnp.float32) for kind in step.reads
        )
        for number, loop in enumerate(plan.trunk)
        for index, step in enumerate(loop.steps)
        if "state" in step.places
    }


def rows_along(state: State, path: Path) -> Rows:
    assert state.tree
    return next_rows(state, trees.pick(state.tree.tokens, path), (path >= 0).sum(1, dtype=jnp.int32))


def replay(
    rule: Rule, frame: Frame, step: Step, index: int, state: State, path: Path, wanted: Bool[Array, " rows"]
) -> tuple[Value, State]:
    """Run a step on the taped inputs of one path."""
    rows, taped = rows_along(state, path), state.tape[frame.loop, index]
    inner = Frame.over(frame.model, state.with_tokens(rows), rows)
    inner.iteration, inner.wanted = frame.iteration, wanted
    inputs = (each[frame.iteration, rows.sequence[:, None], jnp.maximum(path, 0)] for each in taped)
    return rule(inner, step, *(x.reshape(path.size, -1) for x in inputs)), inner.state


def over_paths(rule: Rule, frame: Frame, step: Step, index: int, *inputs: Value) -> Value:
    """Tape the inputs of a loop's step number `index`, and run it for every row."""
    paths, state = frame.paths, frame.state

    def record(taped: Array, x: Value) -> Array:
        x = x.reshape(*paths.depth.shape, -1)
        if paths.nodes is None:
            return taped.at[frame.iteration].set(x)
        where = frame.iteration, frame.rows.sequence[:, None], paths.nodes
        return taped.at[where].set(x, mode="drop", wrap_negative_indices=False)

    key = frame.loop, index
    state = replace(state, tape=state.tape | {key: tuple(map(record, state.tape[key], inputs))})
    blank = jnp.zeros((len(inputs[0]), step.writes[0].width), jnp.float32)
    out, frame.state = paths.run(lambda *on_path: replay(rule, frame, step, index, *on_path), state, blank)
    return out
