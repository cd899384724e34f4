"""SmolLM3: Llama, with no rotary positions in every fourth layer."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxir.convert.architectures import decoder, feed_forward, llama, nodes, rope, windows
from jaxir.convert.architectures.config import Config
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import Json, only_in
from jaxir.errors import JaxirError

TURNING = "attention.rope_pattern"
_PERIOD = 4


def build(keys: Keys) -> Json:
    rotation = rope.rotation(keys, "interleaved", **rope.scaling(keys))
    window = windows.attribute(keys, windows.local_layers(keys, _PERIOD))
    positions = only_in(keys.pattern(TURNING, _PERIOD, keys.layers), [rotation])
    attention = decoder.self_attention(keys, positions, window)
    return decoder.document(keys, nodes.kv_slot(keys, window), attention, feed_forward.gated(keys))


def _keys(config: Config) -> dict[str, Any]:
    """Despite its name, no_rope_layers has a 1 for each layer that turns."""
    turning = windows.all_but_every(config, int(config.count("no_rope_layer_interval", _PERIOD)))
    if config.has("no_rope_layers"):
        if len(flags := config.integers("no_rope_layers")) < len(turning):
            raise JaxirError(f"no_rope_layers in {config.path} must have a flag for each layer")
        turning = np.array(flags[: len(turning)]) != 0
    slides = config.flag("use_sliding_window", False) and config.has("sliding_window")
    return llama.metadata(config) | {TURNING: turning} | windows.metadata(config, usual=~turning & slides)


SOURCE = replace(
    llama.SOURCE,
    model_type="smollm3",
    keys=_keys,
    defaults={"rope_theta": 2e6, "num_key_value_heads": 4, "max_position_embeddings": 32768},
)
