"""The gated feed-forward layers. Each reads h2 and, unless told otherwise, writes f."""

from typing import Any

from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json, node, projection

SILU = node("silu", "g", "g")


def gated(keys: Keys, activation: Json = SILU, suffix: str = "", out: str = "f") -> list[Json]:
    return [
        projection(keys, "h2", f"ffn_gate{suffix}", "g"),
        projection(keys, "h2", f"ffn_up{suffix}", "u"),
        activation,
        node("mul", "g u", "gu"),
        projection(keys, "gu", f"ffn_down{suffix}", out),
    ]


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
