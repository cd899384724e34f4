"""The rules that need a file's tensors or metadata."""

import json

import numpy as np
import pytest

from jaxir.errors import JaxirError
from jaxir.ir import check_container, check_embedded, check_sidecar, check_tensors, digest, parse_document
from tests.ir.documents import DROP, PLAIN, ROUTED, TURNS, WIDE, edit, layers, refused, shapes_of

ARCHITECTURE = "general.architecture"
STATE_TOKENS = "paperkiln.state_tokens.k"
METADATA = {ARCHITECTURE: "paperkiln", "paperkiln.block_count": np.uint32(3)}
CHAT = METADATA | {
    STATE_TOKENS: np.uint32(3),
    "tokenizer.ggml.tokens": ["<unk>", "<|endoftext|>", "<|user|>", "<|assistant|>"],
    "paperkiln.chat_template": '{"name": "paperkiln", "version": 1}',
}


def changed(mapping, changes):
    return {key: value for key, value in (mapping | changes).items() if value is not DROP}


def embedding(source, architecture="paperkiln"):
    text = source if isinstance(source, str) else json.dumps(source)
    return {ARCHITECTURE: architecture, "paperkiln.ir": text, "paperkiln.ir_version": np.uint32(1)}


def no_graph():
    raise JaxirError("block_count is missing")


@pytest.mark.parametrize(
    ("rule", "source", "changes", "words"),
    [
        ("25", WIDE, {"blk.1.norm": DROP}, '(rmsnorm): weight names "blk.1.norm"'),
        ("25", WIDE, {"blk.1.up": DROP}, "experts.up"),
        ("25", WIDE, {"blk.1.query": DROP}, "(depth_attend)"),
        ("25", edit(PLAIN, {"output.tied_to": "other"}), {"output": DROP, "other": DROP}, "tied_to"),
        ("25", edit(ROUTED, {"linear.tensor_index": "application"}), {"blk.3.qkv": DROP}, "blk.3.qkv"),
        ("26", ROUTED, {"depths": (8, 2)}, "needs [2, 8]"),
        (
            "34",
            WIDE,
            {"blk.1.decay": (7,)},
            'weights.A "blk.1.decay" has the shape [7], but needs 8 elements',
        ),
        ("39", WIDE, {"buckets": (2, 2)}, "[3 or more, 2]"),
        ("39", WIDE, {"buckets": (3, 2, 1)}, "position_bias.weight"),
        ("40", WIDE, {"rel_k": (3, 4)}, "[4, 4] or [4, 8]"),
        ("40", WIDE, {"rel_v": (4, 6)}, "relative_kv.value"),
        ("41", WIDE, {"long": (1, 2)}, "freq_factors.long"),
        ("41", edit(WIDE, {"rope.freq_factors": "short", "rope.n_rot": layers(4, 2)}), {}, "needs [1]"),
        ("42", WIDE, {"k_b": (2, 4, 6)}, "k_b"),
        ("42", WIDE, {"v_b": (2, 6, 5)}, "v_b"),
        ("44", WIDE, {"blk.1.choice": (5,)}, "selection_bias"),
    ],
)
def test_a_faulty_tensor(rule, source, changes, words):
    with refused(rule, words):
        check_tensors(parse_document(source), changed(shapes_of(source), changes))


@pytest.mark.parametrize(
    "changes",
    [{"output": DROP}, {"blk.0.query": DROP}, {"blk.0.decay": (8,)}, {"buckets": (9, 2)}],
    ids=",".join,
)
def test_tensors_that_may_be_absent_or_shaped_otherwise(changes):
    assert check_tensors(parse_document(WIDE), changed(shapes_of(WIDE), changes)) is None


@pytest.mark.parametrize(
    ("source", "metadata"),
    [(PLAIN, {}), (PLAIN, {STATE_TOKENS: np.uint32(0)}), (ROUTED, METADATA), (TURNS, CHAT)],
)
def test_metadata_that_fits(source, metadata):
    assert check_container(parse_document(source), metadata, shapes_of(source)) is None


@pytest.mark.parametrize(
    ("rule", "source", "changes", "words"),
    [
        ("27", ROUTED, {ARCHITECTURE: "llama"}, '"llama"'),
        ("27", ROUTED, {"paperkiln.block_count": np.uint32(4)}, "3 stored layers"),
        ("27", ROUTED, {"paperkiln.block_count": DROP}, "block_count is missing"),
        ("28", PLAIN, {}, "no embedding has state_weight"),
        ("28", TURNS, {STATE_TOKENS: DROP}, "is missing"),
        ("28", TURNS, {STATE_TOKENS: np.array([3, 3], np.uint32)}, "uint32"),
        ("28", TURNS, {STATE_TOKENS: np.uint32(4)}, "needs [4, 8]"),
        ("28", TURNS, {ARCHITECTURE: "llama"}, '"llama"'),
        ("28", TURNS, {"tokenizer.ggml.tokens": DROP}, "specials.eot"),
        ("28", edit(TURNS, {"tokenizer.specials.user": DROP}), {}, "specials.user"),
        ("28", edit(TURNS, {"tokenizer.specials.assistant": 2}), {}, "specials.assistant"),
        ("28", TURNS, {"paperkiln.chat_template": '{"name": "paperkiln", "version": 2}'}, "paperkiln/1"),
        ("28", TURNS, {"paperkiln.chat_template": "[]"}, "paperkiln/1"),
    ],
)
def test_faulty_metadata(rule, source, changes, words):
    with refused(rule, words):
        check_container(parse_document(source), changed(CHAT, changes), shapes_of(source))


