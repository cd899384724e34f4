"""Runs an IR document over a whole sequence in NumPy, from the specification's text (revision 1.6) alone.

It shares no code with jaxir, keeps no cache, and takes the document to be valid.
"""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from tests.reference import attention, recurrent, rowwise
from tests.reference.call import Call, Sequence
from tests.reference.functions import softmax
from tests.reference.nodes import applications, resolve, section, state_weight, written

OPS = rowwise.OPS | attention.OPS | recurrent.OPS
"""Every op but `depth_route`, which steers the block instead of computing a value."""


@dataclass(frozen=True)
class Result:
    logits: np.ndarray
    """[tokens, vocab]"""
    depths: list[int]
    """Each token's recursion depth. Empty without `depth_route`."""
    recurrent: dict[str, list[dict[str, np.ndarray]]]
    """Each recurrent slot's tensors after the last token, per application."""
    margin: float
    """The smallest gap between the scores of a chosen expert, group or depth and of one passed over."""


def run(document, weights, ids, dtype=np.float64):
    ids, model = np.asarray(ids, dtype=int), document["model"]
    if len(ids) > model["ctx"]:
        raise ValueError(f"{len(ids)} ids do not fit a context of {model['ctx']}")
    sequence = Sequence(weights, len(ids), dtype)
    if name := state_weight(document):
        sequence.segment, sequence.is_state = attention.turn_codes(ids, model["vocab"], len(weights[name]))

    blocks = [_bind(nodes, sequence) for nodes in applications(document)]
    logits, depths = np.zeros((0, model["vocab"]), dtype), []
    if len(ids):
        values = {"tokens": ids, "pos": np.arange(len(ids))}
        _run_nodes(_bind(section(document, "embed"), sequence), values)
        if blocks[0] and blocks[0][0]["op"] == "depth_route":
            values["x"], depths = _run_recursion(blocks, values["x"])
        else:
            for calls in blocks:
                _run_application(calls, values)
        _run_nodes(_bind(section(document, "head"), sequence), values)
        logits = values["logits"]

    states = [_states(calls) for calls in blocks]
    slots = {slot: [state[slot] for state in states] for slot in states[0]}
    return Result(logits, depths, slots, sequence.margin)


def run_node(node, inputs, weights, dtype=np.float64):
    """One node alone, as in section 11.2: the values that it writes, and its recurrent slot afterwards."""
    values = {name: v if name in ("tokens", "pos") else _cast(v, dtype) for name, v in inputs.items()}
    values.setdefault("pos", np.arange(len(values[node["in"][0]])))
    calls = _bind([resolve(node)], Sequence(weights, max(values["pos"]) + 1, dtype))
    _run_nodes(calls, values)
    return {name: values[name] for name in written(node)}, _states(calls)


def _bind(nodes, sequence):
    """A call for each node, with each recurrent slot at its initial value."""
    calls, slots = [Call(node, sequence) for node in nodes], {}
    for call in calls:
        if call["op"] in recurrent.OPS:
            call.state = slots.setdefault(call["state"], recurrent.initial_state(call))
    return calls


def _states(calls):
    return {call["state"]: call.state for call in calls if call.state}


def _run_nodes(calls, values):
    for call in calls:
        out = OPS[call["op"]](replace(call, positions=values["pos"]), *(values[name] for name in call["in"]))
        values.update(zip(written(call), out if isinstance(out, tuple) else [out], strict=True))


def _run_application(calls, values):
    """Nodes that share a recurrent slot take turns at each token, the one order in which decode can run."""
    readers = Counter(call["state"] for call in calls if call.state)
    sharing = [i for i, call in enumerate(calls) if readers[call.get("state")] > 1]
    first, end = (sharing[0], sharing[-1] + 1) if sharing else (0, 0)
    _run_nodes(calls[:first], values)
    _run_token_by_token(calls[first:end], values)
    _run_nodes(calls[end:], values)


def _run_token_by_token(calls, values):
    if not calls:
        return
    rows = [_take(values, slice(t, t + 1)) for t in range(len(values["pos"]))]
    seen = [[] for _ in calls]
    for row in rows:
        for call, earlier in zip(calls, seen, strict=True):
            if call["op"] in ("attention", "mla_attention"):
                earlier.append({name: row[name] for name in ("pos", *call["in"])})
                prefix = _join(earlier)
                _run_nodes([call], prefix)
                row[call["out"]] = prefix[call["out"]][-1:]
            else:
                _run_nodes([call], row)
    values.update(_join(rows))


def _run_recursion(blocks, x):
    """Mixture-of-Recursions (section 7.4): the stream after the last application, and the depths."""
    for step, members in groupby(blocks, key=lambda calls: calls[0]["step"]):
        members = list(members)
        if step == 0:
            route = members[0][0]
            logits = x @ route.tensor("weight").T
            chosen = route.sequence.choose(logits, 1)
            depths, gates = chosen.argmax(axis=-1) + 1, softmax(logits)[chosen][:, None]
        active = np.arange(len(x)) if step < 0 else np.flatnonzero(depths > step)
        if not len(active):
            continue
        values = {"x": x[active], "pos": active}
        for calls in members:
            _run_application(calls[1:], values)
        if step >= 0 and members[-1][0]["gate"] == "score":
            values["x"] = x[active] + gates[active] * (values["x"] - x[active])
        x = x.copy()
        x[active] = values["x"]
    return x, depths.tolist()


def _cast(value, dtype):
    return [entry.astype(dtype) for entry in value] if isinstance(value, list) else value.astype(dtype)


def _take(values, rows):
    return {name: [x[rows] for x in v] if isinstance(v, list) else v[rows] for name, v in values.items()}


def _join(rows):
    def joined(parts):
        return list(np.concatenate(parts, axis=1)) if isinstance(parts[0], list) else np.concatenate(parts)

    return {name: joined([row[name] for row in rows]) for name in rows[0]}
