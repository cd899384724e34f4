"""The recurrent ops (sections 6.3 to 6.7 and 6.10), each written for one token, which updates its state."""

import numpy as np

from tests.reference.formulas import assignment, declaration


def linear_attention(call, state, *inputs):
    def phi(x):
        return np.where(x > 0, x + 1, np.exp(np.minimum(x, 0)))

    q, k, v = (x.reshape(call["heads"], call["head_dim"]) for x in inputs)
    state["num"] = state["num"] + phi(k) * v
    state["den"] = state["den"] + phi(k)
    return phi(q) * state["num"] / np.maximum(state["den"], call["den_floor"])


def ssm_scan(call, state, u):
    state["s"] = call.tensor("a") @ state["s"] + call.tensor("b") * u
    return call.tensor("c") * state["s"] + call.tensor("d") * u


def conv1d_causal(call, state, x):
    window = np.vstack([state["x"], x])
    state["x"] = window[1:]
    return call.biased((call.tensor("weight").T * window).sum(axis=0))


def selective_scan(call, state, x, dt, b, c):
    if call.get("dt_softplus", True):
        dt = np.where(dt <= 20, np.log1p(np.exp(np.minimum(dt, 20))), dt)
    state["s"] = state["s"] * np.exp(dt[:, None] * call.tensor("a")) + np.outer(x * dt, b)
    y = state["s"] @ c
    return y + call.tensor("d") * x if call.get("d") else y


def recurrence(call, state, *inputs):
    tensors = _weights(call) | _declared(call, zip(call["inputs"], inputs, strict=True))
    for let in call.get("let", []):
        tensors |= _assigned(call, [let], tensors | state)
    state |= _assigned(call, call["update"], tensors | state)
    (out,) = _assigned(call, [call["readout"]], tensors | state).values()
    return out


def declared_shape(node, text):
    """The name and the shape of one of a recurrence's declarations or assignments."""
    name, indices = declaration(text)
    return name, tuple(node["index"][index] for index in indices)


def _declared(call, pairs):
    tensors = {}
    for text, array in pairs:
        name, shape = declared_shape(call, text)
        tensors[name] = array.reshape(shape)
    return tensors


def _weights(call):
    return _declared(call, ((text, call.read(name)) for text, name in call.get("weights", {}).items()))


def _assigned(call, texts, tensors):
    return dict(assignment(text, tensors, call["index"], call.sequence.dtype) for text in texts)


def state_shapes(node):
    match node["op"]:
        case "linear_attention":
            return dict.fromkeys(("num", "den"), (node["heads"], node["head_dim"]))
        case "ssm_scan":
            return {"s": (node["n"],)}
        case "conv1d_causal":
            return {"x": (node["kernel"] - 1, node["channels"])}
        case "selective_scan":
            return {"s": (node["channels"], node["d_state"])}
        case "recurrence":
            return dict(declared_shape(node, text) for text in node["update"])


def initial_state(call):
    zeros = {name: np.zeros(shape, call.sequence.dtype) for name, shape in state_shapes(call.node).items()}
    return zeros | _assigned(call, call.get("init", []), _weights(call))


def _over_rows(step):
    def op(call, *inputs):
        return np.stack([step(call, call.state, *row).ravel() for row in zip(*inputs, strict=True)])

    return op


OPS = {
    step.__name__: _over_rows(step)
    for step in (linear_attention, ssm_scan, conv1d_causal, selective_scan, recurrence)
}
