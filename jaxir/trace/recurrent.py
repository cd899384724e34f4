"""The rules for the recurrent ops, and the state that they start from."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int

from jaxir.ir import Assignment, Recurrence, parse_recurrence
from jaxir.ops import recurrent as ops
from jaxir.ops.backend import Backend
from jaxir.ops.convolution import convolve
from jaxir.ops.delta_rule import Terms, delta_rule
from jaxir.ops.mesh import DATA, along, own_index
from jaxir.ops.packed import Index
from jaxir.ops.recurrent import Row, Tensors, Update
from jaxir.ops.rowwise import rowwise
from jaxir.trace.delta_rule import DeltaRule, as_delta_rule
from jaxir.trace.expressions import evaluate_assignment
from jaxir.trace.frame import Frame, Rule, Value
from jaxir.trace.model import Model
from jaxir.trace.plan import Step
from jaxir.trace.state import Recurrent


def recur(frame: Frame, step: Step, *inputs: Value) -> Value:
    name, index = step.places["state"]
    if name not in frame.state.recurrent:  # whole sequences, which keep nothing
        out = _method(frame.model.backend, step)(frame, step, _initial_layer(frame, step), 0, inputs)[1]
        return out.reshape(len(inputs[0]), -1)
    operands = frame, step, frame.state.recurrent[name], frame.number(index), inputs
    stored, out = _where_stored(*operands)
    frame.state = replace(frame.state, recurrent=frame.state.recurrent | {name: stored})
    return out.reshape(len(inputs[0]), -1)


def _where_stored(
    frame: Frame, step: Step, stored: Tensors, layer: Index, inputs: Sequence[Value]
) -> tuple[Tensors, Array]:
    """Where a mesh's data axis divides the slots, each device runs the rows of its own."""
    model, count = frame.model, len(next(iter(stored.values())))
    method, mesh = _method(model.backend, step), model.backend.mesh
    if not mesh or not along(mesh, DATA, count):
        return method(frame, step, stored, layer, inputs)

    def local(stored: Tensors, shared: Any) -> tuple[Tensors, Array]:
        layer, inputs, arrays, rows, choice, iteration = shared
        slot = own_index(rows.slot, count // mesh.shape[DATA])
        mine = (slot >= 0).repeat(rows.positions.shape[1])
        own = replace(model, arrays=arrays, backend=replace(model.backend, mesh=None))
        inner = replace(frame, model=own, choice=jnp.where(mine, choice, -1), iteration=iteration)
        inner.rows, inner.wanted = rows._replace(slot=jnp.maximum(slot, 0)), frame.wanted
        stored, out = method(inner, step, stored, layer, inputs)
        return stored, jax.lax.psum(jnp.where(mine[:, None], out.reshape(len(mine), -1), 0), DATA)

    specs = PartitionSpec(DATA), PartitionSpec()
    run = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
    return run(
        stored, (jnp.int32(layer), inputs, model.arrays, frame.rows, frame.choice, jnp.int32(frame.iteration))
    )


def has_kernel(backend: Backend, step: Step) -> bool:
    return _method(backend, step) is not _by_rows


def _method(backend: Backend, step: Step) -> Callable[..., tuple[Tensors, Array]]:
    """A kernel, where one fits."""
    node, kernels = step.node, backend.kernels
    if kernels.convolution and node.op == "conv1d_causal":
        return _by_convolution
    if kernels.delta_rule and node.op == "recurrence" and (rule := as_delta_rule(parse_recurrence(node))):
        return partial(_by_delta_rule, rule)
    return _by_rows


def _by_rows(
    frame: Frame, step: Step, stored: Tensors, layer: Index, inputs: Sequence[Value]
) -> tuple[Tensors, Array]:
    """Each slot that has rows lends its state to the first of its groups."""
    slot, live = frame.rows.slot, frame.live.reshape(frame.rows.positions.shape)
    group, used = jnp.arange(len(slot), dtype=jnp.int32), live.any(1)
    first = jnp.where(used, ((slot[:, None] == slot[None]) & used[None]).argmax(1), group)
    states, out = ops.recur(
        _update(frame, step),
        {tensor: array[slot, layer] for tensor, array in stored.items()},
        tuple(x.reshape(*live.shape, -1) for x in inputs),
        first,
        live,
        frame.model.backend,
    )
    back = jnp.where(used & (first == group), slot, -1)
    return {
        tensor: array.at[back, layer].set(states[tensor], mode="drop", wrap_negative_indices=False)
        for tensor, array in stored.items()
    }, out


def _by_convolution(
    frame: Frame, step: Step, stored: Tensors, layer: Index, inputs: Sequence[Value]
) -> tuple[Tensors, Array]:
    weight, bias = frame.array(step, "weight"), frame.optional(step, "bias")
    updated, y = convolve(
        stored["x"], layer, _sequences(frame), inputs[0], weight, frame.model.backend, _apart(frame)
    )
    return {"x": updated}, y if bias is None else y + bias[None]


def _by_delta_rule(
    rule: DeltaRule, frame: Frame, step: Step, stored: Tensors, layer: Index, inputs: Sequence[Value]
) -> tuple[Tensors, Array]:
    recurrence, weights, backend = parse_recurrence(step.node), _weights(frame, step), frame.model.backend
    [(name, states)] = stored.items()

    def prepare(*rows: Row) -> Tensors:
        return _assign(rule.before, weights | _inputs(recurrence, rows), recurrence)

    def terms(*rows: Row) -> Terms:
        tensors = prepare(*rows)
        found = {term: tensors[name].reshape(-1, width) for term, (name, width) in rule.terms.items()}
        return Terms._make(map(found.get, Terms._fields))

    def finish(recalled: Array, *rows: Row) -> Array:
        tensors = prepare(*rows) | {rule.recalled.name: recalled.reshape(rule.recalled.shape)}
        return _assign(rule.after, tensors, recurrence)[recurrence.readout.target.name]

    prepared = rowwise(terms, frame.live, backend, *inputs)
    updated, out = delta_rule(states, layer, _sequences(frame), prepared, backend, _apart(frame))
    return {name: updated}, rowwise(finish, frame.live, backend, out, *inputs) if rule.after else out


def _sequences(frame: Frame) -> Int[Array, " rows"]:
    return jnp.where(frame.live, frame.rows.slot.repeat(frame.rows.positions.shape[1]), -1)


def _apart(frame: Frame) -> bool:
    """A tree's paths want only the output, and its commit only the state."""
    return frame.wanted is not None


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
        tensors = _assign(recurrence.let, weights | state | _inputs(recurrence, rows), recurrence)
        state = {
            each.target.name: evaluate_assignment(each, tensors, recurrence.sizes)
            for each in recurrence.update
        }
        return state, evaluate_assignment(recurrence.readout, tensors | state, recurrence.sizes).ravel()

    return update


def _inputs(recurrence: Recurrence, rows: Sequence[Row]) -> Tensors:
    return {each.name: row.reshape(each.shape) for each, row in zip(recurrence.inputs, rows, strict=True)}


def _assign(lines: Sequence[Assignment], tensors: Tensors, recurrence: Recurrence) -> Tensors:
    """The tensors, and after them those that the lines assign."""
    for line in lines:
        tensors = tensors | {line.target.name: evaluate_assignment(line, tensors, recurrence.sizes)}
    return tensors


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


def _initial_layer(frame: Frame, step: Step) -> Tensors:
    """The state that this step starts from, as the only layer."""
    shapes = frame.model.plan.recurrent[step.places["state"].name].shapes
    has_init = step.node.op == "recurrence" and step.node["init"]
    values = _initial_values(frame.model, step, jnp.int32(frame.iteration))[1] if has_init else {}
    return {
        name: jnp.full((len(frame.state.length), 1, *shape), values.get(name, 0), jnp.float32)
        for name, shape in shapes.items()
    }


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
