"""The reference against the published op cases, and its documents against what they promise."""

from collections import Counter

import numpy as np
import pytest

from jaxir.ir import check_container, check_tensors, parse_document
from tests.reference import fixtures
from tests.reference.builder import Builder, per_layer
from tests.reference.documents import DEEP_KINDS, SEEDS, deep, random_document, random_ids
from tests.reference.fixtures import assert_matches, decode, encode
from tests.reference.interpreter import OPS, run, run_node
from tests.reference.mixers import attention, convolution
from tests.reference.nodes import stored_layers
from tests.reference.published import NAMES, published
from tests.reference.weights import metadata, random_weights
from tests.support.data import shared

OPTIONAL_ATTRIBUTES = {
    "attention": "mask position_bias relative_kv softcap softmax",
    "conv1d_causal": "bias",
    "depth_attend": "eps",
    "embedding": "state_weight",
    "linear": "apply bias tensor_index tied_to",
    "moe_ffn": "apply groups routing scoring selection_bias",
    "recurrence": "init let weights",
    "rmsnorm": "group weight_offset",
    "rope": "attn_factor freq_factors freq_scale kv_heads n_rot",
    "scale": "bias",
    "selective_scan": "d dt_softplus",
    "split": "groups",
}
CHOICES = {
    "attention.mask": ["causal", "turn_state", "per_layer"],
    "attention.heads": ["per_layer"],
    "attention.sinks": ["per_layer"],
    "attention.softcap": ["per_layer"],
    "attention.window": ["per_layer"],
    "append.apply": ["per_layer"],
    "depth_route.gate": ["none", "score"],
    "gelu.approx": ["none", "tanh", "per_layer"],
    "moe_ffn.gate_norm": ["raw", "renorm"],
    "moe_ffn.n_experts": ["per_layer"],
    "moe_ffn.scoring": ["sigmoid", "softmax"],
    "moe_ffn.top_k": ["per_layer"],
    "rope.freq_factors": ["list", "str", "original_ctx"],
    "rope.pairing": ["interleaved", "neox", "per_layer"],
    "rope.rope_heads": ["all", "first"],
    "rope.theta": ["per_layer"],
    "selective_scan.dt_softplus": ["per_layer"],
}


def sample(document, count=40):
    ids = random_ids(document, np.random.default_rng(0), min(count, document["model"]["ctx"]))
    return random_weights(document, 0), ids


def all_nodes(document):
    return [node for name in ("embed", "block", "head") for node in document[name]["nodes"]]


def accept(document):
    """Raises unless jaxir would load the document with the reference's tensors and metadata."""
    shapes = {name: tensor.shape for name, tensor in random_weights(document, 0).items()}
    parsed = parse_document(document)
    check_tensors(parsed, shapes)
    check_container(parsed, metadata(document), shapes)
    return parsed


def assert_well_conditioned(document):
    weights, ids = sample(document)
    logits = run(document, weights, ids).logits
    assert logits.shape == (len(ids), document["model"]["vocab"])
    assert 0.3 < logits.std() < 4
    assert_matches(run(document, weights, ids, np.float32).logits, logits, tol=3e-6)


def test_all_published_files_are_covered():
    assert sorted(NAMES) == sorted(path.name.split(".")[0] for path in shared("ir/documents").iterdir())
    assert len(fixtures.case_names()) == 62


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", fixtures.case_names())
def test_op_case(name, dtype):
    case = fixtures.case(name)
    outputs, state = run_node(case["node"], decode(case["inputs"]), decode(case["weights"]), dtype)
    exact = case["class"] == "EXACT" and dtype is np.float32
    assert_matches(outputs, decode(case["expect"]), case["tol"], exact)
    assert_matches(state, decode(case.get("expect_state", {})), case["tol"], exact)
    assert encode(decode(case["inputs"])) == case["inputs"]


