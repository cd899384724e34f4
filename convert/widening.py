"""Reads as F32 what has no packed format: the rare storage types, and matrices with a scale."""

import functools
import warnings
from collections.abc import Mapping
from dataclasses import replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Storage

from jaxir import host, ir
from jaxir.convert.checkpoint import Checkpoint, Tensor
from jaxir.convert.scales import apply_scales
from jaxir.errors import JaxirWarning
from jaxir.ops.formats import FORMATS


def widen_rare_types(checkpoint: Checkpoint, scales: Mapping[str, str] = ir.Frozen()) -> Checkpoint:
    """The checkpoint with F32 in their place, and a warning that gives the cost. Nothing is read yet."""
    stored, tensors = checkpoint.tensors, apply_scales(loadable(checkpoint.tensors), scales)
    rare = {name: stored[name] for name, tensor in tensors.items() if tensor.storage != stored[name].storage}
    if not rare:
        return replace(checkpoint, tensors=tensors) if scales else checkpoint
    types = ", ".join(sorted({tensor.storage.name for tensor in rare.values()}))
    before, after = (host.describe_bytes(sum(each[name].nbytes for name in rare)) for each in (rare, tensors))
    warnings.warn(
        f"the tensors of type {types} in {checkpoint.path.name} are widened to F32, and take {after} of "
        f"memory in place of {before}; a file of another type, such as Q2_K or IQ4_XS, would stay packed",
        JaxirWarning,
        stacklevel=2,
    )
    return replace(checkpoint, tensors=tensors)


def loadable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors, with F32 for each type that gguf-py can dequantise and jaxir cannot keep packed."""
    return {
        name: tensor
        if tensor.storage.name in FORMATS or not _dequantizes(tensor.storage)
        else _as_f32(tensor)
        for name, tensor in tensors.items()
    }


def _as_f32(tensor: Tensor) -> Tensor:
    return Tensor(tensor.shape, Storage.F32, lambda: tensor.values().view(np.uint8))


@functools.cache
def _dequantizes(storage: Storage) -> bool:
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[storage][1], np.uint8), storage)
    except NotImplementedError:
        return False
    return True
