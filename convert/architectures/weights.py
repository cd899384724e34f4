"""Derives tensors from unquantised ones. Nothing is read until the result is."""

import re
from collections.abc import Callable, Mapping, Sequence

import gguf
import numpy as np

from jaxir.convert.checkpoint import Tensor

Function = Callable[[np.ndarray], np.ndarray]


def rearranged(tensor: Tensor, move: Function) -> Tensor:
    """What `move` picks, in its stored type. A shape that does not fit is a ValueError."""
    shape = move(np.empty(tensor.shape, [])).shape  # elements of no size: only the shape is computed
    element = f"u{gguf.GGML_QUANT_SIZES[tensor.storage][1]}"
    return Tensor(
        shape, tensor.storage, lambda: np.ascontiguousarray(move(tensor.read().view(element))).view(np.uint8)
    )


def mapped(tensor: Tensor, function: Function) -> Tensor:
    """A function of each element, in F32, since 16 bits would round the result."""
    return Tensor(
        tensor.shape, gguf.GGMLQuantizationType.F32, lambda: function(tensor.values()).view(np.uint8)
    )


def renamed(tensors: Mapping[str, Tensor], names: Mapping[str, str]) -> dict[str, Tensor]:
    """Each by the first pattern that matches its whole name, if any does."""

    def rename(name: str) -> str:
        return next(
            (found.expand(new) for old, new in names.items() if (found := re.fullmatch(old, name))), name
        )

    return {rename(name): tensor for name, tensor in tensors.items()}


def stacked(parts: Sequence[Tensor]) -> Tensor:
    """Tensors of one shape and type, along a new first axis."""
    shape, storage = (len(parts), *parts[0].shape), parts[0].storage

    def read() -> np.ndarray:
        stack = np.empty(gguf.quant_shape_to_byte_shape(shape, storage), np.uint8)
        for index, part in enumerate(parts):
            stack[index] = part.read()
        return stack

    return Tensor(shape, storage, read)
