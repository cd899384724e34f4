"""Turns JSON into a `Document`, applying every rule that needs no file and no widths."""

import json
from collections.abc import Mapping
from typing import Any

from jaxir.ir.errors import RuleError, show
from jaxir.ir.fields import OBJECT, Place
from jaxir.ir.flow import check_flow
from jaxir.ir.graph import Document, Frozen, Node, Slot
from jaxir.ir.limits import MAX_LAYERS, MAX_NODES, MAX_UNROLLED, check_limit
from jaxir.ir.nodes import Faults, read_node, read_slot, refuse_first
from jaxir.ir.signatures import OUTLINE, VERSION
from jaxir.ir.source import Source, read_json, without_prose
from jaxir.ir.state import check_state


def parse_document(source: Source) -> Document:
    """Raises `RuleError` for the first rule that is broken, and `JaxirError` past a limit."""
    given = read_json(source)
    outline = _read_outline(without_prose(given))
    model, block = outline["model"], outline["block"]
    layers = block["repeat"]
    document = Document(
        json=given,
        text=json.dumps(given, separators=(",", ":")),
        vocab=model["vocab"],
        width=model["d"],
        layers=layers,
        ctx=model["ctx"],
        embed=_read_nodes(outline, "embed"),
        block=_read_nodes(outline, "block", layers),
        head=_read_nodes(outline, "head"),
        slots=_read_slots(block),
        weight_index=_read_weight_index(block),
        specials=outline["tokenizer"]["specials"],
        _identity=json.dumps(given, sort_keys=True),
    )
    _check_tensor_names(document)
    _check_routing(document)
    check_state(document)
    check_flow(document)
    return document


def _read_outline(raw: Any) -> Mapping[str, Any]:
    place = Place("document")
    if "ir_version" in OBJECT.read(raw, place):  # first, since a later version may differ in anything
        VERSION.read(raw["ir_version"], place.member("ir_version"))
    outline = OUTLINE.read(raw, place)
    repeat, layers = outline["block"]["repeat"], outline["model"]["n_layers"]
    if repeat != layers:
        raise RuleError("3", "document", f"block.repeat is {repeat}, but model.n_layers is {layers}")
    check_limit("block.repeat", repeat, MAX_LAYERS)
    unrolled = repeat * _count_values(outline["block"]["nodes"])
    check_limit("block.repeat times the number of values in block.nodes", unrolled, MAX_UNROLLED)
    return outline


def _count_values(raw: Any) -> int:
    """The strings and numbers that one application sees."""
    if isinstance(raw, dict) and "per_layer" not in raw:
        return sum(map(_count_values, raw.values()))
    return sum(map(_count_values, raw)) if isinstance(raw, list | tuple) else 1


def _read_nodes(outline: Mapping[str, Any], section: str, layers: int | None = None) -> tuple[Node, ...]:
    nodes = outline[section]["nodes"]
    check_limit(f"the length of {section}.nodes", len(nodes), MAX_NODES)
    return tuple(read_node(raw, Place(f"{section}.nodes[{n}]", layers)) for n, raw in enumerate(nodes))


def _read_slots(block: Mapping[str, Any]) -> Frozen[Slot]:
    slots: dict[str, Slot] = {}
    for n, raw in enumerate(block["state"]):
        slot = read_slot(raw, Place(f"block.state[{n}]", block["repeat"]))
        if slots.setdefault(slot.name, slot) is not slot:
            raise RuleError("11", slot.where, f"name {show(slot.name)} is declared twice")
    return Frozen(slots)


def _read_weight_index(block: Mapping[str, Any]) -> tuple[int, ...]:
    if block["weight_index"] is None:
        return tuple(range(block["repeat"]))
    index = block["weight_index"]["per_layer"]
    if len(index) != block["repeat"]:
        raise RuleError(
            "18", "block", f"weight_index has {len(index)} entries, but repeat is {block['repeat']}"
        )
    if unused := set(range(len(set(index)))) - set(index):
        raise RuleError("18", "block", f"weight_index leaves stored layer {min(unused)} unused")
    return index


def _check_tensor_names(document: Document) -> None:
    with_state = [node for node in document.nodes if "state_weight" in node.tensors]
    for node in with_state:
        if node is not with_state[0] or node not in document.embed:
            raise RuleError("17", node.where, "state_weight belongs on one embedding, in the embed section")
        if "{i}" in node["state_weight"]:
            raise RuleError("17", node.where, "state_weight cannot hold {i}")
    for node in document.block:
        refuse_first(_substitutions(node, inside=True, shared=document.has_weight_index), node.where)
    for node in document.embed + document.head:
        refuse_first(_substitutions(node, inside=False, shared=False), node.where)


def _substitutions(node: Node, *, inside: bool, shared: bool) -> Faults:
    if node.attributes.get("tensor_index") and not shared:
        yield "19", "tensor_index has a meaning only in a block with weight_index"
    for role, name in node.tensors.items():
        if name.count("{i}") > (1 if inside else 0):
            yield (
                "17a",
                f"{role} {show(name)} holds {{i}} {'more than once' if inside else 'outside the block'}",
            )


def _check_routing(document: Document) -> None:
    """What `depth_route` asks of the other nodes and of the slots."""
    routers = [node for node in document.block if node.op == "depth_route"]
    if not routers:
        return
    if routers[-1] is not document.block[0]:
        raise RuleError("20", routers[-1].where, "op can only be the first node of the block")
    for node, raw in zip(document.block, document.json["block"]["nodes"], strict=True):
        if "apply" in raw:
            raise RuleError("43", node.where, "apply cannot be combined with depth_route")
        if node.attributes.get("shared"):
            raise RuleError("23", node.where, "shared cannot be combined with depth_route")
        if any(node.at(i).attributes.get("mask") == "turn_state" for i in range(document.layers)):
            raise RuleError("23", node.where, 'mask "turn_state" cannot be combined with depth_route')
    for node in document.nodes:
        if node.op in ("list", "append", "depth_attend"):
            raise RuleError("23", node.where, "op works on lists, which cannot be combined with depth_route")
    caches = [slot for slot in document.slots.values() if slot.kind == "kv"]
    if not caches:
        raise RuleError("21", routers[0].where, "block.state has no kv slot")
    for slot in caches:
        if slot["kv_rows"] != "active":
            raise RuleError("21", slot.where, 'kv_rows must be "active" under depth_route')
