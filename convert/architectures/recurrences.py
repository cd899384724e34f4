"""Shorthands for `recurrence` nodes and the slots that hold their state."""

from typing import Any

from jaxir import ir
from jaxir.convert.architectures.nodes import Json, node


def recurrence(reads: str, out: str, **fields: Any) -> Json:
    return node("recurrence", reads, out) | fields


def softplus(x: str) -> str:
    """As a sum, for a body. It does not overflow."""
    return f"relu({x}) + log(1 + exp(-abs({x})))"


def slots(block: list[Json]) -> list[Json]:
    """A slot, starting from zeros, for each recurrent node of a block."""
    return [_slot(each) for each in block if each["op"] in ("recurrence", "conv1d_causal")]


def _slot(owner: Json) -> Json:
    shapes = ir.state_shapes(ir.parse_node({name: owner[name] for name in owner if name != "apply"}))
    tensors = [{"name": name, "shape": list(shape), "init": 0} for name, shape in shapes.items()]
    return {
        "name": owner["state"],
        "kind": "recurrent",
        "op": owner["op"],
        "dtype": "f32",
        "tensors": tensors,
    }
