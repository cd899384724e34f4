"""Reads an architecture's metadata, and says what is wrong with it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxir.convert.checkpoint import Checkpoint
from jaxir.errors import JaxirError
from jaxir.ir.limits import MAX_LAYERS


class Keys:
    """The keys under an architecture's prefix. One that has no default is required."""

    def __init__(
        self, checkpoint: Checkpoint, architecture: str, strict: bool, only: Sequence[int] = ()
    ) -> None:
        self.architecture = architecture
        self._checkpoint = checkpoint
        self._strict = strict
        self._only = list(only)

    def among(self, layers: Sequence[bool]) -> "Keys":
        """For nodes that run in only the flagged layers: `has` and `integer` look at no others."""
        return Keys(
            self._checkpoint, self.architecture, self._strict, [i for i, on in enumerate(layers) if on]
        )

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Keys":
        metadata = {f"{self.architecture}.{key}": value for key, value in defaults.items()}
        checkpoint = replace(self._checkpoint, metadata={**metadata, **self._checkpoint.metadata})
        return Keys(checkpoint, self.architecture, self._strict, self._only)

    @property
    def extra(self) -> "Keys":
        """For keys and tensors that change the result, but that the specification's graph overlooks.

        Rule 38 compares with that graph, so a strict reader finds nothing here.
        """
        if not self._strict:
            return self
        return Keys(replace(self._checkpoint, metadata={}, tensors={}), self.architecture, strict=True)

    def beyond_appendix(self, feature: str) -> None:
        """Note that the file has a feature for which the specification gives no graph."""
        if self._strict:
            raise JaxirError(f"the IR defines no {self.architecture} graph with {feature}")

    def unsupported(self, feature: str) -> JaxirError:
        return JaxirError(f"{self._checkpoint.path}: {self.architecture} with {feature} is not supported")

    def has(self, tensor: str, layer: int | None = None) -> bool:
        """By default in the first layer."""
        layer = min(self._only, default=0) if layer is None else layer
        return tensor.replace("{i}", str(layer)) in self._checkpoint.tensors

    def declares(self, key: str) -> bool:
        return f"{self.architecture}.{key}" in self._checkpoint.metadata

    def integer(self, key: str, default: int | None = None) -> int:
        """A number, or an array that repeats one for every layer."""
        value = self._get(key, default)
        if isinstance(value, np.ndarray) and self._only and value.shape == (self.stored_layers,):
            value = value[self._only]
        if isinstance(value, np.ndarray) and len(set(value.tolist())) == 1:
            value = value[0]
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            raise self._wrong(key, "one integer")
        return int(value)

    def integers(self, key: str, default: int | None = None) -> list[int]:
        """One for each layer."""
        if not isinstance(values := self._get(key, default), np.ndarray):
            return [self.integer(key, default)] * self.layers
        if values.shape != (self.stored_layers,) or values.dtype.kind not in "iu":
            raise self._wrong(key, "an integer, or one for each layer")
        return values[: self.layers].tolist()

    def array(self, key: str) -> list[int]:
        """Any number of integers, and none if the key is absent."""
        values = self._get(key, np.zeros(0, int))
        if not isinstance(values, np.ndarray) or values.ndim != 1 or values.dtype.kind not in "iu":
            raise self._wrong(key, "an array of integers")
        return values.tolist()

    def size(self, key: str, default: int | None = None, limit: int = 2**32) -> int:
        if not 0 < (size := self.integer(key, default)) <= limit:
            raise self._wrong(key, f"from 1 to {limit}")
        return size

    def number(self, key: str, default: float | None = None, above: float = -math.inf) -> float:
        value = self._get(key, default)
        if not isinstance(value, int | float | np.number) or not math.isfinite(value):
            raise self._wrong(key, "a finite number")
        if value <= above:
            raise self._wrong(key, f"above {above}")
        return float(value)

    def pattern(self, key: str, period: int, layers: int) -> list[bool]:
        """A flag for each layer. A period in its place stands for all but every so-manyth layer."""
        if not isinstance(flags := self._get(key, period), np.ndarray):
            return [(i + 1) % self.size(key, period) != 0 for i in range(layers)]
        if flags.shape not in ((layers,), (self.stored_layers,)):
            raise self._wrong(key, "a period or a flag for each layer")
        return [bool(flag) for flag in flags[:layers]]

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self._get(key, default), int | np.number | np.bool_):
            raise self._wrong(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str) -> str:
        if not isinstance(value := self._get(key, default), str):
            raise self._wrong(key, "a string")
        return value

    @property
    def width(self) -> int:
        return self.size("embedding_length")

    @property
    def stored_layers(self) -> int:
        return self.size("block_count", limit=MAX_LAYERS)

    @property
    def layers(self) -> int:
        """Those that run. The file's last layers may only serve to draft tokens."""
        if not 0 <= (drafting := self.integer("nextn_predict_layers", 0)) < self.stored_layers:
            raise self.unsupported(f"{drafting} of its {self.stored_layers} layers set aside for drafting")
        return self.stored_layers - drafting

    @property
    def heads(self) -> int:
        return self.size("attention.head_count")

    @property
    def kv_heads(self) -> int:
        return self.integer("attention.head_count_kv", self.heads)

    @property
    def head_dim(self) -> int:
        return self.size("attention.key_length", self.width // self.heads)

    @property
    def ctx(self) -> int:
        return self.integer("context_length")

    @property
    def vocab(self) -> int:
        if isinstance(tokens := self._checkpoint.metadata.get("tokenizer.ggml.tokens"), list) and tokens:
            return len(tokens)
        if not self.has("token_embd.weight"):
            raise JaxirError(f"{self._checkpoint.path} lacks the tensor token_embd.weight")
        return self._checkpoint.tensors["token_embd.weight"].shape[0]

    def _get(self, key: str, default: Any) -> Any:
        value = self._checkpoint.metadata.get(f"{self.architecture}.{key}", default)
        if value is None:
            raise JaxirError(f"{self._checkpoint.path} lacks the key {self.architecture}.{key}")
        return value

    def _wrong(self, key: str, wanted: str) -> JaxirError:
        value = str(self._get(key, 0))[:80]
        return JaxirError(
            f"{self.architecture}.{key} in {self._checkpoint.path} must be {wanted}, not {value}"
        )
