"""A model's metadata and tensors under GGUF's names, whichever kind of file they came from."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from jaxtyping import Float, Float32, UInt8

ONLY_AN_ADAPTER = "is a LoRA adapter, not a model; load its base model, with this as --adapter or adapter="

Metadata = Mapping[str, Any]
"""GGUF keys. Numbers are NumPy scalars or arrays, and so keep their stored type. Strings are decoded
with `surrogateescape`, which loses nothing of a token that is not UTF-8."""


@dataclass(frozen=True)
class Tensor:
    """A tensor that stays on disk until it is read."""

    shape: tuple[int, ...]
    """In NumPy's order, which is the reverse of GGUF's."""
    storage: gguf.GGMLQuantizationType
    read: Callable[[], UInt8[np.ndarray, "*rows row_bytes"]]

    @staticmethod
    def of(values: Float[np.ndarray, "*shape"]) -> "Tensor":
        """An F32 tensor that is already in memory."""
        stored = np.ascontiguousarray(values, np.float32)
        return Tensor(stored.shape, gguf.GGMLQuantizationType.F32, lambda: stored.view(np.uint8))

    @property
    def nbytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.storage))

    def values(self) -> Float32[np.ndarray, "*shape"]:
        return gguf.dequantize(self.read(), self.storage).reshape(self.shape)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    metadata: Metadata
    tensors: Mapping[str, Tensor]
    has_adapter: bool = False
    """Whether the folder also holds a PEFT adapter, which the tensors do not include."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}

    @property
    def is_mtp_file(self) -> bool:
        """Whether it holds a model's MTP layer without the model's other layers."""
        names = self.tensors
        return any(".nextn." in name for name in names) and not any(n.startswith("blk.0.") for n in names)


def without_empty(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """transformers saves matrices of no size for a part that is absent, such as a shared expert."""
    return {name: tensor for name, tensor in tensors.items() if all(tensor.shape)}
