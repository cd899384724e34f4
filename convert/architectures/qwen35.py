"""Qwen3.5 and Qwen3-Next: gated DeltaNet in most layers, gated attention in the rest, and maybe experts."""

from jaxir.convert.architectures import delta_net, feed_forward, hybrid, nodes, rope
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json, node, only_in, projection, rms_norm
from jaxir.convert.architectures.recurrences import slots

RECURRENT = "attention.recurrent_layers"


def build(keys: Keys) -> Json:
    return _document(keys, feed_forward.gated(keys))


def build_moe(keys: Keys) -> Json:
    dense = (keys.has(BLOCK + "ffn_up.weight", layer) for layer in range(keys.layers))
    layers = [feed_forward.gated if each else _mixture for each in dense]
    return _document(keys, hybrid.alternatives(keys, layers))


def _mixture(keys: Keys) -> list[Json]:
    shared = feed_forward.shared_expert(
        keys,
        projection(keys, "h2", "ffn_gate_inp_shexp", "sgate"),
        node("sigmoid", "sgate", "sgate"),
        node("mul_col", "sf sgate", "sf"),
    )
    return [feed_forward.experts(keys, keys.flag("expert_weights_norm", True)), *shared]


def _document(keys: Keys, mixing: list[Json]) -> Json:
    recurrent = keys.pattern(RECURRENT, keys.size("full_attention_interval", 4), keys.layers)
    attends = [not each for each in recurrent]
    block = [
        rms_norm(keys, "x", BLOCK + "attn_norm", "h"),
        *(only_in(recurrent, delta_net.mixer(keys.among(recurrent))) if any(recurrent) else []),
        *(only_in(attends, _attention(keys.among(attends))) if any(attends) else []),
        node("add", "x o", "x"),
        rms_norm(keys, "x", BLOCK + "post_attention_norm", "h2"),
        *mixing,
        node("add", "x f", "x"),
    ]
    state = slots(block) + ([] if all(recurrent) else [nodes.kv_slot(keys)])
    return nodes.document(keys, [nodes.embedding()], state, block, nodes.rms_head(keys))


def _attention(keys: Keys) -> list[Json]:
    """For text, the three axes of its multimodal RoPE hold one position, which makes it the usual one."""
    if (order := keys.extra.text("rope.section_order", "tyxz")) != "tyxz":
        raise keys.unsupported(f"the rope.section_order {order!r}")
    projections = nodes.qkv(keys)
    if projections[-1]["op"] == "split":
        projections[-1]["sizes"][0] *= 2  # q holds the gate too
    return [
        *projections,
        node("split", "q", "q z", sizes=[keys.head_dim] * 2, groups=keys.heads),
        *nodes.head_norms(keys),
        rope.rotation(keys, "neox", **rope.scaling(keys)),
        nodes.attention(keys),
        node("expr", "a z", "a", expr="x * sigmoid(a)"),
        projection(keys, "a", "attn_output", "o"),
    ]
