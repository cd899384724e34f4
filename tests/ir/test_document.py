import json
from types import MappingProxyType

import numpy as np
import pytest

from jaxir.errors import JaxirError
from jaxir.ir import PerLayer, limits, parse_document, parse_node, state_shapes
from jaxir.ir.extensions import ADDED_OPS
from jaxir.ir.signatures import OPS
from tests.ir.documents import PLAIN, ROUTED, TURNS, WIDE, document, edit, node
from tests.support.data import shared


def find(parsed, op):
    return next(part for part in parsed.nodes if part.op == op)


def test_the_published_documents_are_accepted():
    paths = list(shared("ir/documents").iterdir())
    assert len(paths) == 18
    for path in paths:
        assert parse_document(path.read_bytes()).json == json.loads(path.read_bytes())


def test_the_nodes_of_the_published_op_cases_are_accepted_and_keep_the_expected_state():
    cases = [case for path in shared("ir/ops").iterdir() for case in json.loads(path.read_bytes())["cases"]]
    assert len(cases) == 62
    for case in cases:
        parsed = parse_node(case["node"])
        assert set(parsed.outputs) == set(case["expect"])
        for tensors in case.get("expect_state", {}).values():
            assert state_shapes(parsed) == {name: tuple(tensor["shape"]) for name, tensor in tensors.items()}


def test_the_test_documents_hold_all_31_ops():
    ops = {part.op for source in (WIDE, ROUTED) for part in parse_document(source).nodes}
    assert ops == set(OPS) - set(ADDED_OPS)
    assert len(ops) == 31


def test_the_outline():
    parsed = parse_document(TURNS)
    assert (parsed.vocab, parsed.width, parsed.layers, parsed.ctx) == (10, 8, 2, 32)
    assert parsed.weight_index == (0, 1)
    assert parsed.specials == {"eot": 1, "user": 2, "assistant": 3}
    assert parsed.text == json.dumps(TURNS, separators=(",", ":"))
    split = parsed.block[1]
    assert (split.where, split.inputs, split.outputs) == ("block.nodes[1] (split)", ("qkv",), ("q", "k", "v"))


def test_attributes_are_complete_frozen_and_rounded():
    parsed = parse_document(WIDE)
    assert find(parsed, "rmsnorm").attributes == {
        "weight": "blk.{i}.norm",
        "eps": float(np.float32(1e-5)),
        "group": None,
        "weight_offset": 0.0,
        "tensor_index": None,
        "apply": True,
    }
    rope, moe = find(parsed, "rope"), find(parsed, "moe_ffn")
    assert (rope["kv_heads"], rope["n_rot"], rope["freq_scale"]) == (2, 4, 1.0)
    assert find(parsed, "attention")["position_bias"]["buckets"] == (0, 1, 2)
    assert "routing" not in moe.attributes
    assert len({*parsed.nodes, *parse_document(WIDE).nodes}) == len(parsed.nodes)
    with pytest.raises(TypeError):
        moe["experts"]["up"] = "other"


def test_at_resolves_what_is_given_per_layer():
    parsed = parse_document(WIDE)
    rope, slot = find(parsed, "rope"), parsed.slots["kv"]
    assert rope["theta"] == PerLayer((1e4, 1e6))
    assert [rope.at(i)["theta"] for i in range(2)] == [1e4, 1e6]
    assert [slot.at(i)["window"] for i in range(2)] == [4, 0]
    assert (slot.name, slot.kind, slot["dtype"], slot["evict"]) == ("kv", "kv", "f32", None)


def test_tensor_names_have_roles():
    parsed = parse_document(WIDE)

    def names(op, application):
        return parsed.tensor_names(find(parsed, op), application)

    assert names("linear", 1) == {"weight": "blk.1.qkv"}
    assert names("rope", 0) == {"freq_factors.short": "short", "freq_factors.long": "long"}
    assert names("attention", 0) == {"position_bias.weight": "buckets"}
    assert names("recurrence", 1) == {"weights.A": "blk.1.decay"}
    assert names("moe_ffn", 0) == {}
    assert names("moe_ffn", 1)["experts.down"] == "blk.1.down"
    assert parsed.tensor_names(parsed.head[0], None) == {"weight": "output", "tied_to": "embd"}


