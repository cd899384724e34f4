"""A document's nodes as one application sees them (sections 3.5, 3.7, 3.8, 7.1 and 7.2)."""

import numpy as np

FLOATS = {
    "attn_factor", "den_floor", "eps", "freq_scale", "scale", "shift", "softcap", "theta", "weight_offset",
}  # fmt: skip
NOT_TENSORS = {"in", "out", "state"}


def resolve(node, application=0, layer=0):
    """The node with its per-layer values chosen, its floats rounded to f32 and `{i}` filled in."""
    index = application if node.get("tensor_index") == "application" else layer
    resolved = {}
    for key, value in node.items():
        if isinstance(value, dict) and "per_layer" in value:
            value = value["per_layer"][application]
        if key in FLOATS:
            value = float(np.float32(value))
        resolved[key] = value if key in NOT_TENSORS else _fill(value, index)
    return resolved


def _fill(value, index):
    if isinstance(value, dict):
        return {key: _fill(member, index) for key, member in value.items() if not key.startswith("_")}
    return value.replace("{i}", str(index)) if isinstance(value, str) else value


def stored_layers(document):
    """The stored layer that each application binds."""
    block = document["block"]
    return block["weight_index"]["per_layer"] if "weight_index" in block else list(range(block["repeat"]))


def section(document, name):
    """The nodes of the embed or the head section."""
    return [resolve(node) for node in document[name]["nodes"]]


def applications(document):
    """For each application, the nodes that run in it."""
    blocks = [
        [resolve(node, application, layer) for node in document["block"]["nodes"]]
        for application, layer in enumerate(stored_layers(document))
    ]
    return [[node for node in nodes if node.get("apply", True)] for nodes in blocks]


def written(node):
    """The names of the values that a node writes."""
    return node["out"] if isinstance(node["out"], list) else [node["out"]]


def state_weight(document):
    """The name of the state tokens' embedding, or None."""
    return next((node["state_weight"] for node in document["embed"]["nodes"] if "state_weight" in node), None)
