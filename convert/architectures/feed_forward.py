"""The gated feed-forward layers. Each reads h2 and, unless told otherwise, writes f."""

from typing import Any

from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json, node, only_in, projection

SILU = node("silu", "g", "g")
SOFTMAX, SIGMOID = 1, 2  # the values of expert_gating_func


def gated(keys: Keys, activation: Json = SILU, suffix: str = "", out: str = "f") -> list[Json]:
    return [
        projection(keys, "h2", f"ffn_gate{suffix}", "g"),
        projection(keys, "h2", f"ffn_up{suffix}", "u"),
        activation,
        node("mul", "g u", "gu"),
        projection(keys, "gu", f"ffn_down{suffix}", out),
    ]


def joined(keys: Keys) -> list[Json]:
    """`gated`, where ffn_up holds the gate's rows before its own."""
    return [
        projection(keys, "h2", "ffn_up", "gu2"),
        node("split", "gu2", "g u", sizes=[keys.integer("feed_forward_length")] * 2),
        SILU,
        node("mul", "g u", "gu"),
        projection(keys, "gu", "ffn_down", "f"),
    ]


def dense_then_experts(keys: Keys, usual_gating: int) -> list[Json]:
    """DeepSeek's mixture, after a few dense layers. `usual_gating` holds where the file names none."""
    if (gating := keys.integer("expert_gating_func", 0) or usual_gating) not in (SOFTMAX, SIGMOID):
        raise keys.unsupported(f"expert_gating_func {gating}")
    dense = [i < keys.integer("leading_dense_block_count", 0) for i in range(keys.layers)]
    branches = only_in(dense, gated(keys)) if any(dense) else []
    if not all(dense):
        branches += only_in([not each for each in dense], _mixture(keys, gating, first=sum(dense)))
    return branches


def shared_expert(keys: Keys, *weighting: Json) -> list[Json]:
    """Adds sf, the output of an expert that every token visits, to that of the others."""
    return [*gated(keys, suffix="_shexp", out="sf"), *weighting, node("add", "f sf", "f")]


def experts(keys: Keys, renormalise: bool, **routing: Any) -> Json:
    routing |= groups(keys.extra)
    if _has_fused_experts(keys):
        if routing or not renormalise:
            raise keys.unsupported("the experts' gate and up matrices in one tensor")
        return free_experts(keys, "x * sigmoid(x) * a")
    return node(
        "moe_ffn",
        "h2",
        "f",
        router=BLOCK + "ffn_gate_inp.weight",
        experts={part: f"{BLOCK}ffn_{part}_exps.weight" for part in ("gate", "up", "down")},
        n_experts=keys.integer("expert_count"),
        top_k=keys.integer("expert_used_count"),
        gate_norm="renorm" if renormalise else "raw",
        activation="silu",
        **routing,
    )


def groups(keys: Keys) -> Json:
    """The attribute that keeps a token to the experts of its best groups, if the file has groups."""
    if (count := keys.integer("expert_group_count", 1)) <= 1:
        return {}
    return {"groups": {"n": count, "top": keys.integer("expert_group_used_count", 1)}}


def free_experts(keys: Keys, gate: str, reads: str = "h2 h2", out: str = "f") -> Json:
    """Experts that `moe_ffn` cannot describe. `gate` is an `expr`, and the router reads the second value."""
    if groups(keys):
        raise keys.unsupported("an expert_group_count above 1")

    def part(name: str) -> Json:
        weight, bias = (f"{BLOCK}ffn_{name}.{ending}" for ending in ("weight", "bias"))
        return {"weight": weight, "bias": bias if keys.has(bias) else None}

    parts = {"router": part("gate_inp"), "down": part("down_exps"), "up": part("gate_up_exps")}
    if not _has_fused_experts(keys):
        parts |= {"gate": part("gate_exps"), "up": part("up_exps")}
    return node("experts", reads, out, **parts, top_k=keys.integer("expert_used_count"), expr=gate)


def _has_fused_experts(keys: Keys) -> bool:
    return any(keys.extra.has(BLOCK + "ffn_gate_up_exps.weight", i) for i in range(keys.layers))


def _mixture(keys: Keys, gating: int, first: int) -> list[Json]:
    routing: Json = {"scoring": "sigmoid"} if gating == SIGMOID else {}
    if keys.has(BLOCK + "exp_probs_b.bias", first):
        routing["selection_bias"] = BLOCK + "exp_probs_b.bias"
    routing |= groups(keys)
    mixture = [experts(keys, keys.flag("expert_weights_norm", False), **routing)]
    if (scale := keys.number("expert_weights_scale", 1) or 1) != 1:
        mixture.append(node("affine", "f", "f", scale=scale, shift=0))
    if keys.has(BLOCK + "ffn_gate_shexp.weight", first):
        mixture += shared_expert(keys)
    return mixture
