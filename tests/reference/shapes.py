"""The shape and the role of every tensor that a document names.

A document does not state a `linear`'s output width, so widths are unknowns that its readers settle.
"""

import math
import re
from typing import NamedTuple

from tests.reference.nodes import applications, section, written
from tests.reference.recurrent import declared_shape

STATE_TOKENS = 3


class Tensor(NamedTuple):
    role: str
    shape: tuple
    offset: float = 0.0
    """What the op adds to the stored values."""


class Width:
    """An unknown that may turn out to equal a number or another unknown."""

    def __init__(self):
        self.equals = None
        self.multiple_of = 1


def _settled(width):
    while isinstance(width, Width) and width.equals is not None:
        width = width.equals
    return width


def _equate(a, b):
    a, b = _settled(a), _settled(b)
    if a == b:
        return
    if not isinstance(a, Width):
        a, b = b, a
    if not isinstance(a, Width):
        raise ValueError(f"one value has the widths {a} and {b}")
    a.equals = b
    if isinstance(b, Width):
        b.multiple_of = math.lcm(a.multiple_of, b.multiple_of)


def tensors(document):
    """Tensors by name. A width that nothing settles is twice the stream's, or a little more."""
    model, widths, found = document["model"], {"tokens": None, "pos": None}, {}
    for nodes in [section(document, "embed"), *applications(document), section(document, "head")]:
        for node in nodes:
            given = [widths[name] for name in node["in"]]
            wanted, outputs, named = _signature(node, given[0], model)
            for a, b in zip(given, wanted, strict=False):
                _equate(a, b)
            widths.update(zip(written(node), outputs, strict=True))
            for name, tensor in named.items():
                if name is not None:
                    for a, b in zip(found.setdefault(name, tensor).shape, tensor.shape, strict=True):
                        _equate(a, b)
    _equate(widths["logits"], model["vocab"])

    def size(width):
        width = _settled(width)
        if isinstance(width, Width):
            return math.ceil(2 * model["d"] / width.multiple_of) * width.multiple_of
        return width

    return {name: tensor._replace(shape=tuple(map(size, tensor.shape))) for name, tensor in found.items()}


def _signature(node, width, model):
    """The widths that a node reads and writes, and its tensors, given the width of its first input."""
    weight, bias, d = node.get("weight"), node.get("bias"), model["d"]
    match node["op"]:
        case "embedding":
            state = {node.get("state_weight"): Tensor("embedding", (STATE_TOKENS, d))}
            return [], [d], {weight: Tensor("embedding", (model["vocab"], d))} | state
        case "pos_embedding":
            return [], [width], {weight: Tensor("embedding", (model["ctx"], width))}
        case "linear":
            out = Width()
            matrix = {node.get("tied_to", weight): Tensor("matrix", (out, width))}
            return [], [out], matrix | {bias: Tensor("bias", (out,))}
        case "scale" | "layernorm":
            return [], [width], {weight: Tensor("gain", (width,)), bias: Tensor("bias", (width,))}
        case "rmsnorm":
            if isinstance(unknown := _settled(width), Width):
                unknown.multiple_of = math.lcm(unknown.multiple_of, node.get("group", 1))
            gain = Tensor("gain", (node.get("group", width),), node.get("weight_offset", 0.0))
            return [], [width], {weight: gain}
        case "split":
            parts = [size * node.get("groups", 1) for size in node["sizes"]]
            return [sum(parts)], parts, {}
        case "rms_row":
            return [], [1], {}
        case "mul_col":
            return [width, 1], [width], {}
        case "depth_attend":
            return [width] * len(node["in"]), [width], {weight: Tensor("matrix", (width,))}
        case "depth_route":
            return [d], [1], {weight: Tensor("matrix", (node["n_rec"], d))}
        case "moe_ffn":
            return [], [width], _experts(node, width)
        case "rope" | "attention" | "mla_attention":
            return _attention_signature(node)
        case "linear_attention" | "ssm_scan" | "conv1d_causal" | "selective_scan" | "recurrence":
            return _recurrent_signature(node)
        case _:  # Elementwise ops, and lists, which have the width of their entries.
            return [width] * len(node["in"]), [width], {}


def _experts(node, width):
    count, hidden, names = node["n_experts"], Width(), node["experts"]
    return {
        node["router"]: Tensor("matrix", (count, width)),
        node.get("selection_bias"): Tensor("bias", (count,)),
        names["gate"]: Tensor("matrix", (count, hidden, width)),
        names["up"]: Tensor("matrix", (count, hidden, width)),
        names["down"]: Tensor("matrix", (count, width, hidden)),
    }


def _attention_signature(node):
    heads = node["heads"]
    if node["op"] == "mla_attention":
        rank, plain, rotary, value = (node[key] for key in ("kv_rank", "qk_nope", "qk_rope", "v_head_dim"))
        named = {
            node["k_b"]: Tensor("matrix", (heads, rank, plain)),
            node["v_b"]: Tensor("matrix", (heads, value, rank)),
        }
        return [heads * plain, heads * rotary, rank, rotary], [heads * value], named

    size = node["head_dim"]
    q, k = heads * size, node.get("kv_heads", heads) * size
    if node["op"] == "rope":
        factors = node.get("freq_factors")
        names = [factors["short"], factors["long"]] if isinstance(factors, dict) else [factors]
        tensor = Tensor("factors", (node.get("n_rot", size) // 2,))
        return [q, k], [q, k], {name: tensor for name in names if isinstance(name, str)}

    named = {}
    if bias := node.get("position_bias"):
        named[bias["weight"]] = Tensor("table", (max(bias["buckets"]) + 1, heads))
    if relative := node.get("relative_kv"):
        # Vectors may be shared by the heads or not. The distance picks, so that all four forms occur.
        distance = relative["max_distance"]
        named[relative["key"]] = Tensor("table", (distance + 1, q if distance & 1 else size))
        named[relative.get("value")] = Tensor("table", (distance + 1, q if distance & 2 else size))
    return [q, k, k], [q], named


def _recurrent_signature(node):
    match node["op"]:
        case "linear_attention":
            width = node["heads"] * node["head_dim"]
            return [width] * 3, [width], {}
        case "ssm_scan":
            n = node["n"]
            shapes = {"a": (n, n), "b": (n,), "c": (n,), "d": (1,)}
            return [n], [n], {node[key]: Tensor("contraction", shape) for key, shape in shapes.items()}
        case "conv1d_causal":
            channels = node["channels"]
            named = {node["weight"]: Tensor("matrix", (channels, node["kernel"]))}
            return [channels], [channels], named | {node.get("bias"): Tensor("bias", (channels,))}
        case "selective_scan":
            channels, n = node["channels"], node["d_state"]
            named = {node["a"]: Tensor("rate", (channels, n)), node.get("d"): Tensor("gain", (channels,))}
            return [channels, channels, n, n], [channels], named
        case "recurrence":
            texts = [*node["inputs"], node["readout"]]
            *inputs, out = (math.prod(declared_shape(node, text)[1]) for text in texts)
            named = {name: _recurrence_weight(node, text) for text, name in node.get("weights", {}).items()}
            return inputs, [out], named


def _recurrence_weight(node, text):
    """A weight that an update exponentiates is a decay rate. Any other may multiply the state directly."""
    name, shape = declared_shape(node, text)
    exponentiated = any(re.search(rf"exp\([^()]*\b{name}\[", update) for update in node["update"])
    return Tensor("rate" if exponentiated else "contraction", shape)
