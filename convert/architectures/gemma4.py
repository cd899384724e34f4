"""Gemma 4. Its global layers have heads of their own size, and its last layers may reuse earlier keys.

The small models give every layer an embedding of its own, and one model has experts beside its dense layer.
"""

import math
from collections.abc import Iterator

from jaxir.convert.architectures import decoder, feed_forward, gemma, nodes, rope, windows
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json, linear, node, only_in, per_layer, rms_norm

PERIOD = 6
_GATED_GELU = f"0.5 * x * (1 + tanh({math.sqrt(2 / math.pi)} * (x + 0.044715 * x * x * x))) * a"


def build(keys: Keys) -> Json:
    embed = gemma.embedding(keys)
    slot, attention = _attention(keys)
    dense = feed_forward.gated(keys, gemma.GELU)
    mixture = _mixture(keys) if keys.has(BLOCK + "ffn_gate_inp.weight") else []
    block = decoder.residual_block(
        keys, attention, [*dense, *mixture, rms_norm(keys, "f", BLOCK + "post_ffw_norm", "f")]
    )
    if size := keys.integer("embedding_length_per_layer_input", 0):
        embed += _embed_for_layers(keys, size)
        block += _add_own_embedding(keys, size)
    if keys.has(BLOCK + "layer_output_scale.weight"):
        # `scale` wants a weight for each column, so the one number goes through a column of ones.
        embed += [node("slice", "x", "one", start=0, size=1), node("expr", "one", "one", expr="1")]
        block += [
            node("scale", "one", "factor", weight=BLOCK + "layer_output_scale.weight"),
            node("mul_col", "x factor", "x"),
        ]
    head = gemma.head(keys, keys.number("final_logit_softcapping", 0))
    return nodes.document(keys, embed, [slot], block, head)


def spare(keys: Keys) -> Iterator[str]:
    """The published models keep weights for the keys and values of layers that make none."""
    for layer in range(_layers_with_keys(keys), keys.layers):
        yield from (f"blk.{layer}.attn_{name}." for name in ("k", "v", "k_norm"))


def _layers_with_keys(keys: Keys) -> int:
    return max(keys.layers - keys.integer("attention.shared_kv_layers", 0), 0)


def _attention(keys: Keys) -> tuple[Json, list[Json]]:
    local = windows.pattern(keys, PERIOD)
    own = [i < _layers_with_keys(keys) for i in range(keys.layers)]
    has_values = [makes and keys.has(BLOCK + "attn_v.weight", i) for i, makes in enumerate(own)]
    kv_heads = keys.integers("attention.head_count_kv", keys.heads)
    size = per_layer(keys.size("attention.key_length_swa") if each else keys.head_dim for each in local)
    window = per_layer(keys.integer("attention.sliding_window") if each else 0 for each in local)
    shape = {"heads": keys.heads, "kv_heads": per_layer(kv_heads), "head_dim": size}

    def projected(x: str) -> Json:
        return nodes.projection(keys, "h", f"attn_{x}", x)

    def as_value(x: str) -> Json:
        return node("unit_rms", x, "v", group=size, eps=keys.number("attention.layer_norm_rms_epsilon"))

    turned_keys = per_layer(count if makes else 1 for count, makes in zip(kv_heads, own, strict=True))
    reach = {"causal": True, "window": window, "sinks": 0, "shared": per_layer(not makes for makes in own)}
    return nodes.kv_slot(keys, window, shape), [
        projected("q"),
        *only_in(own, [projected("k")]),
        *only_in(has_values, [projected("v"), as_value("v")]),
        *only_in([makes and not has for makes, has in zip(own, has_values, strict=True)], [as_value("k")]),
        rms_norm(keys, "q", BLOCK + "attn_q_norm", "q", group=size),
        *only_in(own, [rms_norm(keys, "k", BLOCK + "attn_k_norm", "k", group=size)]),
        # `rope` turns two values. Where there are no keys, one head of the queries stands in.
        *only_in([not makes for makes in own], [node("slice", "q", "k", start=0, size=size)]),
        *_rotations(keys, local, turned_keys),
        node("attention", "q k v", "a", state="kv", scale=1, **shape, **reach),
        nodes.projection(keys, "a", "attn_output", "o"),
        rms_norm(keys, "o", BLOCK + "post_attention_norm", "o"),
    ]


def _rotations(keys: Keys, local: list[bool], kv_heads: Json) -> list[Json]:
    def rotation(suffix: str, theta: float, **scaling: Json) -> Json:
        size = keys.size(f"attention.key_length{suffix}")
        shape = {"heads": keys.heads, "kv_heads": kv_heads, "head_dim": size}
        turns = {
            "n_rot": keys.size(f"rope.dimension_count{suffix}", size),
            "theta": keys.number(f"rope.freq_base{suffix}", theta),
        }
        return node("rope", "q k pos", "q k", rope_heads="all", pairing="neox", **shape, **turns, **scaling)

    return [
        *only_in(local, [rotation("_swa", 1e4)]),
        *only_in([not each for each in local], [rotation("", 1e6, **rope.scaling(keys))]),
    ]


def _mixture(keys: Keys) -> list[Json]:
    """Adds the experts' output to f. They and their router each normalise x in their own way."""
    return [
        rms_norm(keys, "f", BLOCK + "post_ffw_norm_1", "f"),
        rms_norm(keys, "x", "", "r") | {"weight": BLOCK + "ffn_gate_inp.scale"},
        node("affine", "r", "r", scale=1 / math.sqrt(keys.width), shift=0),
        rms_norm(keys, "x", BLOCK + "pre_ffw_norm_2", "h2"),
        feed_forward.free_experts(keys, _GATED_GELU, "h2 r", "e") | {"scales": BLOCK + "ffn_down_exps.scale"},
        rms_norm(keys, "e", BLOCK + "post_ffw_norm_2", "e"),
        node("add", "f e", "f"),
    ]


def _embed_for_layers(keys: Keys, size: int) -> list[Json]:
    """Writes `embeddings`, which holds those of all layers side by side."""
    return [
        node("embedding", "tokens", "looked_up", weight="per_layer_token_embd.weight"),
        linear("x", "per_layer_model_proj", "projected"),
        node("affine", "projected", "projected", scale=1 / math.sqrt(keys.width), shift=0),
        rms_norm(keys, "projected", "per_layer_proj_norm", "projected", group=size),
        node("expr", "looked_up projected", "embeddings", expr=f"(x * sqrt({size}) + a) * sqrt(0.5)"),
    ]


def _add_own_embedding(keys: Keys, size: int) -> list[Json]:
    return [
        node("slice", "embeddings", "own", start=per_layer(i * size for i in range(keys.layers)), size=size),
        linear("x", BLOCK + "inp_gate", "g"),
        gemma.GELU,
        node("mul", "g own", "own"),
        linear("own", BLOCK + "proj", "p"),
        rms_norm(keys, "p", BLOCK + "post_norm", "p"),
        node("add", "x p", "x"),
    ]
