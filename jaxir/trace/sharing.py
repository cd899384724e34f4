"""Attention that reads an earlier layer's cache.

Such a layer is given that layer's keys and values, and stores them there again. In a plain run that
changes nothing. In a tree it is needed, because the cells hold one path at a time.
"""

from collections.abc import Iterator
from dataclasses import replace

from jaxir.ir import Frozen, Node
from jaxir.ir.state import cache_kind


def with_kept_keys(node: Node) -> Iterator[Node]:
    """What runs in place of a node whose per-layer attributes are resolved."""
    kept = [f"{part} of {cache_kind(node)}" for part in ("keys", "values")]
    if node["shared"]:
        yield replace(node, inputs=(node.inputs[0], *kept, *node.inputs[3:]))
        return
    whole = Frozen({"start": 0, "size": node["kv_heads"] * node["head_dim"], "apply": True})
    for name, copy in zip(node.inputs[1:3], kept, strict=True):
        yield Node(f"{node.where}, {name}", whole, "slice", (name,), (copy,), Frozen())
    yield node
