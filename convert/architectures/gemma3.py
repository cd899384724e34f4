"""Gemma 3: five local layers to a global one. Only the global ones have their positions scaled."""

from typing import Any

from jaxir.convert.architectures import gemma, nodes, rope, windows
from jaxir.convert.architectures.config import Config, Source
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import Json
from jaxir.convert.architectures.rope_config import local_rope_keys

_PERIOD = 6
_DEFAULTS = gemma.DEFAULTS | {"max_position_embeddings": 131072, "rope_theta": 1e6, "vocab_size": 262208}


def build(keys: Keys) -> Json:
    window = keys.integer("attention.sliding_window", 0)
    local = windows.local_layers(keys, _PERIOD)
    attend = gemma.attention(keys, local, window, layers_of_27b=62)
    positions = [*nodes.head_norms(keys), *_rotations(keys, local)]
    return gemma.document(keys, positions, attend, keys.extra.number("final_logit_softcapping", 0))


def _rotations(keys: Keys, local: list[bool]) -> list[Json]:
    near: Json = {"theta": keys.extra.number("rope.freq_base_swa", 10000), "freq_scale": 1}
    far: Json = {"theta": keys.number("rope.freq_base", 10000 if all(local) else None)}
    far |= rope.scaling(keys, specified="linear")
    return rope.local_and_global(keys, local, near, far)


def _keys(config: Config) -> dict[str, Any]:
    config.require("attn_logit_softcapping", None)
    return {
        **gemma.metadata(config, _PERIOD),
        **local_rope_keys(config, usual_theta=float(config.number("rope_local_base_freq", 10000))),
        "final_logit_softcapping": config.number("final_logit_softcapping", 0),
    }


SOURCES = tuple(Source(name, _keys, gemma.convert, defaults=_DEFAULTS) for name in ("gemma3_text", "gemma3"))
