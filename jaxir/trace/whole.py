"""The step on whole sequences: the same plan and rules, with no state from layer to layer.

A rule that finds no storage in the state makes its own, so a gradient keeps only what passes between layers.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxir.ir import PerLayer
from jaxir.ops.mesh import DATA, along, constrain
from jaxir.trace.forward import init_state
from jaxir.trace.frame import Frame
from jaxir.trace.model import Model
from jaxir.trace.plan import Loop, Step
from jaxir.trace.state import Rows, State, next_rows
from jaxir.trace.step import Hidden, Values, run_steps, starting_value
from jaxir.trace.targets import score

Seen = dict[str, Float[Array, "rows ..."]]


def run_trunk(
    model: Model, tokens: Int[Array, "batch span"], lengths: Int[Array, " batch"]
) -> tuple[Hidden, Seen]:
    """The embed section and the blocks, and what they captured."""
    if mesh := model.backend.mesh:
        tokens = constrain(tokens, mesh, along(mesh, DATA, len(tokens)))
    state = init_state(replace(model, kv_format="f32"), *tokens.shape)
    rows = next_rows(state, tokens, lengths)
    state = state.with_tokens(rows)
    if not model.plan.shares_state:
        return _run_loops(model, replace(state, pools={}, recurrent={}), rows)[1]

    def run(state: State, at: Int[Array, ""]) -> tuple[State, tuple[Hidden, Seen]]:
        """Nodes that share a slot take turns at every token, and so do need a state."""
        group, row = (each[None] for each in jnp.divmod(at, tokens.shape[1]))
        one = Rows(tokens[group, row, None], rows.positions[group, row, None], group, rows.extent, group)
        state, results = _run_loops(model, state, one)
        return state, jax.tree.map(lambda leaf: leaf[0], results)

    return model.backend.scan(run, state, jnp.arange(tokens.size))[1]


def _run_loops(model: Model, state: State, rows: Rows) -> tuple[State, tuple[Hidden, Seen]]:
    frame, seen = Frame.over(model, state, rows), Seen()
    values: Values = {"tokens": rows.tokens.ravel(), "pos": rows.positions.ravel()}
    for loop in model.plan.trunk:
        (carried, frame.state), captured = _run_loop(frame, loop, values)
        values |= carried
        seen |= _named(loop.steps, captured)
    hidden = Hidden({name: values[name] for name in model.plan.hidden}, frame.choice, frame.extent)
    return frame.state, (hidden, seen)


def _run_loop(outer: Frame, loop: Loop, values: Values) -> tuple[tuple[Values, State], list[Array]]:
    """Each capture has an entry for each iteration."""

    def body(
        carry: tuple[Values, State], iteration: Int[Array, ""] | int
    ) -> tuple[tuple[Values, State], list]:
        frame = replace(outer, state=carry[1], iteration=iteration, captured=[])
        written = run_steps(frame, loop.steps, values | carry[0])
        return ({name: written[name] for name in loop.carried}, frame.state), frame.captured

    if loop.count == 1:
        carry, captured = jax.checkpoint(partial(body, iteration=0))(({}, outer.state))
        return carry, [x[None] for x in captured]
    rows = len(outer.choice)
    initial = {name: starting_value(values.get(name), kind, rows) for name, kind in loop.carried.items()}
    return jax.lax.scan(
        jax.checkpoint(body, prevent_cse=False), (initial, outer.state), jnp.arange(loop.count)
    )


def _captures(steps: Sequence[Step]) -> list[str | PerLayer]:
    return [name for step in steps if (name := step.node.attributes.get("capture"))]


def _named(steps: Sequence[Step], captured: Sequence[Array]) -> Seen:
    return {
        name: x[iteration]
        for names, x in zip(_captures(steps), captured, strict=True)
        for iteration, name in enumerate(names.values if isinstance(names, PerLayer) else [names])
    }


def run_head(
    model: Model, hidden: Hidden, shape: tuple[int, ...], targets: Int[Array, "batch span"] | None
) -> tuple[Float[Array, "batch span ..."], Seen]:
    """The logits or the targets' log-probabilities, and what the head captured."""
    steps, frame = model.plan.head, Frame(model, hidden.choice, hidden.extent)
    taps = [index + 1 for index, step in enumerate(steps) if step.node.op == "tap"]
    whole = len(steps) if targets is None else max(taps, default=0)  # a tap needs all the rows at once
    values = run_steps(frame, steps[:whole], hidden.values)
    seen = _named(steps, [x[None] for x in frame.captured])
    if targets is None:
        return values["logits"][:, : model.plan.vocab].reshape(*shape, -1), seen
    return score(model, steps[whole:], hidden._replace(values=values), targets), seen
