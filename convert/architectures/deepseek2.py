"""DeepSeek-V2 and V3: latent attention, and a mixture of experts after a few dense layers."""

import math

from jaxir.convert.architectures import decoder, feed_forward, nodes, rope
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json, node, projection, rms_norm


def build(keys: Keys) -> Json:
    rank, turned = keys.size("attention.kv_lora_rank"), keys.size("rope.dimension_count")
    slot = nodes.kv_slot(keys, shape={"heads": keys.heads, "kv_heads": 1, "head_dim": rank + turned})
    mixture = feed_forward.dense_then_experts(keys, _usual_gating(keys))
    return decoder.document(keys, slot, _attention(keys, rank, turned), mixture)


def spare(keys: Keys) -> list[str]:
    """Some converters keep the matrix that attn_k_b and attn_v_b were cut from."""
    return [f"blk.{layer}.attn_kv_b." for layer in range(keys.layers)]


def _usual_gating(keys: Keys) -> int:
    """The first files of GLM-4.7-Flash do not name theirs. llama.cpp knows them by these sizes."""
    is_glm = keys.layers in (47, 48) and keys.integer("vocab_size", keys.vocab) == 154880
    return feed_forward.SIGMOID if is_glm else feed_forward.SOFTMAX


def _attention(keys: Keys, rank: int, turned: int) -> list[Json]:
    size = keys.size("attention.key_length_mla")
    scaling = rope.scaling(keys, specified="yarn", yarn_slope=0)
    return [
        *_query(keys),
        node("split", "q", "qn qr", sizes=[size - turned, turned], groups=keys.heads),
        projection(keys, "h", "attn_kv_a_mqa", "ckr"),
        node("split", "ckr", "c kr", sizes=[rank, turned]),
        rms_norm(keys, "c", BLOCK + "attn_kv_a_norm", "c"),
        rope.rotation(keys, "interleaved", "qr kr", kv_heads=1, head_dim=turned, **scaling),
        node(
            "mla_attention",
            "qn qr c kr",
            "a",
            state="kv",
            heads=keys.heads,
            kv_rank=rank,
            qk_nope=size - turned,
            qk_rope=turned,
            v_head_dim=keys.integer("attention.value_length_mla"),
            k_b=BLOCK + "attn_k_b.weight",
            v_b=BLOCK + "attn_v_b.weight",
            scale=_temperature(keys) ** 2 / math.sqrt(size),
            causal=True,
            window=0,
            sinks=0,
        ),
        projection(keys, "a", "attn_output", "o"),
    ]


def _query(keys: Keys) -> list[Json]:
    if not keys.has(BLOCK + "attn_q_a.weight"):
        return [projection(keys, "h", "attn_q", "q")]
    return [
        projection(keys, "h", "attn_q_a", "qa"),
        rms_norm(keys, "qa", BLOCK + "attn_q_a_norm", "qa"),
        projection(keys, "qa", "attn_q_b", "q"),
    ]


def _temperature(keys: Keys) -> float:
    """Here YaRN lengthens the whole of each query and key, and not only the turned part."""
    if rope.scaling_type(keys) != "yarn":
        return 1
    return 1 + keys.number("rope.scaling.yarn_log_multiplier", 0) * math.log(
        keys.number("rope.scaling.factor")
    )
