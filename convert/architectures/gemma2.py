"""Gemma 2: every other layer is local, and both attention scores and logits are soft-capped."""

from typing import Any

from jaxir.convert.architectures import gemma, windows
from jaxir.convert.architectures.config import Config, Source
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import Json

_PERIOD = 2


def build(keys: Keys) -> Json:
    attend = gemma.attention(
        keys,
        windows.pattern(keys, _PERIOD),
        window=keys.integer("attention.sliding_window", 0) or 4096,
        layers_of_27b=46,
        softcap=keys.number("attn_logit_softcapping", 0) or 50,
    )
    positions = [gemma.one_rotation(keys)]
    return gemma.document(keys, positions, attend, keys.number("final_logit_softcapping", 0) or 30)


def _keys(config: Config) -> dict[str, Any]:
    """GGUF cannot say that a cap is off, so a null one is refused."""
    return gemma.metadata(config, _PERIOD) | {name: config.number(name) for name in _CAPS}


_CAPS = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
SOURCE = Source(
    "gemma2", _keys, gemma.convert, defaults=gemma.DEFAULTS | _CAPS | {"max_position_embeddings": 8192}
)
