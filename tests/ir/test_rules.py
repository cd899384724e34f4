"""The rules that a document breaks on its own: one fault each, and the words that its message must hold."""

import json

import pytest

from jaxir.ir import parse_document
from tests.ir.documents import (
    DROP,
    PLAIN,
    RECURRENCE,
    ROUTED,
    ROUTER,
    TURNS,
    WIDE,
    attention,
    edit,
    kv,
    layers,
    node,
    refused,
)

EXTRA = node("embedding", "tokens", "e", "extra", weight="embd")

FAULTS = [
    ("1", PLAIN, {"head": DROP}, "document: head is missing"),
    ("1", PLAIN, {"blocks": {}}, 'unknown key "blocks"; did you mean "block"?'),
    ("1", PLAIN, {"block.nodes.+": 7}, "block.nodes[4]: it must be an object"),
    ("1", PLAIN, {"kv.size": 1}, 'block.state[0] (kv): it has the unknown key "size"'),
    ("1", PLAIN, {"attention.scale": "1"}, "(attention): scale must be a number"),
    ("1", PLAIN, {"attention.heads": True}, "heads must be an integer"),
    ("1", PLAIN, {"attention.heads": 2.5}, "heads must be an integer"),
    ("1", WIDE, {"rope.theta": layers(1, None)}, "theta.per_layer[1] must be a number"),
    ("1", WIDE, {"moe_ffn.experts.up": DROP}, "experts.up is missing"),
    ("1", TURNS, {"tokenizer.specials.eot": "1"}, "tokenizer.specials.eot"),
    ("2", PLAIN, {"ir_version": 2, "novelty": 1}, "ir_version must be 0 or 1, not 2"),
    ("2", PLAIN, {"ir_version": True}, "ir_version"),
    ("3", PLAIN, {"model.ctx": DROP}, "model.ctx is missing"),
    ("3", PLAIN, {"model.d": 0}, "model.d"),
    ("3", PLAIN, {"block.repeat": 3}, "block.repeat is 3, but model.n_layers is 2"),
    ("4", PLAIN, {"add.op": "ad"}, 'block.nodes[3]: op "ad" is unknown; did you mean "add"?'),
    ("4", PLAIN, {"add.op": ["add"]}, "op"),
    ("4", PLAIN, {"add.alpha": 1}, '(add): it has the unknown key "alpha"'),
    ("4", ROUTED, {"attention.tensor_index": "application"}, '"tensor_index"'),
    ("5", WIDE, {"gelu.approx": "erf"}, 'approx must be "tanh" or "none", not "erf"'),
    ("5", WIDE, {"rope.pairing": layers("neox", "half")}, "pairing.per_layer[1]"),
    ("5", WIDE, {"moe_ffn.scoring": "relu"}, "scoring"),
    ("5", PLAIN, {"kv.dtype": "f16"}, "dtype"),
    ("5", ROUTED, {"kv.kv_rows": "shared"}, "kv_rows"),
    ("5", ROUTED, {"depth_route.route": "expert_choice"}, "route"),
    ("5", ROUTED, {"linear.tensor_index": "stored"}, "tensor_index"),
    ("6", WIDE, {"affine.scale": layers(1, 2, 3)}, "scale has 3 per_layer entries"),
    ("6", WIDE, {"shaw.relative_kv": layers({}, {})}, "relative_kv is structural"),
    ("6", PLAIN, {"linear.weight": layers("a", "b")}, "weight is structural"),
    ("6", PLAIN, {"kv.evict": layers(None, None)}, "evict is structural"),
    (
        "6",
        PLAIN,
        {"head.nodes.+": node("rms_row", "x", "r", eps=layers(1, 2))},
        "eps is given per layer outside",
    ),
    ("6", ROUTED, {"depth_route.step": layers(0, 1)}, "step has 2"),
    ("7", PLAIN, {"add.in": ["x"]}, "in must list 2 values, not 1"),
    ("7", PLAIN, {"add.out": ["x"]}, "out must be a name"),
    ("7", WIDE, {"rope.out": ["q"]}, "out must list 2"),
    ("7", WIDE, {"list.in": []}, "1 or more"),
    ("7", WIDE, {"expr.in": ["x"] * 24}, "1 to 23"),
    ("8", WIDE, {"affine.shift": DROP}, "(affine): shift is missing"),
    ("8", WIDE, {"mla_attention.k_b": DROP}, "k_b is missing"),
    ("8", WIDE, {"expr.expr": 1}, "expr must be a string"),
    ("9", WIDE, {"expr.expr": "x + b"}, '(expr): expr, column 5: "b" is not an input'),
    ("10", PLAIN, {"split.sizes": [8, 8]}, "sizes has 2 entries, but out has 3"),
    ("10", PLAIN, {"split.groups": 0}, "groups"),
    ("10", PLAIN, {"attention.kv_heads": layers(1, 3)}, "application 1: heads, 2, is not a multiple"),
    ("10", PLAIN, {"attention.sinks": -1}, "sinks"),
    ("10", PLAIN, {"attention.softcap": 0}, "softcap"),
    ("10", WIDE, {"rmsnorm.group": 0}, "group"),
    ("10", WIDE, {"rope.n_rot": 3}, "n_rot"),
    ("10", WIDE, {"rope.n_rot": 6}, "n_rot"),
    ("10", WIDE, {"rope.freq_scale": 1e-60}, "freq_scale"),
    ("10", WIDE, {"rope.attn_factor": -1}, "attn_factor"),
    ("10", WIDE, {"moe_ffn.top_k": 5}, "top_k, 5, is more"),
    ("10", WIDE, {"moe_ffn.top_k": 3}, "groups keeps 2 experts"),
    ("10", WIDE, {"moe_ffn.groups.n": 3}, "groups.n"),
    ("10", WIDE, {"moe_ffn.groups.top": 3}, "groups.top"),
    ("10", WIDE, {"conv1d_causal.kernel": 1}, "kernel"),
    ("11", PLAIN, {"kv.kind": "ring"}, "kind"),
    ("11", PLAIN, {"block.state.+": kv("kv")}, "declared twice"),
    ("11", PLAIN, {"block.state.+": kv("idle")}, "block.state[1] (idle)"),
    ("11", PLAIN, {"attention.state": "other"}, 'state "other"'),
    ("11", WIDE, {"attention.state": "ssm"}, "not a declared kv slot"),
    ("11", PLAIN, {"head.nodes.+": attention()}, "head.nodes[1] (attention)"),
    ("12", PLAIN, {"kv.max_len": DROP}, "max_len is missing"),
    ("12", WIDE, {"kv.window": 4}, "application 1: it needs a slot with window 0"),
    ("12", WIDE, {"latent.head_dim": 6}, "head_dim 8"),
    ("12", WIDE, {"latent.kv_heads": 2}, "kv_heads 1"),
    ("13", WIDE, {"ssm.op": "lstm"}, "op must be"),
    ("13", WIDE, {"ssm.op": "selective_scan"}, "whose op is selective_scan"),
    ("13", WIDE, {"ssm.dtype": "f16"}, "dtype"),
    ("13", WIDE, {"ssm.tensors": []}, "tensors"),
    ("13", WIDE, {"ssm.tensors.0.init": False}, "tensors[0].init"),
    ("13", WIDE, {"ssm.tensors.0.init": "body"}, "must be 0"),
    ("13", WIDE, {"conv.tensors.0.shape": [3, 8]}, '{"x": [2, 8]}'),
    ("13", WIDE, {"sums.tensors.+": {"name": "num", "shape": [2, 4], "init": 0}}, "has the tensors"),
    ("13", WIDE, {"selective_scan.d_state": layers(4, 5)}, "application 1"),
    ("14", PLAIN, {"attention.causal": layers(True, False)}, "causal.per_layer[1] must be true"),
    ("14", WIDE, {"linear_attention.causal": 1}, "causal"),
    ("14", WIDE, {"mla_attention.causal": False}, "causal"),
    ("15", TURNS, {"attention.window": layers(0, 4), "kv.window": layers(0, 4)}, "window and sinks"),
    ("15", TURNS, {"kv.window": 4}, "block.state[0] (kv)"),
    ("15", TURNS, {"embedding.state_weight": DROP}, "state_weight"),
    ("16", TURNS, {"attention.mask": layers("turn_state", "causal")}, "application 1: mask"),
    ("16", WIDE, {"latent.evict": "turn_state"}, "(mla_attention)"),
    ("17", TURNS, {"embed.nodes.+": EXTRA | {"state_weight": "more"}}, "embed.nodes[1] (embedding)"),
    ("17", PLAIN, {"block.nodes.+": EXTRA | {"state_weight": "more"}}, "state_weight"),
    ("17", TURNS, {"embedding.state_weight": "state.{i}"}, "state_weight cannot hold {i}"),
    ("17a", PLAIN, {"output.tied_to": "blk.{i}.w"}, "tied_to"),
    ("17a", WIDE, {"moe_ffn.experts.up": "{i}.{i}"}, "experts.up"),
    ("17a", PLAIN, {"add.in": ["x", "pos"]}, 'in[1] cannot be the graph input "pos"'),
    ("17a", WIDE, {"rope.in": ["q", "k", "v"]}, 'in[2] must be "pos"'),
    ("17a", PLAIN, {"add.out": "tokens"}, "out cannot"),
    ("17a", PLAIN, {"block.nodes.+": attention()}, "already read by block.nodes[2]"),
    ("17a", ROUTED, {"add.in": ["x", "depth"]}, "depth report"),
    ("17a", ROUTED, {"output.in": ["depth"]}, "depth report"),
    ("17a", ROUTED, {"block.nodes.+": EXTRA}, '"tokens"'),
    ("18", ROUTED, {"block.weight_index": [0, 1, 1, 2]}, "weight_index"),
    ("18", ROUTED, {"block.weight_index": layers(0, 1)}, "weight_index has 2 entries"),
    ("18", ROUTED, {"block.weight_index": layers(0, 1, 1, -1)}, "weight_index.per_layer[3]"),
    ("18", ROUTED, {"block.weight_index": layers(0, 2, 2, 2_000_000_000)}, "stored layer 1"),
    ("19", PLAIN, {"linear.tensor_index": "application"}, "tensor_index"),
    ("19", ROUTED, {"output.tensor_index": "application"}, "head.nodes[0]"),
    ("20", ROUTED, {"block.nodes.+": ROUTER}, "block.nodes[5] (depth_route)"),
    ("20", ROUTED, {"head.nodes.+": ROUTER}, "head.nodes[1] (depth_route)"),
    ("20", ROUTED, {"depth_route.n_rec": 0}, "n_rec"),
    ("20", ROUTED, {"depth_route.out": DROP}, "out is missing"),
    ("20", ROUTED, {"depth_route.weight": "rec.{k}"}, "weight"),
    ("20", ROUTED, {"depth_route.step": 0}, "step must be given per layer"),
    *(
        ("20", ROUTED, {"depth_route.step": layers(*steps)}, "step must climb")
        for steps in [(0, -1, 1, -1), (1, 0, -1, -1), (0, 0, 1, -1), (0, 1, 0, 1), (-1,) * 4, (0, 1, 2, 3)]
    ),
    ("21", ROUTED, {"kv.kv_rows": DROP}, "kv_rows"),
    ("21", ROUTED, {"block.state": [], "block.nodes": [ROUTER]}, "no kv slot"),
    ("22", ROUTED, {"kv.kv_from": layers(0, 1, 1, 3)}, "kv_from"),
    ("23", ROUTED, {"attention.mask": "turn_state"}, "mask"),
    ("23", ROUTED, {"embed.nodes.+": node("list", "x", "bank")}, "embed.nodes[1] (list)"),
    ("31", WIDE, {"recurrence.index.h": 0}, "index.h"),
    ("31", WIDE, {"recurrence.update": DROP}, "update is missing"),
    ("32", WIDE, {"recurrence.readout": "y[h] = s[h,e]"}, "(recurrence): readout, column 12"),
    ("33", WIDE, {"memory.op": "ssm_scan"}, "whose op is ssm_scan"),
    ("33", WIDE, {"memory.tensors.1": DROP}, "has the tensors"),
    ("33", WIDE, {"memory.tensors.0.init": 0}, 'must be "body"'),
    ("33", WIDE, {"memory.tensors.1.init": "body"}, "must be 0"),
    ("33", WIDE, {"block.nodes.+": RECURRENCE}, "already read"),
    ("36", PLAIN, {"add.in": ["x", "z"]}, 'block.nodes[3] (add): in[1] is "z"'),
    ("36", PLAIN, {"linear.in": ["a"]}, "block.nodes[0]"),
    ("36", PLAIN, {"embedding.out": "e"}, '"x"'),
    ("36", PLAIN, {"output.out": "scores"}, '"logits"'),
    ("36", WIDE, {"gelu.apply": False}, "(scale)"),
    ("36", WIDE, {"moe_ffn.in": ["y2"]}, "application 1"),
    ("36", ROUTED, {"embed.nodes.+": EXTRA, "add.in": ["x", "e"]}, "out of a step"),
    ("36", ROUTED, {"output.in": ["a"]}, "in the block"),
    ("37", WIDE, {"append.in": ["x", "y"]}, "in[0] must be a list"),
    ("37", WIDE, {"add.in": ["x", "bank"]}, "in[1] must be a tensor"),
    ("37", PLAIN, {"head.nodes.+": node("list", "x", "logits")}, "not a list"),
    ("39", WIDE, {"attention.position_bias.buckets": []}, "position_bias.buckets"),
    ("39", WIDE, {"attention.position_bias.buckets": [0, -1]}, "position_bias.buckets[1]"),
    ("39", WIDE, {"attention.position_bias.scale": 1}, '"scale"'),
    ("40", WIDE, {"shaw.relative_kv.key": DROP}, "relative_kv.key is missing"),
    ("40", WIDE, {"shaw.relative_kv.max_distance": -1}, "relative_kv.max_distance"),
    ("40", WIDE, {"attention.relative_kv": {"key": "k", "max_distance": 0}}, "position_bias"),
    ("41", WIDE, {"rope.freq_factors": 2}, "freq_factors"),
    ("41", WIDE, {"rope.freq_factors.original_ctx": DROP}, "freq_factors.original_ctx"),
    ("41", WIDE, {"rope.freq_factors": [1, 2, 3]}, "n_rot / 2 is 2"),
    ("41", WIDE, {"rope.freq_factors": [1, 0]}, "freq_factors[1]"),
    ("43", PLAIN, {"output.apply": True}, "apply"),
    ("43", PLAIN, {"add.apply": layers(1, 0)}, "apply.per_layer[0]"),
    ("43", ROUTED, {"add.apply": True}, "depth_route"),
]


