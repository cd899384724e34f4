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


def routed_experts(keys: Keys, gate: str, out: str = "f") -> Json:
    """Experts that `moe_ffn` cannot describe. The router's logits are in route, and `gate` is an `expr`."""

    def part(name: str) -> Json:
        weight, bias = (f"{BLOCK}ffn_{name}_exps.{ending}" for ending in ("weight", "bias"))
        return {"weight": weight, "bias": bias if keys.has(bias) else None}

    fused = keys.has(BLOCK + "ffn_gate_up_exps.weight")
    parts = {"up": part("gate_up")} if fused else {"gate": part("gate"), "up": part("up")}
    top_k = keys.integer("expert_used_count")
    return node("experts", "h2 route", out, **parts, down=part("down"), top_k=top_k, expr=gate)
