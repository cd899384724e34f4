"""OLMo 2, whose norms follow its layers, and Olmo 3, which adds three local layers to a global one."""

from typing import Any

from jaxir.convert.architectures import decoder, feed_forward, nodes, rope, windows
from jaxir.convert.architectures.config import Config, Source, decoder_keys
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json, node, projection, rms_norm
from jaxir.convert.architectures.rope_config import local_rope_keys, rope_keys

_PERIOD = 4


def build(keys: Keys) -> Json:
    local = windows.local_layers(keys, _PERIOD)
    window, theta = windows.attribute(keys, local), keys.number("rope.freq_base", 10000)
    near = {"theta": keys.number("rope.freq_base_swa", theta), "freq_scale": 1}
    attention = [
        *nodes.qkv(keys, reads="x"),
        *(rms_norm(keys, x, f"{BLOCK}attn_{x}_norm", x) for x in "qk"),  # over all heads at once
        *rope.local_and_global(keys, local, near, {"theta": theta} | rope.scaling(keys)),
        nodes.attention(keys, window),
        projection(keys, "a", "attn_output", "o"),
    ]
    attention, gated = decoder.with_post_norms(keys, attention, feed_forward.gated(keys))
    block = [*attention, node("add", "x o", "h2"), *gated, node("add", "h2 f", "x")]
    slot = nodes.kv_slot(keys, window)
    return nodes.document(keys, [nodes.embedding()], [slot], block, nodes.rms_head(keys))


def _keys(config: Config) -> dict[str, Any]:
    config.require("hidden_act", "silu")
    return decoder_keys(config) | rope_keys(config)


def _olmo3_keys(config: Config) -> dict[str, Any]:
    return {
        **_keys(config),
        **local_rope_keys(config, usual_theta=float(config.rope.number("rope_theta", 500000))),
        **windows.metadata(config, usual=windows.all_but_every(config, _PERIOD)),
    }


SOURCES = (
    Source("olmo2", _keys, defaults={"rms_norm_eps": 1e-5}),
    Source(
        "olmo3", _olmo3_keys, defaults={"rms_norm_eps": 1e-5, "rope_theta": 500000, "sliding_window": 4096}
    ),
)
