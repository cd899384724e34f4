"""The ops that compute each row on its own (section 5)."""

import math

import numpy as np

from tests.reference.formulas import expression
from tests.reference.functions import erf, relu, rms, sigmoid, silu, softmax


def embedding(call, tokens):
    table = call.tensor("weight")
    if call.get("state_weight"):
        table = np.concatenate([table, call.tensor("state_weight")])
    if tokens.min() < 0 or tokens.max() >= len(table):
        raise ValueError(f"an id lies outside 0 .. {len(table) - 1}")
    return table[tokens]


def linear(call, x):
    weight = call.tensor("weight" if call["weight"] in call.sequence.weights else "tied_to")
    return call.biased(x @ weight.T)


def split(call, x):
    groups = x.reshape(len(x), call.get("groups", 1), sum(call["sizes"]))
    parts = np.split(groups, np.cumsum(call["sizes"])[:-1], axis=-1)
    return tuple(part.reshape(len(x), -1) for part in parts)


def rmsnorm(call, x):
    weight = call.tensor("weight")
    if offset := call.get("weight_offset"):
        weight = (weight + offset).astype(np.float32)
    groups = x.reshape(len(x), -1, call.get("group", x.shape[1]))
    return (groups / rms(groups, call["eps"]) * weight).reshape(x.shape)


def layernorm(call, x):
    centred = x - x.mean(axis=-1, keepdims=True)
    return call.biased(centred / rms(centred, call["eps"]) * call.tensor("weight"))


def gelu(call, x):
    if call["approx"] == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + erf(x / math.sqrt(2)))


def depth_attend(call, listed, *others):
    sources = np.stack([*listed, *others], axis=1)
    if sources.shape[1] == 1:
        return sources[:, 0]
    shares = softmax(sources / rms(sources, call.get("eps", 1e-5)) @ call.tensor("weight"))
    return np.einsum("ts,tsd->td", shares, sources)


def moe_ffn(call, x):
    logits = x @ call.tensor("router").T
    scores = sigmoid(logits) if call.get("scoring") == "sigmoid" else softmax(logits)
    selection = scores + call.tensor("selection_bias") if call.get("selection_bias") else scores
    if groups := call.get("groups"):
        members = selection.reshape(len(x), groups["n"], -1)
        kept = call.sequence.choose(np.sort(members)[..., -2:].sum(axis=-1), groups["top"])
        selection = np.where(kept[..., None], members, -np.inf).reshape(scores.shape)
    gates = scores * call.sequence.choose(selection, call["top_k"])
    if call["gate_norm"] == "renorm":
        gates = gates / gates.sum(axis=-1, keepdims=True)

    gate, up, down = (call.read(call["experts"][part]) for part in ("gate", "up", "down"))
    experts = [(silu(x @ gate[e].T) * (x @ up[e].T)) @ down[e].T for e in range(call["n_experts"])]
    return np.einsum("te,etd->td", gates, experts)


OPS = {
    "add": lambda call, a, b: a + b,
    "affine": lambda call, x: x * call["scale"] + call["shift"],
    "append": lambda call, listed, x: [*listed, x],
    "depth_attend": depth_attend,
    "embedding": embedding,
    "expr": lambda call, *inputs: expression(call["expr"], inputs),
    "gelu": gelu,
    "layernorm": layernorm,
    "linear": linear,
    "list": lambda call, *inputs: list(inputs),
    "moe_ffn": moe_ffn,
    "mul": lambda call, a, b: a * b,
    "mul_col": lambda call, x, column: x * column,
    "pos_embedding": lambda call, x, pos: x + call.tensor("weight")[pos],
    "relu": lambda call, x: relu(x),
    "rms_row": lambda call, x: rms(x, call["eps"]),
    "rmsnorm": rmsnorm,
    "scale": lambda call, x: call.biased(x * call.tensor("weight")),
    "sigmoid": lambda call, x: sigmoid(x),
    "silu": lambda call, x: silu(x),
    "split": split,
    "sub": lambda call, a, b: a - b,
}
