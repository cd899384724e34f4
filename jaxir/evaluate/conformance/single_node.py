"""Runs one node by making it the block of a small document, so that it takes the path of any model.

The embed section looks each input up in a table that holds its rows, and the head reads the outputs.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxir import ir
from jaxir.convert.checkpoint import Checkpoint, Tensor
from jaxir.convert.packing import pack_model
from jaxir.ops.backend import XLA, Backend
from jaxir.ops.packed import Planar
from jaxir.trace.forward import init_state
from jaxir.trace.frame import Bank
from jaxir.trace.model import Model
from jaxir.trace.planner import make_plan
from jaxir.trace.state import Recurrent, Rows
from jaxir.trace.step import Values, run_trunk

Json = dict[str, Any]
_OWN = "single node: "  # keeps the names made here apart from the case's


def run(node: Json, inputs: Json, weights: Json, state: Json | None, backend: Backend) -> tuple[Json, Json]:
    """The node's outputs, and its recurrent slot's tensors after the last row."""
    model, rows = _wrap(node, inputs, weights, backend)
    initial = {
        slot: {t: a[None, None] for t, a in given["tensors"].items()} for slot, given in (state or {}).items()
    }
    values, recurrent = jax.jit(_run)(model, rows, initial)
    outputs = {
        name: list(np.asarray(value.entries).swapaxes(0, 1)[: int(value.filled[0])])
        if isinstance(value, Bank)
        else value
        for name in ir.parse_node(node).outputs
        for value in [values[name]]
    }
    return outputs, jax.tree.map(lambda array: array[0, 0], recurrent)


def gradients(node: Json, inputs: Json, weights: Json, out_grad: Float[np.ndarray, "rows width"]) -> Json:
    """The gradient of `sum(out * out_grad)` for each input and weight, by `jax.grad`."""
    model, rows = _wrap(node, inputs, weights, XLA)

    def objective(model: Model) -> Float[Array, ""]:
        values, _ = _run(model, rows, {})
        return (values[node["out"]] * out_grad).sum()

    tangent = jax.jit(jax.grad(objective))(model)
    shapes = {name: array.shape for name, array in (weights | _tables(inputs)).items()}
    grads = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    for name, spec in model.plan.stacks.items():
        if (tensor := spec.tensors[0]) == _OWN:
            continue
        if spec.matrix:
            (part,) = tangent.matrices[name].parts
            assert isinstance(part, Planar)
            grads[tensor] += np.asarray(part.fields["values"])[..., : spec.matrix[2]].reshape(shapes[tensor])
        else:
            grads[tensor] += np.asarray(tangent.arrays[name]).reshape(shapes[tensor])
    return {name.removeprefix(_OWN): grad for name, grad in grads.items()}


def _run(model: Model, rows: Rows, initial: Recurrent) -> tuple[Values, Recurrent]:
    state = init_state(model)
    hidden, state = run_trunk(model, replace(state, recurrent=state.recurrent | initial), rows)
    return hidden.values, state.recurrent


def _tables(inputs: Json) -> dict[str, np.ndarray]:
    """A table for each input tensor and for each entry of an input list."""
    tables = {}
    for name, value in inputs.items():
        if isinstance(value, np.ndarray):
            tables[_OWN + name] = value
        elif name not in ("tokens", "pos"):
            tables |= {f"{_OWN}{name}[{index}]": entry for index, entry in enumerate(value)}
    return tables


def _wrap(json: Json, inputs: Json, weights: Json, backend: Backend) -> tuple[Model, Rows]:
    node, tables = ir.parse_node(json).at(0), _tables(inputs)
    count = len(inputs["tokens"] if "tokens" in inputs else next(iter(tables.values())))
    tokens, positions = (np.array([inputs.get(name, range(count))], np.int32) for name in ("tokens", "pos"))
    ctx = int(positions.max()) + 1
    is_embedding = node.op == "embedding"
    vocab = len(weights[node["weight"].replace("{i}", "0")]) if is_embedding else count

    def look_up(table: str, out: str) -> Json:
        return {"op": "embedding", "in": ["tokens"], "weight": table, "out": out}

    embed = [look_up(_OWN, "x"), look_up(_OWN, _OWN)]
    for name, value in inputs.items():
        if entries := [table for table in tables if table.startswith(f"{_OWN}{name}[")]:
            embed += [
                *(look_up(table, table) for table in entries),
                {"op": "list", "in": entries, "out": name},
            ]
        elif isinstance(value, np.ndarray):
            embed.append(look_up(_OWN + name, name))
    reads = [{"op": "list", "in": [name], "out": f"{_OWN}read"} for name in node.outputs]
    if node.op in ("list", "append"):
        reads = [{"op": "append", "in": [*node.outputs, _OWN + "entry"], "out": f"{_OWN}read"}]
        embed.append(look_up(next(iter(tables)), _OWN + "entry"))
    in_embed = "state_weight" in node.tensors  # which only the embed section may have
    document = {
        "ir_version": 1,
        "family_hint": "single node",
        "model": {"vocab": vocab, "d": vocab, "n_layers": 1, "ctx": ctx, "dtype": "f32"},
        "embed": {"nodes": embed + [json] * in_embed},
        "block": {"repeat": 1, "state": _slots(node, ctx), "nodes": [json] * (not in_embed)},
        "head": {"nodes": [*reads, {"op": "relu", "in": [_OWN], "out": "logits"}]},
    }
    arrays = weights | tables | {_OWN: np.zeros((vocab, vocab))}
    checkpoint = Checkpoint(Path(), {}, {name: Tensor.of(array) for name, array in arrays.items()})
    ir.refuse_extensions(parsed := ir.parse_document(document))
    model = pack_model(checkpoint, make_plan(parsed, checkpoint.shapes), backend, "f32")
    first = jnp.zeros(1, jnp.int32)
    return model, Rows(jnp.asarray(tokens), jnp.asarray(positions), first, extent=first + ctx, slot=first)


def _slots(node: ir.Node, ctx: int) -> list[Json]:
    """The slot that section 11.2 gives a lone node."""
    if "state" not in node.attributes:
        return []
    if node.op in ("attention", "mla_attention"):
        latent = (
            {"kv_heads": 1, "head_dim": node["kv_rank"] + node["qk_rope"]} if node.op != "attention" else {}
        )
        sizes = {
            key: node.attributes.get(key) for key in ("heads", "kv_heads", "head_dim", "window", "sinks")
        }
        return [{"name": node["state"], "kind": "kv", "max_len": ctx, **sizes | latent}]
    bodies = [each.target.name for each in ir.parse_recurrence(node).init] if node.op == "recurrence" else []
    tensors = [
        {"name": name, "shape": list(shape), "init": "body" if name in bodies else 0}
        for name, shape in ir.state_shapes(node).items()
    ]
    return [{"name": node["state"], "kind": "recurrent", "op": node.op, "dtype": "f32", "tensors": tensors}]
