import pytest

from jaxir.ir import RuleError, parse_document
from jaxir.trace.planner import make_plan
from tests.reference import documents, published
from tests.reference.weights import random_weights


def shapes_of(document):
    return {name: array.shape for name, array in random_weights(document, 0).items()}


@pytest.mark.parametrize(
    ("node", "rule", "cause"),
    [
        ({"op": "scale", "in": ["x"], "weight": "five"}, "37", "weight 'five' has the shape"),
        (
            {"op": "split", "in": ["x"], "sizes": [8, 7], "out": ["y", "z"]},
            "37",
            "'x' has the width 16, but needs 15",
        ),
        (
            {"op": "rmsnorm", "in": ["x"], "weight": "five", "eps": 1e-5, "group": 5},
            "37",
            "group 5 does not divide",
        ),
        ({"op": "add", "in": ["x", "logits"]}, "37", "'logits' has the width 15"),
        ({"op": "expr", "in": ["x", "logits"], "expr": "x + a"}, "37", "'logits' has the width 15"),
        ({"op": "mul_col", "in": ["x", "x"]}, "37", "needs 1"),
        ({"op": "list", "in": ["x", "logits"]}, "37", "'logits' has the width 15"),
        ({"op": "linear", "in": ["logits"], "weight": "token_embd.weight"}, "37", r"needs \[any, 15\]"),
    ],
    ids=lambda value: value["op"] if isinstance(value, dict) else "",
)
def test_a_misfit_is_refused_at_load_with_its_rule_node_and_field(node, rule, cause):
    document = published.published("pk_llama")
    shapes = shapes_of(document) | {"five": (5,)}
    document["head"]["nodes"].append({"out": "y"} | node)
    with pytest.raises(RuleError, match=rf"head.nodes\[2\] \({node['op']}\).*{cause}") as refusal:
        make_plan(parse_document(document), shapes)
    assert refusal.value.rule == rule


def test_a_recurrence_input_of_another_width_breaks_rule_34():
    document = published.published("pk_mamba_recurrence")
    shapes, nodes = shapes_of(document), document["block"]["nodes"]
    at = next(index for index, node in enumerate(nodes) if node["op"] == "recurrence")
    nodes.insert(at, {"op": "rms_row", "in": ["x"], "eps": 0, "out": nodes[at]["in"][0]})
    with pytest.raises(RuleError, match="has the width 1, but needs") as refusal:
        make_plan(parse_document(document), shapes)
    assert refusal.value.rule == "34"


def test_projections_of_one_value_share_a_call_and_a_tied_head_shares_its_stack():
    document = published.published("pk_llama")
    plan = make_plan(parse_document(document), shapes_of(document))
    calls = [list(step.outputs) for step, _ in plan.steps() if step.node.op == "linear"]
    assert calls == [["q", "k", "v"], ["o"], ["g", "u"], ["f"]]
    assert plan.head[-1].places["weight"].name == "token_embd.weight"
    assert list(plan.trunk[-1].carried) == ["x"]


def test_tied_blocks_are_stored_once():
    document = published.published("pk_llama_attnres_rec_untagged")
    plan = make_plan(parse_document(document), shapes_of(document))
    assert (plan.document.layers, len(plan.stacks["blk.{i}.attn_q.weight"].tensors)) == (4, 3)


def test_layers_that_alternate_roll_into_one_loop():
    document = documents.deep("dense", 64)
    gelu = {
        "op": "gelu",
        "in": ["x"],
        "approx": "tanh",
        "apply": {"per_layer": [True, False] * 32},
        "out": "x",
    }
    document["block"]["nodes"].append(gelu)
    assert [loop.count for loop in make_plan(parse_document(document), shapes_of(document)).trunk] == [1, 32]
