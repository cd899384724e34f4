"""Follows values from the nodes that write them to the nodes that read them (sections 3.5, 3.8, 7.4)."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxir.ir.errors import RuleError, show
from jaxir.ir.graph import Document, Node
from jaxir.ir.nodes import Faults, refuse_first

_GRAPH_INPUTS = ("tokens", "pos")
_READS_INPUT = {
    ("embedding", 0): "tokens",
    ("pos_embedding", 1): "pos",
    ("rope", 2): "pos",
    ("position", 0): "pos",
    ("previous_hidden", 0): "pos",
}
_READS_LIST = (("append", 0), ("depth_attend", 0))


class _Value(NamedTuple):
    writer: Node
    length: int | None
    """None for a tensor."""


def check_flow(document: Document) -> None:
    for node in document.nodes:
        refuse_first(_graph_inputs(node), node.where)
    if not any("x" in node.outputs for node in document.embed):
        raise RuleError("36", "embed", 'no node has "x" as its out')
    results = [node for node in document.head if "logits" in node.outputs]
    if not results:
        raise RuleError("36", "head", 'no node has "logits" as its out')
    if results[-1].op in ("list", "append"):
        raise RuleError("37", results[-1].where, 'out "logits" must be a tensor, not a list')
    for node, application, values in _walk(document):
        refuse_first(_reads(node, values), node.where, application or None)
    if document.block and document.block[0].op == "depth_route":
        _check_step_scope(document)


def with_sources(document: Document) -> Iterator[tuple[Node, int | None, int]]:
    """`Document.unrolled`, with the number of tensors that each node reads, those in lists included."""
    for node, application, values in _walk(document):
        yield node, application, _sources(node, values)


def _walk(document: Document) -> Iterator[tuple[Node, int | None, Mapping[str, _Value]]]:
    """Each run of a node, with the values as they stand before it."""
    values: dict[str, _Value] = {}
    for node, application in document.unrolled():
        yield node, application, values
        length = _sources(node, values) if node.op in ("list", "append") else None
        values.update(dict.fromkeys(node.outputs, _Value(node, length)))


def _sources(node: Node, values: Mapping[str, _Value]) -> int:
    return sum(values[name].length or 1 for name in node.inputs if name not in _GRAPH_INPUTS)


def _graph_inputs(node: Node) -> Faults:
    for n, name in enumerate(node.inputs):
        if (expected := _READS_INPUT.get((node.op, n))) and name != expected:
            yield "17a", f"in[{n}] must be {show(expected)}, not {show(name)}"
        if not expected and name in _GRAPH_INPUTS:
            yield "17a", f"in[{n}] cannot be the graph input {show(name)}"
    for name in node.outputs:
        if name in _GRAPH_INPUTS:
            yield "17a", f"out cannot be the graph input {show(name)}"


def _reads(node: Node, values: Mapping[str, _Value]) -> Faults:
    for n, name in enumerate(node.inputs):
        if name in _GRAPH_INPUTS:
            continue
        if name not in values:
            yield "36", f"in[{n}] is {show(name)}, which no earlier node writes"
        elif values[name].writer.op == "depth_route":
            yield "17a", f"in[{n}] is {show(name)}, the depth report, which no node may read"
        elif (values[name].length is None) == (wants_list := (node.op, n) in _READS_LIST):
            yield "37", f"in[{n}] must be a {'list' if wants_list else 'tensor'}, and {show(name)} is not"


def _check_step_scope(document: Document) -> None:
    """A recursion step starts from `x` and `pos` alone, and only `x` leaves it."""
    local = {"x", "pos"}
    for node in document.block[1:]:
        for name in node.inputs:
            if name not in local:
                rule = "17a" if name == "tokens" else "36"
                raise RuleError(
                    rule, node.where, f"in holds {show(name)}, which depth_route keeps out of a step"
                )
        local.update(node.outputs)
    local -= {"x", "pos"}
    for node in document.head:
        for name in node.inputs:
            if name in local:
                raise RuleError(
                    "36", node.where, f"in holds {show(name)}, which depth_route keeps in the block"
                )
        local.difference_update(node.outputs)
