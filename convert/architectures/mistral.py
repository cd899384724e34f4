"""Mistral and Mixtral. Their folders become llama files, since llama.cpp has no other name for them."""

from dataclasses import replace
from typing import Any

from jaxir.convert.architectures import feed_forward, llama
from jaxir.convert.architectures.config import Config, expert_keys, window_keys
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import Json
from jaxir.errors import JaxirError


def build(keys: Keys) -> Json:
    return llama.with_feed_forward(keys, feed_forward.gated(keys))


def _mistral_keys(config: Config) -> dict[str, Any]:
    """With `layer_types`, transformers takes it for Ministral, whose layers need not all have the window."""
    kinds = set(config.texts("layer_types")) if config.has("layer_types") else set()
    if len(kinds) > 1 and config.has("sliding_window"):
        raise JaxirError(
            f"layer_types in {config.path} gives only some layers a window, which is not supported"
        )
    return llama.metadata(config) | ({} if kinds == {"full_attention"} else window_keys(config))


def _mixtral_keys(config: Config) -> dict[str, Any]:
    return (
        llama.metadata(config) | window_keys(config) | expert_keys(config, "num_local_experts", "num_experts")
    )


MISTRAL = replace(llama.SOURCE, model_type="mistral", keys=_mistral_keys, defaults={"sliding_window": 4096})
SOURCES = (
    MISTRAL,
    replace(
        llama.SOURCE,
        model_type="mixtral",
        keys=_mixtral_keys,
        defaults={"rope_theta": 1e6, "rms_norm_eps": 1e-5},
    ),
)
