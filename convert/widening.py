"""Reads the rare storage types, which have no packed format, as F32."""

import functools
import warnings
from dataclasses import replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Storage

from jaxir import host
from jaxir.convert.checkpoint import Checkpoint, Tensor
from jaxir.errors import JaxirWarning
from jaxir.ops.formats import FORMATS


def _is_rare(storage: Storage) -> bool:
    """Whether gguf-py can dequantise this type and jaxir cannot keep it packed."""
    return storage.name not in FORMATS and _dequantizes(storage)


def widen_rare_types(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with F32 in their place, and a warning that gives the cost. Nothing is read yet."""
    rare = {name: tensor for name, tensor in checkpoint.tensors.items() if _is_rare(tensor.storage)}
    if not rare:
        return checkpoint
    widened = {name: _as_f32(tensor) for name, tensor in rare.items()}
    types = ", ".join(sorted({tensor.storage.name for tensor in rare.values()}))
    before, after = (host.describe_bytes(sum(t.nbytes for t in each.values())) for each in (rare, widened))
    warnings.warn(
        f"the tensors of type {types} in {checkpoint.path.name} are widened to F32, and take {after} of "
        f"memory in place of {before}; a file of another type, such as Q2_K or IQ4_XS, would stay packed",
        JaxirWarning,
        stacklevel=2,
    )
    return replace(checkpoint, tensors={**checkpoint.tensors, **widened})


def _as_f32(tensor: Tensor) -> Tensor:
    return Tensor(tensor.shape, Storage.F32, lambda: tensor.values().view(np.uint8))


@functools.cache
def _dequantizes(storage: Storage) -> bool:
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[storage][1], np.uint8), storage)
    except NotImplementedError:
        return False
    return True
