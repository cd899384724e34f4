"""Granite: Llama with four multipliers. Its layers may have experts, and Mamba-2 in place of attention."""

from jaxir.convert.architectures import decoder, feed_forward, hybrid, llama, mamba2, nodes, rope
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json, node

TURNS = "rope.scaling.finetuned"
"""llama.cpp's switch for RoPE in this family."""


def build(keys: Keys) -> Json:
    mixers, mlp = hybrid.attention_or(keys, _attention, mamba2.mixer), llama.mlp(keys)
    if keys.has(BLOCK + "ffn_gate_shexp.weight"):
        mlp += feed_forward.shared_expert(keys)
    residual = keys.number("residual_scale", 0) or 1
    block = decoder.residual_block(keys, mixers + _times("o", residual), mlp + _times("f", residual))
    embed = [nodes.embedding(), *_times("x", keys.number("embedding_scale", 0) or 1)]
    head = nodes.rms_head(keys) + _times("logits", 1 / (keys.number("logit_scale", 0) or 1))
    return hybrid.document(keys, embed, block, head)


def _attention(keys: Keys) -> list[Json]:
    positions = [rope.rotation(keys, "interleaved", **rope.scaling(keys))] if keys.flag(TURNS, True) else []
    scale = keys.number("attention.scale", 0)
    return decoder.self_attention(keys, positions, **{"scale": scale} if scale else {})


def _times(value: str, factor: float) -> list[Json]:
    return [] if factor == 1 else [node("affine", value, value, scale=factor, shift=0)]
