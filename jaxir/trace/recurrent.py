"""The rules for the recurrent ops, and the state that they start from."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxir.ir import parse_recurrence
from jaxir.ops import recurrent as ops
from jaxir.ops.recurrent import Row, Tensors, Update
from jaxir.trace.expressions import evaluate_assignment
from jaxir.trace.frame import Frame, Rule, Value
from jaxir.trace.model import Model
from jaxir.trace.plan import Step
from jaxir.trace.state import Recurrent


def recur(frame: Frame, step: Step, *inputs: Value) -> Value:
    name, index = step.places["state"]
    layer, stored, shape = frame.number(index), frame.state.recurrent[name], frame.rows.positions.shape
    states, out = ops.recur(
        _update(frame, step),
        {tensor: array[:, layer] for tensor, array in stored.items()},
        tuple(x.reshape(*shape, -1) for x in inputs),
        frame.rows.sequence,
        frame.live.reshape(shape),
        frame.model.mode,
    )
    stored = {tensor: array.at[:, layer].set(states[tensor]) for tensor, array in stored.items()}
    frame.state = replace(frame.state, recurrent=frame.state.recurrent | {name: stored})
    return out.reshape(len(inputs[0]), -1)


def _update(frame: Frame, step: Step) -> Update:
    node, array, optional = step.node, partial(frame.array, step), partial(frame.optional, step)
    match node.op:
        case "linear_attention":
            return partial(ops.linear_attention, frame.number(node["den_floor"]))
        case "ssm_scan":
            return partial(ops.ssm_scan, array("a"), array("b"), array("c"), array("d"))
        case "conv1d_causal":
            return partial(ops.causal_convolution, array("weight"), optional("bias"))
        case "selective_scan":
            return partial(ops.selective_scan, array("a"), optional("d"), node["dt_softplus"])
    recurrence, weights = parse_recurrence(node), _weights(frame, step)

    def update(state: Tensors, *rows: Row) -> tuple[Tensors, Row]:
        tensors = weights | state
        tensors |= {
            each.name: row.reshape(each.shape) for each, row in zip(recurrence.inputs, rows, strict=True)
        }
        for let in recurrence.let:
            tensors[let.target.name] = evaluate_assignment(let, tensors, recurrence.sizes)
        state = {
            each.target.name: evaluate_assignment(each, tensors, recurrence.sizes)
            for each in recurrence.update
        }
        return state, evaluate_assignment(recurrence.readout, tensors | state, recurrence.sizes).ravel()

    return update


def _weights(frame: Frame, step: Step) -> Tensors:
    declared = parse_recurrence(step.node).weights
    return {each.name: frame.array(step, f"weights.{each.name}").reshape(each.shape) for each in declared}


def initial_recurrent(model: Model, batch: int) -> Recurrent:
    """Zeros, except where a recurrence has an `init` body."""
    initial = {
        name: {
            t: jnp.zeros((batch, len(spec.layers), *shape), jnp.float32) for t, shape in spec.shapes.items()
        }
        for name, spec in model.plan.recurrent.items()
    }
    for step, loop in model.plan.steps():
        if step.node.op == "recurrence" and step.node["init"]:
            layers, values = jax.vmap(partial(_initial_values, model, step))(jnp.arange(loop.count))
            stored = initial[step.places["state"].name]
            stored |= {name: stored[name].at[:, layers].set(value[None]) for name, value in values.items()}
    return initial


def _initial_values(model: Model, step: Step, iteration: Int[Array, ""]) -> tuple[Int[Array, ""], Tensors]:
    no_rows = jnp.zeros(0, jnp.int32)
    frame, recurrence = Frame(model, no_rows, no_rows, iteration=iteration), parse_recurrence(step.node)
    weights = _weights(frame, step)
    values = {
        each.target.name: evaluate_assignment(each, weights, recurrence.sizes) for each in recurrence.init
    }
    return jnp.int32(frame.number(step.places["state"].member)), values


RULES: dict[str, Rule] = dict.fromkeys(
    ("linear_attention", "ssm_scan", "conv1d_causal", "selective_scan", "recurrence"), recur
)
