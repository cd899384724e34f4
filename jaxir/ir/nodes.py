"""Reads one node or slot, and applies the rules that need nothing else."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxir.ir.errors import RuleError, show, suggest
from jaxir.ir.expr import parse_expr
from jaxir.ir.fields import NAME, OBJECT, Field, Place, is_per_layer, list_of, one_of, record
from jaxir.ir.graph import Frozen, Node, PerLayer, Slot
from jaxir.ir.recurrence import parse_recurrence
from jaxir.ir.signatures import APPLY, INFORMATIVE, OPS, SLOTS, SOME, Signature
from jaxir.ir.source import Source, read_json, without_prose

Faults = Iterator[tuple[str, str]]
"""Each is a rule and a message."""


def parse_node(source: Source) -> Node:
    """A node on its own, as in a block of one application. No rule about its neighbours applies."""
    return read_node(without_prose(read_json(source)), Place("node", layers=1))


def read_node(raw: Any, place: Place) -> Node:
    op = OBJECT.read(raw, place).get("op")
    _refuse_per_layer(raw, {"op": NAME}, place)
    if not isinstance(op, str) or op not in OPS:
        problem = f"{show(op)} is unknown{suggest(op, OPS)}" if "op" in raw else "is missing"
        place.member("op").refuse(problem, "4")
    place = place._replace(where=f"{place.where} ({op})")
    fields = _fields(op, OPS[op])
    if place.layers is None:
        _refuse_outside_block(op, raw, place)
    _refuse_per_layer(raw, fields, place)
    members = {"apply": True, **record(fields, unknown="4", missing="8").read(raw, place)}
    inputs, out = members["in"], members["out"]
    attributes = {name: members[name] for name in members if name not in ("op", "in", "out", *INFORMATIVE)}
    if op == "rope":
        attributes["kv_heads"] = attributes["kv_heads"] or attributes["heads"]
        attributes["n_rot"] = attributes["n_rot"] or attributes["head_dim"]
    tensors = Frozen(_tensors(OPS[op], attributes))
    node = Node(place.where, Frozen(attributes), op, inputs, (out,) if isinstance(out, str) else out, tensors)
    _check(node, place.layers)
    return node


def read_slot(raw: Any, place: Place) -> Slot:
    heading = {"name": NAME.under("11"), "kind": one_of(*SLOTS).under("11")}
    _refuse_per_layer(OBJECT.read(raw, place), heading, place)
    name, kind = record(heading).read({key: raw[key] for key in heading if key in raw}, place).values()
    place = place._replace(where=f"{place.where} ({show(name)[1:-1]})")
    if kind == "kv" and "kv_from" in raw:
        place.member("kv_from").refuse("is reserved and has no meaning yet", "22")
    _refuse_per_layer(raw, SLOTS[kind], place)
    attributes = record(SLOTS[kind]).read({key: raw[key] for key in raw if key not in heading}, place)
    return Slot(place.where, attributes, name, kind)


def refuse_first(faults: Faults, where: str, application: int | None = None) -> None:
    """Raise the first fault. Give the application where the fault may be in that one alone."""
    for rule, message in faults:
        raise RuleError(
            rule, where if application is None else f"{where}, application {application}", message
        )


def _fields(op: str, signature: Signature) -> dict[str, Field]:
    out = NAME if signature.writes is None else list_of(NAME)
    routes = op == "depth_route"
    return {
        "op": NAME,
        "in": list_of(NAME).under("1", missing="7"),
        "out": out.under("7", missing="20" if routes else "7"),
        **signature.attributes,
        **({} if routes else {"apply": APPLY}),
    }


def _refuse_per_layer(raw: Mapping[str, Any], fields: Mapping[str, Field], place: Place) -> None:
    for name, field in fields.items():
        if not field.per_layer and is_per_layer(raw.get(name)):
            place.member(name).refuse("is structural, and cannot be given per layer", "6")


def _refuse_outside_block(op: str, raw: Mapping[str, Any], place: Place) -> None:
    if OPS[op].slot:
        place.member("op").refuse("keeps state, which only the block has", "11")
    if op == "depth_route":
        place.member("op").refuse("can only be the first node of the block", "20")
    if "apply" in raw:
        place.member("apply").refuse("has no meaning outside the block", "43")


def _tensors(signature: Signature, attributes: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, field in signature.attributes.items():
        value = attributes[name] if field.names_tensors else None
        if isinstance(value, str):
            yield name, value
        elif isinstance(value, Mapping):
            for key, member in value.items():
                if isinstance(member, str):
                    # A recurrence's keys are declarations, such as "A[h,e]".
                    yield f"{name}.{key.partition('[')[0].strip()}", member


def _check(node: Node, layers: int | None) -> None:
    refuse_first(_arity(node), node.where)
    if "expr" in node.attributes:
        parse_expr(node["expr"], len(node.inputs), node.where)
    elif node.op == "recurrence":
        parse_recurrence(node)
    elif node.op == "depth_route":
        refuse_first(_depth_route(node), node.where)
    elif node.op in _RELATIONS:
        for i in range(layers if layers and node.varies else 1):
            refuse_first(_RELATIONS[node.op](node.at(i)), node.where, i if node.varies else None)


def _arity(node: Node) -> Faults:
    signature = OPS[node.op]
    for key, names, allowed in (
        ("in", node.inputs, range(4, 5) if node.attributes.get("chunk") else signature.reads),
        ("out", node.outputs, signature.writes),
    ):
        if allowed is not None and len(names) not in allowed:
            span = str(allowed[0]) if len(allowed) == 1 else f"{allowed[0]} to {allowed[-1]}"
            yield "7", f"{key} must list {'1 or more' if allowed == SOME else span} values, not {len(names)}"


def _depth_route(node: Node) -> Faults:
    if "{" in node["weight"]:
        yield "20", f"weight {show(node['weight'])} must be written out in full, with no braces"
    if not isinstance(node["step"], PerLayer):
        yield "20", "step must be given per layer"
        return
    steps, count = node["step"].values, node["n_rec"]
    inside = [i for i, step in enumerate(steps) if step != -1]
    run = steps[inside[0] : inside[-1] + 1] if inside else ()
    if not run or len(run) % count or any(step != n * count // len(run) for n, step in enumerate(run)):
        yield "20", f"step must climb from 0 to {count - 1} in equal runs, with -1 only before and after them"


def _split(node: Node) -> Faults:
    if len(node["sizes"]) != len(node.outputs):
        yield "10", f"sizes has {len(node['sizes'])} entries, but out has {len(node.outputs)}"


def _rope(node: Node) -> Faults:
    n_rot, factors = node["n_rot"], node["freq_factors"]
    if n_rot % 2 or n_rot > node["head_dim"]:
        yield "10", f"n_rot must be even and at most head_dim, {node['head_dim']}, but is {n_rot}"
    if isinstance(factors, tuple) and len(factors) != n_rot // 2:
        yield "41", f"freq_factors has {len(factors)} entries, but n_rot / 2 is {n_rot // 2}"


def _attention(node: Node) -> Faults:
    if node["heads"] % node["kv_heads"]:
        yield "10", f"heads, {node['heads']}, is not a multiple of kv_heads, {node['kv_heads']}"
    if node["position_bias"] and node["relative_kv"]:
        yield "40", "relative_kv cannot be combined with position_bias"
    if node["mask"] == "turn_state" and (node["window"] or node["sinks"]):
        yield "15", 'mask "turn_state" needs window and sinks to be 0'
    if node["mask"] == "turn_state" and node["chunk"]:
        yield "15", 'mask "turn_state" cannot be combined with chunk'


def routing_faults(node: Node, experts: int) -> Faults:
    """Those of a node that chooses among so many experts."""
    top_k, groups = node["top_k"], node["groups"]
    if top_k > experts:
        yield "10", f"top_k, {top_k}, is more than the {experts} experts"
    if not groups:
        return
    if experts % groups["n"]:
        yield "10", f"groups.n, {groups['n']}, does not divide the {experts} experts"
    if groups["top"] > groups["n"]:
        yield "10", f"groups.top, {groups['top']}, is more than groups.n, {groups['n']}"
    if (kept := experts // groups["n"] * groups["top"]) < top_k:
        yield "10", f"groups keeps {kept} experts, fewer than top_k, {top_k}"


_RELATIONS: Mapping[str, Callable[[Node], Faults]] = {
    "split": _split,
    "rope": _rope,
    "attention": _attention,
    "moe_ffn": lambda node: routing_faults(node, node["n_experts"]),
}
"""What must hold between the attributes of a node, in every application."""
