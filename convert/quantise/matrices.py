"""A tensor's matrices, read as floats a few rows at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Storage
from jaxtyping import Float, Int

from jaxir import host
from jaxir.convert.checkpoint import Tensor
from jaxir.convert.quantise.encoding import Blocks
from jaxir.errors import JaxirError


class Matrix(NamedTuple):
    name: str
    blocks: Blocks
    storage: Storage
    finite: bool = True
    """Whether its values have to be."""

    @property
    def columns(self) -> int:
        return gguf.quant_shape_from_byte_shape(self.blocks.shape, self.storage)[-1]

    def values(self, rows: slice | Int[np.ndarray, " rows"]) -> Float[np.ndarray, "rows columns"]:
        values = gguf.dequantize(np.ascontiguousarray(self.blocks[rows]), self.storage)
        if self.finite and not np.isfinite(values).all():
            raise JaxirError(f"{self.name} has values that are NaN or infinite, which cannot be quantised")
        return values

    def holding(self, values: Float[np.ndarray, "rows columns"]) -> "Matrix":
        blocks = np.ascontiguousarray(values, np.float32).view(np.uint8)
        return self._replace(blocks=blocks, storage=Storage.F32)

    def even_step(self, most: int) -> int:
        """The size of the fewest equal chunks of at most so many rows."""
        chunks = -(-len(self.blocks) // max(most, 1))
        return -(-len(self.blocks) // chunks)

    def map(
        self, function: Callable[[slice, Float[np.ndarray, "rows columns"]], np.ndarray], step: int
    ) -> np.ndarray:
        """Joins what `function` makes of each chunk of rows. The chunks run side by side."""
        chunks = [slice(start, start + step) for start in range(0, len(self.blocks), step)]
        with ThreadPoolExecutor(host.thread_count()) as threads:
            return np.concatenate(list(threads.map(lambda rows: function(rows, self.values(rows)), chunks)))


def matrices_of(name: str, tensor: Tensor, count: int = 1) -> list[Matrix]:
    """`count` is the number of its experts."""
    stored = tensor.read()
    return [Matrix(name, blocks, tensor.storage) for blocks in stored.reshape(count, -1, stored.shape[-1])]
