"""Small documents that hold every op between them, their tensors, and a way to change them."""

import copy
from contextlib import contextmanager

import pytest

from jaxir.ir import RuleError, parse_document

DROP = object()


def layers(*values):
    return {"per_layer": list(values)}


def node(op, reads, out, /, label=None, **attributes):
    return {"_label": label or op, "op": op, "in": reads.split(), "out": out, **attributes}


def kv(name, **fields):
    sizes = {"heads": 2, "kv_heads": 1, "head_dim": 4, "max_len": 32, "window": 0, "sinks": 0}
    return {"_label": name, "name": name, "kind": "kv", **sizes, **fields}


def recurrent(name, op, **shapes):
    tensors = [{"name": tensor, "shape": shape, "init": 0} for tensor, shape in shapes.items()]
    return {"_label": name, "name": name, "kind": "recurrent", "op": op, "dtype": "f32", "tensors": tensors}


def attention(**attributes):
    sizes = {"heads": 2, "kv_heads": 1, "head_dim": 4, "window": 0, "sinks": 0}
    return node(
        "attention", "q k v", "a", **{"state": "kv", "scale": 0.5, "causal": True, **sizes, **attributes}
    )


def document(block, state=(), repeat=2):
    return {
        "ir_version": 1,
        "family_hint": "test",
        "model": {"vocab": 10, "d": 8, "n_layers": repeat, "ctx": 32, "dtype": "f32"},
        "embed": {"nodes": [node("embedding", "tokens", "x", weight="embd")]},
        "block": {"repeat": repeat, "state": list(state), "nodes": block},
        "head": {"nodes": [node("linear", "x", "logits", "output", weight="output", tied_to="embd")]},
    }


def edit(original, changes):
    """A changed copy. A path such as "rope.theta" starts at a top-level key, or at a `_label`."""
    result = copy.deepcopy(original)
    parts = [part for key in ("embed", "block", "head") for part in result[key]["nodes"]]
    labelled = {part["_label"]: part for part in parts + result["block"]["state"]}
    for path, value in changes.items():
        *steps, last = (int(step) if step.isdigit() else step for step in path.split("."))
        holder = labelled[steps.pop(0)] if steps and steps[0] in labelled else result
        for step in steps:
            holder = holder[step]
        if value is DROP:
            del holder[last]
        elif last == "+":
            holder.append(copy.deepcopy(value))
        else:
            holder[last] = copy.deepcopy(value)
    return result


def shapes_of(source):
    """Every tensor that a document names, in a shape that the rules allow."""
    parsed = parse_document(source)
    names = [name for part, i in parsed.unrolled() for name in parsed.tensor_names(part, i).values()]
    return {name: _SHAPES.get(name.rpartition(".")[2], (8,)) for name in names}


@contextmanager
def refused(rule, *words):
    with pytest.raises(RuleError) as caught:
        yield
    assert caught.value.rule == rule, caught.value
    for word in (f"rule {rule})", *words):
        assert word in str(caught.value)


_SHAPES = {
    "short": (2,),
    "long": (2,),
    "buckets": (3, 2),
    "rel_k": (4, 4),
    "rel_v": (4, 8),
    "k_b": (2, 6, 4),
    "v_b": (2, 5, 6),
    "choice": (4,),
    "decay": (2, 4),
    "depths": (2, 8),
    "state_embd": (3, 8),
}
_QKV = [
    node("linear", "x", "qkv", weight="blk.{i}.qkv", bias=None),
    node("split", "qkv", ["q", "k", "v"], sizes=[8, 4, 4]),
]
_ROPE = {"heads": 2, "head_dim": 4, "theta": layers(1e4, 1e6), "rope_heads": "all", "pairing": "neox"}
_MLA = {"heads": 2, "kv_rank": 6, "qk_nope": 4, "qk_rope": 2, "v_head_dim": 5, "window": 0, "sinks": 0}
_MOE = {
    "router": "blk.{i}.router",
    "experts": {"gate": "blk.{i}.gate", "up": "blk.{i}.up", "down": "blk.{i}.down"},
    "n_experts": 4,
    "top_k": 2,
    "gate_norm": "renorm",
    "activation": "silu",
    "selection_bias": "blk.{i}.choice",
    "groups": {"n": 2, "top": 1},
    "routing": "top two",
}
_LINEAR = {"heads": 2, "head_dim": 4, "feature_map": "elu_plus_one", "den_floor": 1e-8, "causal": True}
RECURRENCE = node(
    "recurrence",
    "x x",
    "y",
    state="memory",
    index={"h": 2, "e": 4, "j": 4},
    inputs=["u[h,e]", "w[h,e]"],
    weights={"A[h,e]": "blk.{i}.decay"},
    init=["s[h,e] = A[h,e]"],
    let=["p[h] = sum(j, u[h,j] * w[h,j])"],
    update=["s[h,e] = A[h,e] * s[h,e - 1] + p[h]", "n[h] = n[h] + 1"],
    readout="y[h,e] = s[h,e] / n[0] + e",
)