@pytest.mark.parametrize(
    "metadata",
    [
        {ARCHITECTURE: "anything"},
        embedding(PLAIN) | {"paperkiln.ir_sha256": digest(PLAIN)},
        embedding('{"ir_version": 0, "ir_version": 1}'),
    ],
)
def test_an_embedded_document_that_needs_no_graph(metadata):
    assert check_embedded(metadata, {}, no_graph) is None


@pytest.mark.parametrize(
    ("rule", "changes", "words"),
    [
        ("1", {"paperkiln.ir": np.uint32(1)}, "must be a string"),
        ("24", {"paperkiln.ir_version": DROP}, "missing"),
        ("24", {"paperkiln.ir_version": np.int32(1)}, "uint32"),
        ("24", {"paperkiln.ir_version": np.uint32(0)}, "ir_version is 1"),
        ("30", {"paperkiln.ir_sha256": digest(PLAIN).upper()}, digest(PLAIN)),
        ("30", {"paperkiln.ir_sha256": np.zeros(32, np.uint8)}, digest(PLAIN)),
        ("30", embedding(PLAIN | {"_": -0.0}) | {"paperkiln.ir_sha256": digest(PLAIN)}, "negative zero"),
        ("38", {ARCHITECTURE: DROP}, "general.architecture is missing"),
        ("38", {ARCHITECTURE: "falcon"}, "defines no graph"),
        ("38", {ARCHITECTURE: "llama"}, "builds no graph: block_count is missing"),
    ],
)
def test_a_faulty_embedding(rule, changes, words):
    with refused(rule, words):
        check_embedded(changed(embedding(PLAIN), changes), {}, no_graph)


@pytest.mark.parametrize(
    "changes",
    [
        {"family_hint": 7, "tokenizer": {"type": "bpe"}, "attention.softmax": "shifted", "model._note": ""},
        {"attention.out": "mixed", "add.in": ["mixed", "x"]},
        {"kv.name": "cache", "attention.state": "cache"},
        {
            "linear.bias": DROP,
            "split.groups": 1,
            "kv.dtype": "f32",
            "attention.mask": "causal",
            "add.apply": True,
        },
        {"attention.scale": 0.500000001, "model.ctx": 32.0},
        {"output.weight": "embd", "output.tied_to": DROP},
    ],
)
def test_rule_38_ignores(changes):
    assert check_embedded(embedding(edit(PLAIN, changes), "llama"), {"embd": (10, 8)}, lambda: PLAIN) is None


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"attention.scale": 0.25}, "block.nodes[2] (attention).scale is 0.25, not 0.5"),
        ({"attention.window": layers(0, 0)}, "window"),
        ({"attention.in": ["q", "v", "k"]}, "in[1]"),
        ({"add.op": "mul"}, "block.nodes[3] (mul)"),
        ({"add.op": "lerp"}, "lerp"),
        ({"block.nodes.3": DROP}, "lacks block.nodes[3] (add)"),
        ({"block.weight_index": layers(0, 1)}, "weight_index"),
        ({"kv.max_len": 16}, "block.state[0].max_len"),
        ({"model.dtype": DROP}, "model.dtype"),
        ({"output.tied_to": DROP}, 'weight is "output", not "embd"'),
    ],
)
def test_rule_38_tells_apart(changes, words):
    with refused("38", words):
        check_embedded(embedding(edit(PLAIN, changes), "llama"), {"embd": (10, 8)}, lambda: PLAIN)


def test_a_sidecar_may_be_laid_out_otherwise():
    sidecar = json.dumps(edit(PLAIN, {"model.d": 8.0}), indent=1, sort_keys=True).encode("utf-8-sig")
    assert check_sidecar(json.dumps(PLAIN), sidecar) is None


@pytest.mark.parametrize(
    ("sidecar", "words"),
    [
        (json.dumps(edit(PLAIN, {"attention.causal": 1})), "block.nodes[2].causal is 1, not true"),
        (json.dumps(edit(PLAIN, {"_note": ""})), "_note"),
        ("{", "not JSON"),
    ],
    ids=["value", "prose", "syntax"],
)
def test_rule_29_refuses_a_sidecar_that_differs(sidecar, words):
    with refused("29", words):
        check_sidecar(json.dumps(PLAIN), sidecar.encode())