def test_constants_are_folded_in_f32():
    node = {"op": "expr", "in": ["x"], "expr": "rowsum(0.1) + 2^3^2 * 0", "out": "y"}
    outputs, _ = run_node(node, {"x": np.zeros((1, 2048))}, {})
    assert outputs["y"] == pytest.approx(204.8033, abs=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_published_document_is_valid_and_well_conditioned(name):
    accept(published(name))
    assert_well_conditioned(published(name))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_document_is_valid_and_well_conditioned(seed):
    accept(random_document(seed))
    assert_well_conditioned(random_document(seed))
    assert random_document(seed) == random_document(seed)


@pytest.mark.parametrize("kind", DEEP_KINDS)
def test_deep_document_is_valid_and_keeps_its_nodes(kind):
    shallow, tall = deep(kind, 8), deep(kind, 64)
    assert (accept(shallow).layers, accept(tall).layers) == (8, 64)
    assert [node["op"] for node in all_nodes(shallow)] == [node["op"] for node in all_nodes(tall)]


def test_random_documents_hold_every_op_and_attribute():
    def forms(value):
        members = value if isinstance(value, dict) else []
        return {str(value), type(value).__name__, *members}

    nodes = [node for seed in SEEDS for node in all_nodes(random_document(seed))]
    assert {node["op"] for node in nodes} == {*OPS, "depth_route"}
    assert len(OPS) + 1 == 31

    found = {
        (f"{node['op']}.{key}", form)
        for node in nodes
        for key, value in node.items()
        if value is not None
        for form in forms(value)
    }
    optional = {f"{op}.{key}" for op, keys in OPTIONAL_ATTRIBUTES.items() for key in keys.split()}
    assert optional - {key for key, _ in found} == set()
    assert {(key, form) for key, wanted in CHOICES.items() for form in wanted} - found == set()


def test_random_documents_hold_the_awkward_mixtures():
    def traits(document):
        slots, nodes = document["block"]["state"], all_nodes(document)
        return {
            "shared layers": len(set(stored_layers(document))) < document["block"]["repeat"],
            "shared slot": max(Counter(node["state"] for node in nodes if "state" in node).values()) > 1,
            "two kv slots": sum(slot["kind"] == "kv" for slot in slots) > 1,
            "recurrent": any(slot["kind"] == "recurrent" for slot in slots),
            "window": any(slot.get("window") for slot in slots),
            "routed": any("kv_rows" in slot for slot in slots),
            "evicted": any("evict" in slot for slot in slots),
            "kept": any(slot["kind"] == "kv" and "evict" not in slot for slot in slots),
            "state tokens": "state_weight" in nodes[0],
        }

    found = [{name for name, held in traits(random_document(seed)).items() if held} for seed in SEEDS]
    wanted = [
        {"shared layers", "recurrent"},
        {"shared slot", "routed"},
        {"routed", "recurrent", "window"},
        {"evicted", "kept", "two kv slots"},
        {"state tokens", "recurrent"},
    ]
    assert [mixture for mixture in wanted if not any(mixture <= held for held in found)] == []


@pytest.mark.parametrize("name", ["deepseek_v3_4layers", "pk_mor_window", "pk_state", "pk_mamba_ssm_scan"])
def test_logits_depend_on_every_tensor(name):
    document = published(name)
    weights, ids = sample(document, 16)
    logits, rng = run(document, weights, ids).logits, np.random.default_rng(0)
    for key, tensor in weights.items():
        changed = weights | {key: tensor + rng.normal(0, 0.1, tensor.shape)}
        assert np.abs(run(document, changed, ids).logits - logits).max() > 1e-3, key


@pytest.mark.parametrize("seed", SEEDS)
def test_a_prefix_has_the_same_logits(seed):
    document = random_document(seed)
    weights, ids = sample(document, 48)  # Both lengths lie beyond every switch of LongRoPE.
    whole, prefix = run(document, weights, ids), run(document, weights, ids[:40])
    assert_matches(prefix.logits, whole.logits[:40], tol=1e-10)
    assert prefix.depths == whole.depths[:40]


def test_long_rope_turns_earlier_rows_too():
    document = published("phi3_longrope")
    weights, ids = sample(document, 33)
    shorter, at_limit, beyond = (run(document, weights, ids[:n]).logits[:31] for n in (31, 32, 33))
    assert_matches(shorter, at_limit, tol=1e-10)
    assert np.abs(beyond - at_limit).max() > 0.1


@pytest.mark.parametrize(
    ("built_in", "written_out"),
    [("pk_kimi_linear_attention", "pk_kimi_recurrence"), ("pk_mamba_ssm_scan", "pk_mamba_recurrence")],
)
def test_a_recurrence_equals_the_op_that_it_rewrites(built_in, written_out):
    weights, ids = sample(published(built_in))
    expected, got = (run(published(name), weights, ids) for name in (built_in, written_out))
    assert_matches(got.logits, expected.logits, tol=1e-10)
    assert_matches(got.recurrent, expected.recurrent, tol=1e-10)


def bare(layers, write_block):
    """A document whose logits are its stream, which starts as the one-hot vector of each id."""
    b = Builder(range(layers), width=12, vocab=12)
    b.node("embedding", "tokens", weight="table", out="x")
    b.section = "block"
    write_block(b)
    b.section = "head"
    b.node("affine", "x", scale=1, shift=0, out="logits")
    document = b.document("bare")
    return document, random_weights(document, 0) | {"table": np.eye(12)}


def averaging(b, window=0, **attributes):
    """Attention that gives the mean of the rows that it sees."""
    geometry = {"heads": 1, "kv_heads": 1, "head_dim": 12, "window": window, "sinks": 0}
    attributes |= {"state": b.kv_slot(**geometry), "causal": True, "scale": 0}
    b.node("attention", "x", "x", "x", **geometry, **attributes, out="x")


def seen(logits):
    return [np.flatnonzero(row).tolist() for row in logits]


def test_a_complete_state_block_hides_the_text_before_it():
    document, weights = bare(1, lambda b: averaging(b, mask="turn_state"))
    document["embed"]["nodes"][0]["state_weight"] = "state"
    weights["state"] = np.eye(12)[10:]
    logits = run(document, weights, [0, 13, 1, 12, 13, 2]).logits
    assert seen(logits) == [[0], [0, 11], [0, 1, 11], [0, 1, 10, 11], [0, 1, 10, 11], [2, 10, 11]]


def test_a_recursion_step_sees_active_rows_within_a_window_of_positions():
    def block(b):
        routing = {"route": "token_choice", "n_rec": 2, "gate": "score", "step": per_layer([0, 1])}
        b.node("depth_route", "x", weight="router", **routing, out="depth")
        averaging(b, window=per_layer([1, 3]))

    document, weights = bare(2, block)
    weights["router"] = np.log([[1] * 12, [3, 1, 3, 3, 0.5, 0.5, 3, 1, 1, 1, 1, 1]])
    result = run(document, weights, range(7))
    assert result.depths == [2, 1, 2, 2, 1, 1, 2]
    assert seen(result.logits) == [[0], [1], [0, 2], [2, 3], [4], [5], [6]]
    assert result.logits[3, 2:4] == pytest.approx([0.75 / 2, 1 - 0.75 / 2])
    assert result.margin == 0  # The second token is a tie.


def test_nodes_that_share_a_slot_take_turns_at_each_token():
    def block(b):
        first = convolution(b, "x")
        second = convolution(b, attention(b, first), state=b.slots[0]["name"])
        b.node("add", first, second, out="x")

    document, weights = bare(1, block)
    slot = document["block"]["state"][0]["name"]
    whole, prefix = run(document, weights, [3, 1, 4, 1, 5]), run(document, weights, [3, 1, 4])
    assert_matches(prefix.logits, whole.logits[:3], tol=1e-10)
    first_input = weights[document["block"]["nodes"][0]["weight"].format(i=0)][:, 5]
    assert_matches(whole.recurrent[slot][0]["x"][0], first_input)


def test_no_ids_leave_the_initial_state():
    document = published("pk_mamba_ssm_scan")
    result = run(document, random_weights(document, 0), [])
    assert result.logits.shape == (0, 15)
    assert_matches(result.recurrent, {"ssm": [{"s": np.zeros(8)}] * 2})
