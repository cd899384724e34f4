"""Reads a Hugging Face config.json, and describes how an architecture's folder maps onto GGUF."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxir.errors import JaxirError

Transform = Callable[[np.ndarray], np.ndarray]
"""A rearrangement of a tensor's elements."""


def unchanged(tensor: np.ndarray) -> np.ndarray:
    return tensor


class Config:
    """A setting that is null counts as absent, and one that has no default is required."""

    def __init__(self, path: Path, values: Mapping[str, Any]) -> None:
        self.path = path
        self._values = values

    def has(self, name: str) -> bool:
        return self._values.get(name) is not None

    def count(self, name: str, default: int | None = None) -> np.uint32:
        if not 0 < (value := self._get(name, default, int, "an integer")) < 2**31:
            raise JaxirError(f"{name} in {self.path} must be a positive 32-bit integer, not {value}")
        return np.uint32(value)

    def number(self, name: str, default: float | None = None) -> np.float32:
        return np.float32(self._get(name, default, int | float, "a number"))

    def flag(self, name: str, default: bool) -> np.bool_:
        return np.bool_(self._get(name, default, bool, "true or false"))

    def text(self, name: str, default: str | None = None) -> str:
        return self._get(name, default, str, "a string")

    def require(self, name: str, *allowed: Any) -> None:
        """Refuse a setting that the graph would otherwise get silently wrong."""
        if self.has(name) and self._values[name] not in allowed:
            raise JaxirError(
                f"{name} is {self._values[name]!r} in {self.path}, which is not supported; "
                f"it must be {' or '.join(map(repr, allowed))}"
            )

    @property
    def rope(self) -> "Config":
        """The RoPE settings, which transformers has kept in three places over time."""
        nested = [self._get(name, {}, dict, "an object") for name in ("rope_scaling", "rope_parameters")]
        values = {**self._values, **nested[0], **nested[1]}
        return Config(self.path, {"rope_type": values.get("type"), **values})

    def _get(self, name: str, default: Any, kind: Any, wanted: str) -> Any:
        if not self.has(name):
            if default is None:
                raise JaxirError(f"{self.path} lacks {name}")
            return default
        if not isinstance(value := self._values[name], kind):
            raise JaxirError(f"{name} in {self.path} must be {wanted}, not {value!r}")
        return value


@dataclass(frozen=True)
class Source:
    model_type: str
    keys: Callable[[Config], dict[str, Any]]
    """The metadata, without the architecture's prefix."""
    transform: Callable[[Config, str], Transform]
    """What GGUF's conventions do to the tensor that has this name there."""
    computed: Callable[[Config], dict[str, np.ndarray]] = lambda _: {}
    """Tensors that GGUF stores and the folder only implies."""


def transformer_keys(config: Config) -> dict[str, Any]:
    """The sizes that most configurations name alike."""
    return {
        "block_count": config.count("num_hidden_layers"),
        "context_length": config.count("max_position_embeddings", 2048),
        "embedding_length": config.count("hidden_size"),
        "feed_forward_length": config.count("intermediate_size"),
        "attention.head_count": config.count("num_attention_heads"),
    }
