"""A checkpoint's tensors, as modules ask for them: by name, and with the shape that they must have."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import gguf
import numpy as np
from jaxtyping import Float32

from jaxir.convert.checkpoint import Tensor
from jaxir.convert.documents import unread_error
from jaxir.convert.packing import pack_stack
from jaxir.errors import JaxirError
from jaxir.ops.backend import Backend
from jaxir.ops.packed import Stack


@dataclass(frozen=True)
class Weights:
    path: Path
    tensors: Mapping[str, Tensor]
    backend: Backend
    storage: gguf.GGMLQuantizationType | None = None
    """What matrices are converted to as they load, where their rows hold whole blocks of it."""
    prefixes: tuple[str, ...] = ("",)
    """One for each layer. A name stands for that tensor in all of them."""
    _asked: set[str] = field(default_factory=set)
    """Shared with every view that is made of it."""

    def within(self, prefix: str) -> "Weights":
        return replace(self, prefixes=tuple(each + prefix for each in self.prefixes))

    def layers(self, pattern: str, count: int) -> "Weights":
        """`pattern` is a prefix with `{}` for the layer's number."""
        if count > len(self.tensors):
            raise JaxirError(f"{self.path} declares {count} layers, but has {len(self.tensors)} tensors")
        (outer,) = self.prefixes
        return replace(self, prefixes=tuple(outer + pattern.format(layer) for layer in range(count)))

    def has(self, name: str) -> bool:
        return self.prefixes[0] + name in self.tensors

    def shape(self, name: str) -> tuple[int, ...]:
        return self._find(self.prefixes[0] + name).shape

    def array(self, name: str, *shape: int) -> Float32[np.ndarray, "*shape"]:
        """Of the only layer."""
        (values,) = self.arrays(name, *shape)
        return values

    def arrays(self, name: str, *shape: int) -> Float32[np.ndarray, "layers *shape"]:
        return np.stack([tensor.values().reshape(shape) for tensor in self._each(name, shape)])

    def matrices(self, name: str, rows: int, columns: int) -> Stack:
        """Axes after the first may be apart in the file, as those of a convolution are."""
        tensors = [self._matrix(tensor, rows, columns) for tensor in self._each(name, (rows, columns))]
        return pack_stack(tensors, (1, rows, columns), tiled=self.backend.tiled)

    def refuse_unread(self, spare: tuple[str, ...] = ()) -> None:
        """For when the model is built. `spare` is how the names start of tensors that it can do without."""
        if unread := [
            name for name in self.tensors if name not in self._asked and not name.startswith(spare)
        ]:
            raise unread_error(self.path, unread)

    def _matrix(self, tensor: Tensor, rows: int, columns: int) -> Tensor:
        storage = self.storage
        if storage is None or storage == tensor.storage or columns % gguf.GGML_QUANT_SIZES[storage][0]:
            return tensor
        return Tensor(
            (rows, columns),
            storage,
            lambda: gguf.quantize(tensor.values().reshape(rows, columns), storage).view(np.uint8),
        )

    def _each(self, name: str, shape: tuple[int, ...]) -> list[Tensor]:
        tensors = [self._find(prefix + name) for prefix in self.prefixes]
        for prefix, tensor in zip(self.prefixes, tensors, strict=True):
            if math.prod(tensor.shape) != math.prod(shape) or (
                len(shape) > 1 and tensor.shape[0] != shape[0]
            ):
                raise JaxirError(
                    f"tensor {prefix + name!r} in {self.path} has the shape {list(tensor.shape)}, "
                    f"where the model's settings need {list(shape)}"
                )
        return tensors

    def _find(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise JaxirError(f"{self.path} lacks the tensor {name!r}")
        self._asked.add(name)
        return self.tensors[name]