@pytest.mark.parametrize(
    ("rule", "base", "changes", "words"), FAULTS, ids=[f"{fault[0]}-{'-'.join(fault[2])}" for fault in FAULTS]
)
def test_a_fault_is_refused_under_its_rule(rule, base, changes, words):
    with refused(rule, words):
        parse_document(edit(base, changes))


@pytest.mark.parametrize("text", ["", "[]", "null", '{"a": 1,}', '{"a": NaN}', b"\xff{}", '{"_": "\udcff"}'])
def test_rule_1_refuses_what_is_not_a_json_object(text):
    with refused("1"):
        parse_document(text)


@pytest.mark.parametrize(
    ("member", "where"),
    [
        ('"ir_version": 1', "document"),
        ('"op": "add"', "block.nodes[3]"),
        ('"_label": "kv"', "block.state[0]"),
    ],
)
def test_rule_35_refuses_a_repeated_member(member, where):
    with refused("35", f"{where}: {member.partition(':')[0]} appears twice"):
        parse_document(json.dumps(PLAIN).replace(member, f"{member}, {member}"))


@pytest.mark.parametrize(
    ("base", "changes"),
    [
        (PLAIN, {"ir_version": 0, "model.dtype": DROP}),
        (PLAIN, {"attention.heads": 2.0}),
        (PLAIN, {"attention.window": layers(0, 0), "kv.heads": 7}),
        (PLAIN, {"block.state": DROP, "block.nodes": []}),
        (PLAIN, {"output.in": ["a"]}),
        (PLAIN, {"modes": {"_note": 1}, "inputs": ["tokens", {"name": "pos"}]}),
        (WIDE, {"rope.theta._note": [], "recurrence.index._note": "prose"}),
        (WIDE, {"moe_ffn.in": ["y"]}),  # first runs in application 1, and reads what application 0 wrote
        (WIDE, {"shaw.relative_kv.value": None, "rope.freq_factors": [1, 2]}),
        (ROUTED, {"depth_route.step": layers(0, 0, 1, 1)}),
        (ROUTED, {"embed.nodes.+": EXTRA, "output.in": ["e"]}),
        (TURNS, {"kv.evict": DROP, "attention.mask": layers("turn_state", "causal")}),
    ],
)
def test_a_near_miss_is_accepted(base, changes):
    source = edit(base, changes)
    assert parse_document(source).json == source
