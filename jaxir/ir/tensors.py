"""The rules about the tensors that a document names."""

import math
from collections.abc import Mapping

from jaxir.ir.errors import show
from jaxir.ir.flow import with_sources
from jaxir.ir.graph import Document, Node
from jaxir.ir.nodes import Faults, refuse_first
from jaxir.ir.recurrence import parse_recurrence

Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]
"""Stored shapes by tensor name, in NumPy's order, which is the reverse of GGUF's."""


def check_tensors(document: Document, shapes: Shapes) -> None:
    """Rules 25, 26, 34, 39 to 42 and 44. The other shapes depend on widths, which are the tracer's."""
    for node, application, sources in with_sources(document):
        if not node.tensors or (node.op == "depth_attend" and sources == 1):  # it never reads its query
            continue
        names = document.tensor_names(node, application)
        if (fallback := names.pop("tied_to", None)) and names["weight"] not in shapes:
            names["tied_to"] = fallback
            del names["weight"]
        refuse_first(_faults(node.at(application or 0), names, shapes, document.width), node.where)


def _faults(node: Node, names: Mapping[str, str], shapes: Shapes, width: int) -> Faults:
    for role, name in names.items():
        if name not in shapes:
            yield "25", f"{role} names {show(name)}, which is not a tensor of the file"
    stored = {role: tuple(shapes[name]) for role, name in names.items()}
    for rule, role, expected in _misfits(node, stored, width):
        yield rule, f"{role} {show(names[role])} has the shape {show(stored[role])}, but needs {expected}"


def _misfits(node: Node, stored: Shapes, width: int) -> list[tuple[str, str, str]]:
    """The rule, the role and what it needs, for each tensor of a wrong shape."""
    misfits = []
    for role, shape in stored.items():
        rule, allowed = _allowed(node, role, width)
        if allowed and shape not in allowed:
            misfits.append((rule, role, " or ".join(map(show, dict.fromkeys(allowed)))))
    if table := stored.get("position_bias.weight"):
        rows = max(node["position_bias"]["buckets"]) + 1
        if table[1:] != (node["heads"],) or table[0] < rows:
            misfits.append(("39", "position_bias.weight", f"[{rows} or more, {node['heads']}]"))
    if node.op == "recurrence":
        for weight in parse_recurrence(node).weights:
            if math.prod(stored[role := f"weights.{weight.name}"]) != weight.size:
                misfits.append(("34", role, f"{weight.size} elements"))
    return misfits


def _allowed(node: Node, role: str, width: int) -> tuple[str, list[Shape]]:
    """The rule that fixes a tensor's shape and the shapes that it allows: none where no rule does."""
    match node.op, role.partition(".")[0]:
        case "depth_route", "weight":
            return "26", [(node["n_rec"], width)]
        case "attention", "relative_kv":
            rows = node["relative_kv"]["max_distance"] + 1
            return "40", [(rows, node["head_dim"]), (rows, node["heads"] * node["head_dim"])]
        case "rope", "freq_factors":
            return "41", [(node["n_rot"] // 2,)]
        case "mla_attention", "k_b":
            return "42", [(node["heads"], node["kv_rank"], node["qk_nope"])]
        case "mla_attention", "v_b":
            return "42", [(node["heads"], node["v_head_dim"], node["kv_rank"])]
        case "moe_ffn", "selection_bias":
            return "44", [(node["n_experts"],)]
    return "", []
