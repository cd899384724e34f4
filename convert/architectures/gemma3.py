"""Gemma 3: five local layers to a global one. Only the global ones have their positions scaled."""

from typing import Any

from jaxir.convert.architectures import gemma, nodes, rope
from jaxir.convert.architectures.config import Config, Source
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import Json, only_in, per_layer

_PERIOD = 6
_DEFAULTS = gemma.DEFAULTS | {"max_position_embeddings": 131072, "rope_theta": 1e6, "vocab_size": 262208}


def build(keys: Keys) -> Json:
    window = keys.integer("attention.sliding_window", 0)
    local = gemma.local_layers(keys, _PERIOD) if window else [False] * keys.layers
    attend = gemma.attention(keys, local, window, layers_of_27b=62)
    positions = [*nodes.head_norms(keys), *_rotations(keys, local)]
    return gemma.document(keys, positions, attend, keys.extra.number("final_logit_softcapping", 0))


def _rotations(keys: Keys, local: list[bool]) -> list[Json]:
    near: Json = {"theta": keys.extra.number("rope.freq_base_swa", 10000), "freq_scale": 1}
    far: Json = {"theta": keys.number("rope.freq_base", 10000 if all(local) else None)}
    far |= rope.scaling(keys, specified="linear")
    if far.keys() <= near.keys():
        settings: Json = {name: per_layer((near if each else far)[name] for each in local) for name in far}
        return [rope.rotation(keys, "neox", **settings)]
    return [  # frequency factors cannot differ from layer to layer
        *only_in(local, [rope.rotation(keys, "neox", **near)]),
        *only_in([not each for each in local], [rope.rotation(keys, "neox", **far)]),
    ]


def _keys(config: Config) -> dict[str, Any]:
    config.require("attn_logit_softcapping", None)
    near = config.section("rope_parameters").section("sliding_attention")
    near.require("rope_type", "default")
    return gemma.metadata(config, _PERIOD) | {
        "rope.freq_base_swa": near.number("rope_theta", float(config.number("rope_local_base_freq", 10000))),
        "final_logit_softcapping": config.number("final_logit_softcapping", 0),
    }


SOURCES = tuple(Source(name, _keys, gemma.convert, defaults=_DEFAULTS) for name in ("gemma3_text", "gemma3"))
