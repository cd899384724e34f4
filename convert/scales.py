"""Matrices that are stored beside a factor, as NVFP4's are: NAME.weight times NAME.scale."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType as Storage

from jaxir import ir
from jaxir.convert.checkpoint import Checkpoint, Tensor


@dataclass(frozen=True)
class ScaledTensor(Tensor):
    """Reads as the product of its two tensors, in F32. A `Stack` keeps them apart, and so stays packed."""

    matrix: Tensor
    scale: Tensor
    """One number, or one for each expert."""

    @staticmethod
    def product(matrix: Tensor, scale: Tensor) -> "ScaledTensor":
        def read() -> np.ndarray:
            return (matrix.values() * scale.values().reshape(*matrix.shape[:-2], 1, 1)).view(np.uint8)

        return ScaledTensor(matrix.shape, Storage.F32, read, matrix, scale)


def scale_name(matrix: str) -> str:
    return matrix.removesuffix("weight") + "scale"


def find_scales(checkpoint: Checkpoint, document: ir.Document) -> dict[str, str]:
    """For each matrix that has a factor, or one for each expert, its name, unless the graph applies it."""
    if checkpoint.metadata.get("general.architecture") == "paperkiln":  # whose names mean nothing
        return {}
    shapes, named = checkpoint.shapes, named_tensors(document)
    return {
        name: scale
        for name, shape in shapes.items()
        if name.endswith(".weight")
        and name in named
        and len(shape) in (2, 3)
        and (scale := scale_name(name)) not in named
        and shapes.get(scale) == (shape[:-2] or (1,))
    }


def named_tensors(document: ir.Document) -> set[str]:
    return {name for node, i in document.unrolled() for name in document.tensor_names(node, i).values()}


def apply_scales(tensors: Mapping[str, Tensor], scales: Mapping[str, str]) -> dict[str, Tensor]:
    """With a `ScaledTensor` in place of each matrix and its scale. Nothing is read yet."""
    products = {name: ScaledTensor.product(tensors[name], tensors[scale]) for name, scale in scales.items()}
    spent = set(scales.values())
    return {name: products.get(name, tensor) for name, tensor in tensors.items() if name not in spent}