WIDE = edit(
    document(
        [
            node("depth_attend", "bank", "x", weight="blk.{i}.query"),
            node("rmsnorm", "x", "x", weight="blk.{i}.norm", eps=1e-5),
            *_QKV,
            node("rope", "q k pos", ["q", "k"], **_ROPE),
            attention(window=layers(4, 0), position_bias={"weight": "buckets", "buckets": [0, 1, 2]}),
            attention(
                label="shaw", state="near", relative_kv={"key": "rel_k", "value": "rel_v", "max_distance": 3}
            ),
            node(
                "mla_attention",
                "q q k k",
                "m",
                state="latent",
                k_b="k_b",
                v_b="v_b",
                scale=1,
                causal=True,
                **_MLA,
            ),
            node("layernorm", "a", "h", weight="blk.{i}.gain", bias="blk.{i}.shift", eps=1e-5),
            node("gelu", "h", "f", approx="tanh", apply=layers(True, False)),
            node("moe_ffn", "h", "f", **_MOE, apply=layers(False, True)),
            node("scale", "f", "f", weight="blk.{i}.scale"),
            *(node(op, "f", "f") for op in ("silu", "sigmoid", "relu")),
            *(node(op, "x f", "x") for op in ("add", "mul", "sub")),
            node("affine", "x", "x", scale=0.1, shift=0),
            node("rms_row", "x", "r", eps=1e-8),
            node("mul_col", "x r", "x"),
            node("expr", "x f", "x", expr="x * tanh(a)"),
            node("linear_attention", "x x x", "x", state="sums", **_LINEAR),
            node("ssm_scan", "x", "x", state="ssm", n=8, a="a", b="b", c="c", d="d"),
            node("conv1d_causal", "x", "x", state="conv", weight="taps", channels=8, kernel=3),
            node("selective_scan", "x x k v", "x", state="scan", a="a", channels=8, d_state=4),
            RECURRENCE,
            node("append", "bank y", "bank"),
        ],
        [
            kv("kv", window=layers(4, 0)),
            kv("near"),
            kv("latent", head_dim=8),
            recurrent("sums", "linear_attention", num=[2, 4], den=[2, 4]),
            recurrent("ssm", "ssm_scan", s=[8]),
            recurrent("conv", "conv1d_causal", x=[2, 8]),
            recurrent("scan", "selective_scan", s=[8, 4]),
            recurrent("memory", "recurrence", s=[2, 4], n=[2]),
        ],
    ),
    {
        "embed.nodes": [
            node("embedding", "tokens", "x", weight="embd"),
            node("pos_embedding", "x pos", "x", weight="positions"),
            node("list", "x", "bank"),
        ],
        "rope.freq_factors": {"short": "short", "long": "long", "original_ctx": 16},
        "memory.tensors.0.init": "body",
    },
)
"""Every op but `depth_route`. Its widths are not meant to fit."""

_SMALL = [*_QKV, attention(), node("add", "x a", "x")]
ROUTER = node(
    "depth_route",
    "x",
    "depth",
    weight="depths",
    route="token_choice",
    n_rec=2,
    gate="score",
    step=layers(-1, 0, 1, -1),
)
ROUTED = edit(
    document([ROUTER, *_SMALL], [kv("kv", kv_rows="active")], repeat=4),
    {"block.weight_index": layers(0, 1, 1, 2)},
)
PLAIN = document(_SMALL, [kv("kv")])
TURNS = edit(
    PLAIN,
    {
        "tokenizer": {"specials": {"eot": 1, "user": 2, "assistant": 3}},
        "embedding.state_weight": "state_embd",
        "attention.mask": "turn_state",
        "kv.evict": "turn_state",
    },
)
