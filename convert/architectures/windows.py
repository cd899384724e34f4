"""Models in which some layers, the local ones, attend only to a window of recent tokens."""

from typing import Any

import numpy as np
from jaxtyping import Bool

from jaxir.convert.architectures.config import Config
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import per_layer
from jaxir.errors import JaxirError
from jaxir.ir.limits import MAX_LAYERS

SIZE, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"


def pattern(keys: Keys, period: int) -> list[bool]:
    """Flags the local layers. Unless the file says otherwise, the last of every `period` is global."""
    return keys.extra.pattern(PATTERN, period, keys.layers)


def local_layers(keys: Keys, period: int) -> list[bool]:
    """The same, where a file that states no window has none."""
    return pattern(keys, period) if keys.integer(SIZE, 0) else [False] * keys.layers


def attribute(keys: Keys, local: list[bool]) -> Any:
    """The `window` of attention and of its slot."""
    return per_layer(keys.integer(SIZE) if each else 0 for each in local) if any(local) else 0


def metadata(config: Config, usual: Bool[np.ndarray, " layers"]) -> dict[str, Any]:
    """`usual` flags the layers that are local where the configuration has no layer_types."""
    local = usual
    if config.has("layer_types"):
        kinds = config.texts("layer_types")
        if len(kinds) != len(usual) or not set(kinds) <= {_LOCAL, _GLOBAL}:
            raise JaxirError(f"layer_types in {config.path} must give each layer {_LOCAL} or {_GLOBAL}")
        local = np.array(kinds) == _LOCAL
    return {SIZE: config.count("sliding_window"), PATTERN: local} if local.any() else {}


def all_but_every(config: Config, period: int) -> Bool[np.ndarray, " layers"]:
    """Flags all layers but the last of every `period`."""
    if (layers := int(config.count("num_hidden_layers"))) > MAX_LAYERS:
        raise JaxirError(f"{config.path} declares {layers} layers; the limit is {MAX_LAYERS}")
    return np.arange(1, layers + 1) % period != 0
