"""Qwen3.5: gated DeltaNet in most layers and gated attention in the rest, dense or with experts."""

from jaxir.convert.architectures import feed_forward, nodes, rope
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json, node, only_in, projection, rms_norm
from jaxir.convert.architectures.recurrences import recurrence, slots

RECURRENT = "attention.recurrent_layers"


def build(keys: Keys) -> Json:
    return _document(keys, feed_forward.gated(keys))


def build_moe(keys: Keys) -> Json:
    shared = feed_forward.shared_expert(
        keys,
        projection(keys, "h2", "ffn_gate_inp_shexp", "sgate"),
        node("sigmoid", "sgate", "sgate"),
        node("mul_col", "sf sgate", "sf"),
    )
    return _document(keys, [feed_forward.experts(keys, renormalise=True), *shared])


def _document(keys: Keys, mixing: list[Json]) -> Json:
    recurrent = keys.pattern(RECURRENT, keys.size("full_attention_interval", 4), keys.layers)
    block = [
        rms_norm(keys, "x", BLOCK + "attn_norm", "h"),
        *(only_in(recurrent, _delta_net(keys, recurrent.index(True))) if any(recurrent) else []),
        *([] if all(recurrent) else only_in([not each for each in recurrent], _attention(keys))),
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
    return [
        *(projection(keys, "h", f"attn_{x}", x) for x in "qkv"),
        node("split", "q", "q z", sizes=[keys.head_dim] * 2, groups=keys.heads),
        *nodes.head_norms(keys),
        rope.rotation(keys, "neox", **rope.scaling(keys)),
        nodes.attention(keys),
        node("expr", "a z", "a", expr="x * sigmoid(a)"),
        projection(keys, "a", "attn_output", "o"),
    ]


def _delta_net(keys: Keys, layer: int) -> list[Json]:
    key_heads, heads = keys.size("ssm.group_count"), keys.size("ssm.time_step_rank")
    key_size, width = keys.size("ssm.state_size"), keys.size("ssm.inner_size")
    if heads % key_heads or width % heads:
        raise keys.unsupported(f"{key_heads} key heads and {heads} value heads over a width of {width}")
    sizes = [key_heads * key_size, key_heads * key_size, width]
    filters = {"weight": BLOCK + "ssm_conv1d.weight", "bias": None, "kernel": keys.size("ssm.conv_kernel")}

    def pair(joined: str, names: str, outs: str, widths: list[int]) -> list[Json]:
        """Two projections of h, which some files store as one matrix."""
        if keys.has(f"{BLOCK}{joined}.weight", layer):
            return [projection(keys, "h", joined, joined), node("split", joined, outs, sizes=widths)]
        return [projection(keys, "h", *each) for each in zip(names.split(), outs.split(), strict=True)]

    return [
        *pair("attn_qkv_gate", "attn_qkv attn_gate", "qkv z", [sum(sizes), width]),
        *pair("ssm_beta_alpha", "ssm_beta ssm_alpha", "beta alpha", [heads, heads]),
        node("conv1d_causal", "qkv", "qkv", state="conv", channels=sum(sizes), **filters),
        node("silu", "qkv", "qkv"),
        node("split", "qkv", "q k v", sizes=sizes),
        _delta_rule({"g": heads // key_heads, "h": key_heads, "i": key_size, "j": width // heads}),
        rms_norm(keys, "y", BLOCK + "ssm_norm", "y", group=width // heads),
        node("silu", "z", "z"),
        node("mul", "y z", "y"),
        projection(keys, "y", "ssm_out", "o"),
    ]


def _delta_rule(index: dict[str, int]) -> Json:
    """The value heads [g,h], for every g, share the query and key of head h."""
    return recurrence(
        "q k v alpha beta",
        "y",
        state="delta",
        index=index,
        inputs=["q[h,i]", "k[h,i]", "v[g,h,j]", "alpha[g,h]", "beta[g,h]"],
        weights={"a[g,h]": BLOCK + "ssm_a", "bias[g,h]": BLOCK + "ssm_dt.bias"},
        let=[
            f"q_length[h] = sqrt({index['i']} * (sum(i, q[h,i] * q[h,i]) + 1e-6))",
            "k_length[h] = sqrt(sum(i, k[h,i] * k[h,i]) + 1e-6)",
            "query[h,i] = q[h,i] / q_length[h]",
            "key[h,i] = k[h,i] / k_length[h]",
            "dt[g,h] = alpha[g,h] + bias[g,h]",
            "decay[g,h] = exp(a[g,h] * (relu(dt[g,h]) + log(1 + exp(-abs(dt[g,h])))))",
            "rate[g,h] = sigmoid(beta[g,h])",
            "held[g,h,j] = sum(i, key[h,i] * s[g,h,i,j])",
        ],
        update=[
            "s[g,h,i,j] = decay[g,h] * s[g,h,i,j] - decay[g,h] * rate[g,h] * key[h,i] * held[g,h,j]"
            " + rate[g,h] * key[h,i] * v[g,h,j]"
        ],
        readout="y[g,h,j] = sum(i, query[h,i] * s[g,h,i,j])",
    )
