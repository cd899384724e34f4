"""The block that Llama and most of its descendants share: attention, then a feed-forward layer."""

from typing import Any

from jaxir.convert.architectures import nodes, rope
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json, node, projection, rms_norm


def document(keys: Keys, slot: Json, attention: list[Json], feed_forward: list[Json]) -> Json:
    """`attention` leads from h to o, and `feed_forward` from h2 to f."""
    block = residual_block(keys, attention, feed_forward)
    return nodes.document(keys, [nodes.embedding()], [slot], block, nodes.rms_head(keys))


def residual_block(
    keys: Keys, attention: list[Json], feed_forward: list[Json], second_norm: str = "ffn_norm"
) -> list[Json]:
    return [
        rms_norm(keys, "x", BLOCK + "attn_norm", "h"),
        *attention,
        node("add", "x o", "x"),
        rms_norm(keys, "x", BLOCK + second_norm, "h2"),
        *feed_forward,
        node("add", "x f", "x"),
    ]


def with_post_norms(
    keys: Keys, attention: list[Json], feed_forward: list[Json]
) -> tuple[list[Json], list[Json]]:
    """The two layers, each with a norm of its result."""
    return (
        [*attention, rms_norm(keys, "o", BLOCK + "post_attention_norm", "o")],
        [*feed_forward, rms_norm(keys, "f", BLOCK + "post_ffw_norm", "f")],
    )


def self_attention(keys: Keys, positions: list[Json], window: Any = 0, **overrides: Any) -> list[Json]:
    """From h to o, with biases and query and key norms if the file has them. `positions` turns q and k."""
    return [
        *nodes.qkv(keys, bias=keys.has(BLOCK + "attn_q.bias")),
        *(nodes.head_norms(keys) if keys.has(BLOCK + "attn_q_norm.weight") else []),
        *positions,
        nodes.attention(keys, window, **overrides),
        projection(keys, "a", "attn_output", "o"),
    ]


def llama_like(keys: Keys, pairing: str, feed_forward: list[Json], window: int = 0) -> Json:
    attention = self_attention(keys, [rope.rotation(keys, pairing, **rope.scaling(keys))], window)
    return document(keys, nodes.kv_slot(keys, window), attention, feed_forward)
