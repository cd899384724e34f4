"""The rules that tie stateful nodes to their slots (section 6)."""

from collections.abc import Mapping
from typing import Any

from jaxir.ir.errors import RuleError, show
from jaxir.ir.graph import Document, Node, Slot
from jaxir.ir.nodes import Faults, refuse_first
from jaxir.ir.recurrence import parse_recurrence
from jaxir.ir.signatures import OPS


def state_shapes(node: Node) -> Mapping[str, tuple[int, ...]]:
    """The tensors that a recurrent op keeps, for a node whose per-layer attributes are resolved."""
    match node.op:
        case "linear_attention":
            return dict.fromkeys(("num", "den"), (node["heads"], node["head_dim"]))
        case "ssm_scan":
            return {"s": (node["n"],)}
        case "conv1d_causal":
            return {"x": (node["kernel"] - 1, node["channels"])}
        case "selective_scan":
            return {"s": (node["channels"], node["d_state"])}
        case _:
            return {update.target.name: update.target.shape for update in parse_recurrence(node).update}


def check_state(document: Document) -> None:
    state_tokens = any("state_weight" in node.tensors for node in document.embed)
    readers: dict[str, Node] = {}
    for node in document.block:
        if not (kind := OPS[node.op].slot):
            continue
        slot = document.slots.get(node["state"])
        if slot is None or slot.kind != kind:
            raise RuleError("11", node.where, f"state {show(node['state'])} is not a declared {kind} slot")
        first = readers.setdefault(slot.name, node)
        if first is not node and (kind == "kv" or slot["op"] == "recurrence"):
            rule = "17a" if kind == "kv" else "33"
            raise RuleError(rule, node.where, f"state {show(slot.name)} is already read by {first.where}")
        varies = node.varies or slot.varies
        for i in filter(node.runs, range(document.layers if varies else 1)):
            pair = node.at(i), slot.at(i)
            faults = _kv(*pair, state_tokens) if kind == "kv" else _recurrent(*pair)
            refuse_first(faults, node.where, i if varies else None)
        if node.attributes.get("shared"):
            _check_sharing(node, document.layers)
    for slot in document.slots.values():
        if slot.name not in readers:
            raise RuleError("11", slot.where, "no node names this slot in its state")


def cache_kind(node: Node) -> tuple[Any, ...]:
    """What an application of `attention` has in common with the one whose cache it shares."""
    return tuple(node[name] for name in ("state", "kv_heads", "head_dim", "window", "sinks", "mask"))


def _check_sharing(node: Node, layers: int) -> None:
    stored = set()
    for i in filter(node.runs, range(layers)):
        if not (here := node.at(i))["shared"]:
            stored.add(cache_kind(here))
        elif cache_kind(here) not in stored:
            message = (
                "shared needs an earlier application with the same heads and window that stores its keys"
            )
            raise RuleError("12", f"{node.where}, application {i}", message)


def _kv(node: Node, slot: Slot, state_tokens: bool) -> Faults:
    by_turns = node.attributes.get("mask") == "turn_state"
    if by_turns and (slot["window"] or slot["sinks"]):
        yield "15", f'mask "turn_state" needs window and sinks to be 0 in {slot.where}'
    if by_turns and not state_tokens:
        yield "15", 'mask "turn_state" needs an embedding with state_weight'
    if slot["evict"] and not by_turns:
        yield "16", f'mask must be "turn_state", because {slot.where} has evict "turn_state"'
    needed = dict(node.attributes)
    if node.op == "mla_attention":
        needed |= {"kv_heads": 1, "head_dim": node["kv_rank"] + node["qk_rope"]}
    for name in ("kv_heads", "head_dim", "window", "sinks"):
        if slot[name] != needed[name]:
            yield "12", f"it needs a slot with {name} {needed[name]}, but {slot.where} has {slot[name]}"


def _recurrent(node: Node, slot: Slot) -> Faults:
    rule = "33" if node.op == "recurrence" else "13"
    if slot["op"] != node.op:
        yield rule, f"state names {slot.where}, whose op is {slot['op']}"
    needed = state_shapes(node)
    declared = [(tensor["name"], tensor["shape"]) for tensor in slot["tensors"]]
    if sorted(declared) != sorted(needed.items()):
        yield rule, f"it keeps {show(needed)}, but {slot.where} has the tensors {show(declared)}"
    bodies = {init.target.name for init in parse_recurrence(node).init} if node.op == "recurrence" else ()
    for tensor in slot["tensors"]:
        if tensor["init"] != (init := "body" if tensor["name"] in bodies else 0):
            yield rule, f"the init of tensor {show(tensor['name'])} in {slot.where} must be {show(init)}"
