"""Shorthands for the nodes that architectures have in common."""

from typing import Any

from jaxir.convert.architectures.keys import Keys
from jaxir.errors import JaxirError

Json = dict[str, Any]

BLOCK = "blk.{i}."


def node(op: str, inputs: str, out: str, **attributes: Any) -> Json:
    """Names are separated by spaces."""
    return {"op": op, "in": inputs.split(), **attributes, "out": out.split() if " " in out else out}


def linear(x: str, name: str, out: str, bias: bool = False) -> Json:
    return node("linear", x, out, weight=f"{name}.weight", bias=f"{name}.bias" if bias else None)


def rms_norm(keys: Keys, x: str, name: str, out: str, **more: Any) -> Json:
    eps = keys.number("attention.layer_norm_rms_epsilon")
    return node("rmsnorm", x, out, weight=f"{name}.weight", eps=eps, **more)


def layer_norm(keys: Keys, x: str, name: str, out: str) -> Json:
    eps = keys.number("attention.layer_norm_epsilon")
    return node("layernorm", x, out, weight=f"{name}.weight", bias=f"{name}.bias", eps=eps)


def embedding() -> Json:
    return node("embedding", "tokens", "x", weight="token_embd.weight")


def output(keys: Keys) -> Json:
    tie = {} if keys.has("output.weight") else {"tied_to": "token_embd.weight"}
    return linear("h", "output", "logits") | tie


def heads(keys: Keys) -> Json:
    return {"heads": keys.heads, "kv_heads": keys.kv_heads, "head_dim": keys.head_dim}


def split_qkv(keys: Keys) -> Json:
    return node(
        "split", "qkv", "q k v", sizes=[n * keys.head_dim for n in (keys.heads, keys.kv_heads, keys.kv_heads)]
    )


def rope(keys: Keys, pairing: str, **overrides: Any) -> Json:
    settings = {
        "n_rot": keys.integer("rope.dimension_count", keys.head_dim),
        "theta": keys.number("rope.freq_base", 10000),
        "rope_heads": "all",
        "pairing": pairing,
    }
    return node("rope", "q k pos", "q k", **heads(keys) | settings | overrides)


def rope_scaling(keys: Keys) -> Json:
    """Llama 3's stored factors and linear scaling, as attributes of `rope`."""
    scaling: Json = {}
    if keys.has("rope_freqs.weight"):
        scaling["freq_factors"] = "rope_freqs.weight"
    if (kind := keys.text("rope.scaling.type", "none")) == "linear":
        scaling["freq_scale"] = 1 / (keys.number("rope.scaling.factor", 1) or 1)
    elif kind != "none":
        raise JaxirError(f"the RoPE scaling {kind!r} is not supported for {keys.architecture}; 'linear' is")
    if scaling:
        keys.beyond_appendix("RoPE scaling")
    return scaling


def attention(keys: Keys, window: Any = 0, **overrides: Any) -> Json:
    settings = {"causal": True, "scale": keys.head_dim**-0.5, "window": window, "sinks": 0}
    return node("attention", "q k v", "a", state="kv", **heads(keys) | settings | overrides)


def kv_slot(keys: Keys, window: Any = 0) -> Json:
    return {
        "name": "kv",
        "kind": "kv",
        **heads(keys),
        "max_len": keys.ctx,
        "window": window,
        "sinks": 0,
        "dtype": "f32",
    }


def document(
    keys: Keys, embed: list[Json], state: list[Json], block: list[Json], head: list[Json], ctx: int = 0
) -> Json:
    return {
        "ir_version": 1,
        "family_hint": keys.architecture,
        "model": {
            "vocab": keys.vocab,
            "d": keys.width,
            "n_layers": keys.layers,
            "ctx": ctx or keys.ctx,
            "dtype": "f32",
        },
        "embed": {"nodes": embed},
        "block": {"repeat": keys.layers, "state": state, "nodes": block},
        "head": {"nodes": head},
    }