@pytest.mark.parametrize(
    ("changes", "read"), [({}, "0112"), ({"linear.tensor_index": "application"}, "0123")]
)
def test_tensor_names_follow_weight_index_unless_tagged(changes, read):
    parsed = parse_document(edit(ROUTED, changes))
    names = [parsed.tensor_names(parsed.block[1], i)["weight"] for i in range(4)]
    assert names == [f"blk.{layer}.qkv" for layer in read]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_document_is_the_same_however_it_was_saved(encoding):
    source = edit(WIDE, {"_note": "naïve"})
    saved = json.dumps(source, indent=2, sort_keys=True, ensure_ascii=False).replace("\n", "\r\n")
    forms = (source, saved.encode(encoding), "\ufeff" + saved)
    assert len({parse_document(form) for form in forms}) == 1


def test_the_sign_of_a_zero_makes_another_document():
    assert parse_document(edit(WIDE, {"affine.shift": 0.0})) != parse_document(
        edit(WIDE, {"affine.shift": -0.0})
    )


def test_a_mapping_is_copied_and_may_hold_numpy_values():
    source = edit(PLAIN, {"model.d": np.uint32(8), "split.sizes": np.array([8, 4, 4])})
    parsed = parse_document(MappingProxyType(source))
    source["model"]["ctx"] = 1
    assert parsed.json == PLAIN


def nested(depth, copies=1):
    value = []
    for _ in range(depth - 1):
        value = [value] * copies
    return value


RELU = node("relu", "x", "x")
PAST_LIMITS = {
    "size": lambda: " " * limits.MAX_SIZE + "{}",
    "shared parts": lambda: {"_": nested(40, copies=4)},
    "nesting": lambda: PLAIN | {"_": nested(limits.MAX_NESTING)},
    "nesting in text": lambda: "[" * 500_000,
    "nesting in a mapping": lambda: {"_": nested(2_000)},
    "digits": lambda: '{"_": ' + "9" * 100_000 + "}",
    "exponent": lambda: '{"_": 1e999}',
    "integer": lambda: edit(PLAIN, {"model.ctx": limits.MAX_INTEGER + 1}),
    "name": lambda: edit(PLAIN, {"linear.weight": "w" * (limits.MAX_NAME + 1)}),
    "layers": lambda: document([], repeat=limits.MAX_LAYERS + 1),
    "nodes": lambda: document([RELU] * (limits.MAX_NODES + 1)),
    "unrolled": lambda: document([RELU] * 400, repeat=limits.MAX_LAYERS),
    "expression": lambda: edit(WIDE, {"expr.expr": "x" + " " * limits.MAX_EXPRESSION}),
    "indices": lambda: edit(WIDE, {"recurrence.inputs.0": f"u[{'h,' * limits.MAX_INDICES}h]"}),
    "points": lambda: edit(WIDE, {"recurrence.index.j": limits.MAX_INTEGER}),
    "offset": lambda: edit(WIDE, {"recurrence.readout": f"y[h] = n[h + {'9' * 5_000}]"}),
}


@pytest.mark.parametrize("name", PAST_LIMITS)
def test_past_a_limit(name):
    with pytest.raises(JaxirError, match="the limit of"):
        parse_document(PAST_LIMITS[name]())


def test_at_the_limits():
    source = document([RELU], repeat=limits.MAX_LAYERS) | {"_": nested(limits.MAX_NESTING - 1)}
    text = json.dumps(edit(source, {"model.ctx": limits.MAX_INTEGER})).ljust(limits.MAX_SIZE)
    assert parse_document(text).layers == limits.MAX_LAYERS
