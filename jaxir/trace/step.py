"""The one step: rows in, hidden states out. Prefill, decode and scoring are this on different rows."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxir.trace import attention, basic, depth, expressions, extensions, mixtures, recurrent, sharding, taps
from jaxir.trace.frame import Frame
from jaxir.trace.model import Model
from jaxir.trace.paths import over_paths
from jaxir.trace.plan import Kind, Loop, Plan, Step
from jaxir.trace.state import Rows, State
from jaxir.trace.tiles import over_tiles

RULES = basic.RULES | attention.RULES | mixtures.RULES | recurrent.RULES | depth.RULES | extensions.RULES
RULES = sharding.keeping_placement(RULES | taps.RULES)

Values = dict[str, Any]


class Hidden(NamedTuple):
    """All that the head needs. Every leaf has one entry for each row, so rows can be picked out."""

    values: Values
    choice: Int[Array, " rows"]
    extent: Int[Array, " rows"]
    adapter: Int[Array, " rows"] | None = None

    @staticmethod
    def blank(plan: Plan, rows: int) -> "Hidden":
        zeros = jnp.zeros(rows, jnp.int32)
        return Hidden({name: _zeros(kind, rows) for name, kind in plan.hidden.items()}, zeros - 1, zeros)


def run_trunk(model: Model, state: State, rows: Rows) -> tuple[Hidden, State]:
    """Run the embed section and the blocks. The rows must fit the state, and their ids the model."""
    if model.plan.shares_state and (rows.tokens.shape[1] > 1 or rows.tiles is not None):
        return _row_by_row(model, state, rows)
    length = state.length.at[rows.sequence].max(rows.positions.max(1) + 1)
    return run_loops(Frame.over(model, replace(state.with_tokens(rows), length=length), rows))


def run_loops(frame: Frame) -> tuple[Hidden, State]:
    plan = frame.model.plan
    values: Values = {"tokens": frame.rows.tokens.ravel(), "pos": frame.rows.positions.ravel()}
    for number, loop in enumerate(plan.trunk):
        carried, frame.state = _run_loop(replace(frame, loop=number), loop, values)
        values |= carried
    hidden = {name: values[name] for name in plan.hidden}
    return Hidden(hidden, frame.choice, frame.extent, frame.adapter), frame.state


def _row_by_row(model: Model, state: State, rows: Rows) -> tuple[Hidden, State]:
    def run(state: State, row: tuple[Array, ...]) -> tuple[State, Hidden]:
        token, position, sequence, slot = (each.reshape(1, 1) for each in row)
        hidden, state = run_trunk(model, state, Rows(token, position, sequence[0], rows.extent, slot[0]))
        return state, jax.tree.map(lambda leaf: leaf[0], hidden)

    span = rows.tokens.shape[1]
    flat = rows.tokens.ravel(), rows.positions.ravel(), rows.sequence.repeat(span), rows.slot.repeat(span)
    state, hidden = jax.lax.scan(run, state, flat)
    return hidden, state


def run_head(model: Model, hidden: Hidden) -> Float[Array, "rows vocab"]:
    frame = Frame(model, hidden.choice, hidden.extent, adapter=hidden.adapter)
    values = run_steps(frame, model.plan.head, hidden.values)
    return values["logits"][:, : model.plan.vocab]


def run_steps(frame: Frame, steps: Iterable[Step], values: Values) -> Values:
    values, made_by = dict(values), dict[str, str]()
    for index, step in enumerate(steps):
        rule, inputs = RULES[step.node.op], [values[name] for name in step.node.inputs]
        with jax.named_scope(step.node.op):
            if frame.paths and "state" in step.places:
                results = over_paths(rule, frame, step, index, *inputs)
            elif "state" in step.places and frame.rows.tiles is not None and frame.rows.tiles.size:
                results = over_tiles(rule, frame, step, *inputs)
            else:
                results = rule(frame, step, *inputs)
        if step.node.op in ("relu", "expr"):
            products = [values[name] for name in step.node.inputs if made_by.get(name) == "linear"]
            results = expressions.keeping_nan(results, products)
        names = [name for each in (step, *step.siblings) for name in each.node.outputs]
        made_by |= dict.fromkeys(names, step.node.op)
        values |= zip(names, results if isinstance(results, tuple) else (results,), strict=True)
    return values


def _run_loop(outer: Frame, loop: Loop, values: Values) -> tuple[Values, State]:
    def body(carry: tuple[Values, State], iteration: Int[Array, ""] | int) -> tuple[Values, State]:
        frame = replace(outer, state=carry[1], iteration=iteration)
        written = run_steps(frame, loop.steps, values | carry[0])
        return {name: written[name] for name in loop.carried}, frame.state

    if loop.count == 1:
        return body(({}, outer.state), 0)
    rows = len(outer.choice)
    initial = {name: starting_value(values.get(name), kind, rows) for name, kind in loop.carried.items()}
    return jax.lax.fori_loop(0, loop.count, lambda i, carry: body(carry, i), (initial, outer.state))


def _zeros(kind: Kind, rows: int) -> Any:
    return mixtures.empty_bank(rows, kind) if kind.entries else jnp.zeros((rows, kind.width), jnp.float32)


def starting_value(earlier: Any, kind: Kind, rows: int) -> Any:
    """A carried value of another shape, or none, is written before it is read: zeros stand in for it."""
    zeros = _zeros(kind, rows)
    shapes = [[leaf.shape for leaf in jax.tree.leaves(value)] for value in (earlier, zeros)]
    return earlier if shapes[0] == shapes[1] else zeros
