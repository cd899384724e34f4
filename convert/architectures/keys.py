"""Reads an architecture's metadata, and says what is wrong with it."""

from typing import Any

import numpy as np

from jaxir.convert.checkpoint import Checkpoint
from jaxir.errors import JaxirError
from jaxir.ir.limits import MAX_LAYERS


class Keys:
    """The keys under an architecture's prefix. One that has no default is required."""

    def __init__(self, checkpoint: Checkpoint, architecture: str, strict: bool) -> None:
        self.architecture = architecture
        self._checkpoint = checkpoint
        self._strict = strict

    def has(self, tensor: str) -> bool:
        return tensor.replace("{i}", "0") in self._checkpoint.tensors

    def beyond_appendix(self, feature: str) -> None:
        """Note that the graph is about to differ from the one that the specification gives."""
        if self._strict:
            raise JaxirError(f"the IR defines no {self.architecture} graph with {feature}")

    def integer(self, key: str, default: int | None = None) -> int:
        """A number, or an array that repeats one for every layer."""
        value = self._get(key, default)
        if isinstance(value, np.ndarray) and len(set(value.tolist())) == 1:
            value = value[0]
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            raise self._wrong(key, "one integer")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        if not isinstance(value := self._get(key, default), int | float | np.number):
            raise self._wrong(key, "a number")
        return float(value)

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
        return self.integer("embedding_length")

    @property
    def layers(self) -> int:
        if not 0 < (layers := self.integer("block_count")) <= MAX_LAYERS:
            raise self._wrong("block_count", f"from 1 to {MAX_LAYERS}")
        return layers

    @property
    def heads(self) -> int:
        if (heads := self.integer("attention.head_count")) < 1:
            raise self._wrong("attention.head_count", "positive")
        return heads

    @property
    def kv_heads(self) -> int:
        return self.integer("attention.head_count_kv", self.heads)

    @property
    def head_dim(self) -> int:
        if (size := self.integer("attention.key_length", self.width // self.heads)) < 1:
            raise self._wrong("attention.key_length", "positive")
        return size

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
