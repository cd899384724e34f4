"""Shorthands for the nodes that architectures have in common."""

import math
from collections.abc import Iterable
from typing import Any

from jaxir.convert.architectures.keys import Keys

Json = dict[str, Any]

BLOCK = "blk.{i}."


def node(op: str, inputs: str, out: str, **attributes: Any) -> Json:
    """Names are separated by spaces."""
    return {"op": op, "in": inputs.split(), **attributes, "out": out.split() if " " in out else out}


def linear(x: str, name: str, out: str, bias: bool = False) -> Json:
    return node("linear", x, out, weight=f"{name}.weight", bias=f"{name}.bias" if bias else None)


def projection(keys: Keys, x: str, name: str, out: str, bias: bool = False) -> Json:
    """A block's matrix. It has a bias if the specification says so, and else if the file has one."""
    return linear(x, BLOCK + name, out, bias or keys.extra.has(f"{BLOCK}{name}.bias"))


def per_layer(values: Iterable[Any]) -> Json:
    return {"per_layer": list(values)}


def only_in(layers: list[bool], branch: list[Json]) -> list[Json]:
    """Nodes that run in some of the layers."""
    return branch if all(layers) else [each | {"apply": per_layer(layers)} for each in branch]


def rms_norm(keys: Keys, x: str, name: str, out: str, **more: Any) -> Json:
    eps = keys.number("attention.layer_norm_rms_epsilon")
    return node("rmsnorm", x, out, weight=f"{name}.weight", eps=eps, **more)


def layer_norm(keys: Keys, x: str, name: str, out: str) -> Json:
    eps = keys.number("attention.layer_norm_epsilon")
    return node("layernorm", x, out, weight=f"{name}.weight", bias=f"{name}.bias", eps=eps)


def embedding() -> Json:
    return node("embedding", "tokens", "x", weight="token_embd.weight")


def output(keys: Keys, out: str = "logits") -> Json:
    tie = {} if keys.has("output.weight") else {"tied_to": "token_embd.weight"}
    return linear("h", "output", out, keys.extra.has("output.bias")) | tie


def rms_head(keys: Keys, out: str = "logits") -> list[Json]:
    return [rms_norm(keys, "x", "output_norm", "h"), output(keys, out)]


def heads(keys: Keys) -> Json:
    return {"heads": keys.heads, "kv_heads": keys.kv_heads, "head_dim": keys.head_dim}


def split_qkv(keys: Keys) -> Json:
    return node(
        "split", "qkv", "q k v", sizes=[n * keys.head_dim for n in (keys.heads, keys.kv_heads, keys.kv_heads)]
    )


def qkv(keys: Keys, bias: bool = False, reads: str = "h") -> list[Json]:
    """Writes q, k and v. llama.cpp's converter joins their matrices on request."""
    if keys.extra.has(BLOCK + "attn_qkv.weight"):
        return [projection(keys, reads, "attn_qkv", "qkv"), split_qkv(keys)]
    return [projection(keys, reads, f"attn_{x}", x, bias) for x in "qkv"]


def head_norms(keys: Keys) -> list[Json]:
    return [rms_norm(keys, x, f"{BLOCK}attn_{x}_norm", x, group=keys.head_dim) for x in "qk"]


def attention(keys: Keys, window: Any = 0, **overrides: Any) -> Json:
    settings = {"causal": True, "scale": 1 / math.sqrt(keys.head_dim), "window": window, "sinks": 0}
    return node("attention", "q k v", "a", state="kv", **heads(keys) | settings | overrides)


def kv_slot(keys: Keys, window: Any = 0, shape: Json | None = None) -> Json:
    reach = {"max_len": keys.ctx, "window": window, "sinks": 0}
    return {"name": "kv", "kind": "kv", **(shape or heads(keys)), **reach, "dtype": "f32"}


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
