"""Nemotron-H: each layer is one of Mamba-2, attention without positions, an MLP and a mixture of experts."""

from jaxir.convert.architectures import decoder, feed_forward, hybrid, mamba2, nodes
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json, node, projection, rms_norm

_SQUARED_RELU = "relu(x) * relu(x)"


def build(keys: Keys) -> Json:
    if keys.declares(older := "attention.layer_norm_epsilon"):
        keys = keys.with_defaults({"attention.layer_norm_rms_epsilon": keys.number(older)})
    counts = zip(keys.integers("feed_forward_length"), keys.integers("attention.head_count_kv"), strict=True)
    mixers = hybrid.alternatives(keys, [_kind(keys, layer, *each) for layer, each in enumerate(counts)])
    block = [rms_norm(keys, "x", BLOCK + "attn_norm", "h"), *mixers, node("add", "x o", "x")]
    return hybrid.document(keys, [nodes.embedding()], block, nodes.rms_head(keys))


def _kind(keys: Keys, layer: int, mlp_width: int, kv_heads: int) -> hybrid.Layer:
    """llama.cpp's converter gives an MLP no width if the settings speak of experts."""
    if keys.has(BLOCK + "ffn_gate_inp.weight", layer):
        return _mixture
    if mlp_width or keys.has(BLOCK + "ffn_up.weight", layer):
        return _mlp
    return _attention if kv_heads else mamba2.mixer


def _attention(keys: Keys) -> list[Json]:
    return decoder.self_attention(keys, positions=[])


def _mlp(keys: Keys, suffix: str = "", out: str = "o") -> list[Json]:
    return [
        projection(keys, "h", f"ffn_up{suffix}", "u"),
        node("expr", "u", "u", expr=_SQUARED_RELU),
        projection(keys, "u", f"ffn_down{suffix}", out),
    ]


def _mixture(keys: Keys) -> list[Json]:
    """The experts may work on a narrower projection of h. The router and the shared expert never do."""
    latent = keys.has(BLOCK + "ffn_latent_down.weight")
    scale = keys.number("expert_weights_scale", 0) or 1
    parts = {"router": "gate_inp", "up": "up_exps", "down": "down_exps"}
    experts = node(
        "experts",
        "latent h" if latent else "h h",
        "f",
        **{part: {"weight": f"{BLOCK}ffn_{name}.weight"} for part, name in parts.items()},
        gated=False,
        expr=_SQUARED_RELU,
        top_k=keys.integer("expert_used_count"),
        scoring="sigmoid",
        selection_bias=BLOCK + "exp_probs_b.bias",
        gate_norm="renorm" if keys.flag("expert_weights_norm", False) else "raw",
        **feed_forward.groups(keys),
    )
    routed = [experts, *([node("affine", "f", "f", scale=scale, shift=0)] if scale != 1 else [])]
    if latent:
        down, up = (
            projection(keys, "h", "ffn_latent_down", "latent"),
            projection(keys, "f", "ffn_latent_up", "f"),
        )
        routed = [down, *routed, up]
    return [*routed, *_mlp(keys, "_shexp", "sf"), node("add", "f sf", "o")]
