"""Decides whether two documents state the same graph (Appendix D.7)."""

from collections.abc import Container, Mapping
from itertools import count
from typing import Any

from jaxir.ir.errors import show
from jaxir.ir.floats import f32
from jaxir.ir.graph import Document, PerLayer
from jaxir.ir.parse import parse_document
from jaxir.ir.source import without_prose


def normal_form(raw: Mapping[str, Any], tensors: Container[str]) -> dict[str, Any]:
    """JSON that is equal for two documents exactly when rule 38 takes them for one graph."""
    graph = {key: raw[key] for key in ("model", "embed", "block", "head") if key in raw}
    document = parse_document({"ir_version": 1, "family_hint": "", **graph})
    return _rounded(
        {
            "model": without_prose(document.json["model"]),
            "block.weight_index": document.weight_index if document.has_weight_index else None,
            "block.state": [{"kind": slot.kind, **slot.attributes} for slot in document.slots.values()],
            **_nodes(document, tensors),
        }
    )


def first_difference(ours: Any, theirs: Any, path: str = "") -> str | None:
    """Where two JSON values first differ and how, in words; None if they are equal."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        inside = {name: f"{path}.{show(name)[1:-1]}".lstrip(".") for name in ours | theirs}
        for name, place in inside.items():
            if name not in ours or name not in theirs:
                return f"it {'has an extra' if name in ours else 'lacks'} {place}"
        for name, place in inside.items():
            if difference := first_difference(ours[name], theirs[name], place):
                return difference
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for n, (our, their) in enumerate(zip(ours, theirs, strict=True)):
            if difference := first_difference(our, their, f"{path}[{n}]"):
                return difference
    elif ours != theirs or isinstance(ours, bool) != isinstance(theirs, bool):
        return f"{path or 'it'} is {show(ours)}, not {show(theirs)}"
    return None


def _nodes(document: Document, tensors: Container[str]) -> dict[str, Any]:
    """The nodes by their places, with slots named by their order and values by their writes."""
    slots = {name: f"slot{n}" for n, name in enumerate(document.slots)}
    values = {"tokens": "tokens", "pos": "pos"}
    writes = count()
    nodes = {}
    for node in document.nodes:
        form = dict(node.attributes)
        if "state" in form:
            form["state"] = slots[form["state"]]
        if (fallback := form.pop("tied_to", None)) and form["weight"] not in tensors:
            form["weight"] = fallback
        inputs = [values.get(name, f"unwritten {name}") for name in node.inputs]
        values.update((name, f"value {next(writes)}") for name in node.outputs)
        nodes[node.where] = {"in": sorted(inputs) if node.op in ("add", "mul") else inputs, **form}
    return nodes


def _rounded(value: Any) -> Any:
    match value:
        case PerLayer():
            return {"per_layer": _rounded(value.values)}
        case Mapping():
            return {name: _rounded(member) for name, member in value.items()}
        case list() | tuple():
            return [_rounded(item) for item in value]
        case int() if not isinstance(value, bool):
            return int(f32(value))
    return value
