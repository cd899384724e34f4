"""What jaxir accepts beyond the specification. docs/ir.md describes each, and the adapter refuses them."""

from jaxir.ir.errors import show
from jaxir.ir.graph import Document, Node
from jaxir.ir.nodes import Faults, refuse_first
from jaxir.ir.signatures import OPS

ADDED_OPS = ("slice", "concat", "previous_hidden", "unit_rms", "position", "experts")
ADDED_ATTRIBUTES: dict[str, tuple[str, ...]] = {op: ("apply",) for op in OPS if OPS[op].slot}
ADDED_ATTRIBUTES["attention"] += ("sink_logits", "shared", "chunk")


def refuse_extensions(document: Document) -> None:
    """As an engine that knows the specification alone would."""
    written = (raw for section in ("embed", "block", "head") for raw in document.json[section]["nodes"])
    for node, raw in zip(document.nodes, written, strict=True):
        refuse_first(_extensions(node, set(raw)), node.where)


def _extensions(node: Node, keys: set[str]) -> Faults:
    if node.op in ADDED_OPS:
        yield "4", f"op {show(node.op)} is unknown to the specification"
    for name in ADDED_ATTRIBUTES.get(node.op, ()):
        if name in keys:
            yield "4", f"it has the key {show(name)}, which is unknown to the specification"
