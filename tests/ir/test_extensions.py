"""What jaxir adds to the IR: its refusals, and that the conformance adapter knows none of it."""

import json

import pytest

from jaxir.evaluate.conformance.adapter import Adapter
from jaxir.ir import parse_document
from jaxir.ir.extensions import ADDED_ATTRIBUTES, ADDED_OPS
from jaxir.trace.planner import make_plan
from tests.ir.documents import (
    DROP,
    PLAIN,
    ROUTED,
    TURNS,
    attention,
    document,
    edit,
    kv,
    layers,
    node,
    refused,
)
from tests.support.data import ROOT

EXPERTS = {part: {"weight": part, "bias": f"{part} bias"} for part in ("router", "up", "down")}
EXTENDED = document(
    [
        node("slice", "x", "k", start=layers(0, 4), size=4),
        node("unit_rms", "k", "v", group=2, eps=1e-6),
        node("relu", "x", "q"),
        attention(sink_logits="sinks", shared=layers(False, True), chunk=5) | {"in": ["q", "k", "v", "k"]},
        node("experts", "a k", "x", **EXPERTS, scales="scales", top_k=2, expr="x * a"),
    ],
    [kv("kv")],
)
SHAPES = {"embd": (10, 8), "sinks": (2,), "scales": (4,), "up": (4, 6, 8), "down": (4, 8, 3)}
SHAPES |= {"router": (4, 4), "router bias": (4,), "up bias": (4, 6), "down bias": (4, 8)}


def test_shared_layers_use_one_cache_and_chunks_bound_the_context():
    plan = make_plan(parse_document(EXTENDED), SHAPES)
    assert (plan.pools["kv"].layers, plan.ctx) == (1, 4 * 5)


@pytest.mark.parametrize(
    ("rule", "base", "changes", "shapes", "words"),
    [
        ("37", EXTENDED, {"slice.start": 5}, {}, "column 9"),
        ("37", EXTENDED, {"unit_rms.group": 3}, {}, "does not divide"),
        ("37", EXTENDED, {}, {"sinks": (3,)}, "sink_logits"),
        ("12", EXTENDED, {"attention.shared": True}, {}, "application 0"),
        ("12", EXTENDED, {"attention.window": layers(0, 3), "kv.window": layers(0, 3)}, {}, "application 1"),
        ("12", EXTENDED, {"attention.apply": layers(False, True), "experts.in": ["x", "k"]}, {}, "shared"),
        ("7", EXTENDED, {"attention.chunk": DROP}, {}, "must list 3"),
        ("7", PLAIN, {"attention.chunk": 4}, {}, "must list 4"),
        ("15", TURNS, {"attention.chunk": 4, "attention.in.+": "x"}, {}, "chunk"),
        ("23", ROUTED, {"attention.shared": True}, {}, "depth_route"),
        ("10", EXTENDED, {"experts.top_k": 5}, {}, "4 experts"),
        ("10", EXTENDED, {"experts.groups": {"n": 3, "top": 1}}, {}, "does not divide"),
        ("10", EXTENDED, {"experts.gated": False, "experts.gate": {"weight": "up"}}, {}, "gated"),
        ("37", EXTENDED, {"experts.gated": False}, {}, "up.weight"),
        ("37", EXTENDED, {"experts.selection_bias": "sinks"}, {}, "selection_bias"),
        ("9", EXTENDED, {"experts.expr": "x * b"}, {}, "expr"),
        ("37", EXTENDED, {"experts.gate": {"weight": "up"}}, {}, "gate.weight"),
        ("37", EXTENDED, {}, {"down bias": (8,)}, "down.bias"),
    ],
)
def test_a_fault_is_refused(rule, base, changes, shapes, words):
    with refused(rule, words):
        make_plan(parse_document(edit(base, changes)), SHAPES | shapes)


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"attention.apply": True}, "apply"),
        ({"attention.shared": False}, "shared"),
        ({"attention.sink_logits": "sinks"}, "sink_logits"),
        ({"attention.chunk": 4, "attention.in.+": "x"}, "chunk"),
        *(
            ({"block.nodes.+": each}, each["op"])
            for each in (EXTENDED["block"]["nodes"][n] for n in (0, 1, 4))
        ),
        ({"block.nodes.+": node("position", "pos", "passed", period=4)}, "position"),
    ],
)
def test_the_adapter_refuses_what_the_specification_lacks(changes, word):
    parse_document(extended := edit(PLAIN, changes))
    answer = Adapter().check(ir=json.dumps(extended))
    assert not answer["accepted"]
    assert f'"{word}"' in answer["message"]
    assert "rule 4)" in answer["message"]


def test_every_extension_is_in_the_manual():
    section = (ROOT / "docs" / "ir.md").read_text().partition("## Extensions")[2]
    for name in (*ADDED_OPS, *(name for names in ADDED_ATTRIBUTES.values() for name in names)):
        assert f"`{name}`" in section
