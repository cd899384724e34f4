"""The weights of a loaded Model, under the names that they have in its file."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import jax
import numpy as np
from gguf import GGMLQuantizationType as Storage
from jax.sharding import Mesh
from jaxtyping import Float32

from jaxir.convert.blocks import Fields
from jaxir.convert.checkpoint import Checkpoint, Tensor
from jaxir.convert.fields import PlanarTensor, Share
from jaxir.convert.packing import pack_stack
from jaxir.convert.scales import ScaledTensor
from jaxir.errors import JaxirError
from jaxir.ir.errors import show, suggest
from jaxir.ops.mesh import put, replicated_on, to_host
from jaxir.ops.packed import Planar, Stack, deinterleave
from jaxir.trace.model import Model

_ROUNDED_TO = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "mxfp4")  # all that gguf-py can


class Weights(Mapping[str, Float32[np.ndarray, "..."]]):
    """Each tensor is dequantised when it is looked up."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Float32[np.ndarray, "..."]:
        if name not in self._tensors:
            raise _unknown(name, self._tensors)
        return np.array(self._tensors[name].values())

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class UnknownTensorError(JaxirError, KeyError):
    __str__ = Exception.__str__  # KeyError's would quote the message


def read_weights(model: Model) -> Mapping[str, Float32[np.ndarray, "..."]]:
    """Every tensor that the model reads, by name, as f32 in the shape that `jaxir inspect` shows."""
    return Weights(as_checkpoint(model).tensors)


def replace_weights(model: Model, weights: Mapping[str, Any], *, type: str | None = None) -> Model:
    """A new model with these tensors, which shares the others with `model`.

    Each matrix is rounded to the storage type that it had, so that nothing compiles again. One of a K or IQ
    type becomes Q8_0. `type`, such as "f32", chooses the type instead.
    """
    tensors = dict(as_checkpoint(model).tensors)
    if not isinstance(weights, Mapping):
        raise JaxirError(f"weights must map the names of tensors to arrays, not {weights.__class__.__name__}")
    if type is not None and str(type).lower() not in _ROUNDED_TO:
        raise JaxirError(f"the type {type!r} cannot be written; these can: {', '.join(_ROUNDED_TO)}")
    values = {name: _checked(name, given, tensors) for name, given in weights.items()}
    matrices, arrays, mesh = dict(model.matrices), dict(model.arrays), model.backend.mesh
    for key, spec in model.plan.stacks.items():
        if values.keys().isdisjoint(spec.tensors):
            continue
        if spec.matrix:
            members = [
                _rounded(n, values[n], tensors[n], type) if n in values else tensors[n] for n in spec.tensors
            ]
            matrices[key] = pack_stack(
                members, spec.matrix, model.backend.tiled, mesh=mesh, split=matrices[key].split
            )
        else:
            rows = [(values[n] if n in values else tensors[n].values()).ravel() for n in spec.tensors]
            arrays[key] = put(np.stack(rows), replicated_on(mesh))
    return replace(model, matrices=matrices, arrays=arrays)


def as_checkpoint(model: Model) -> Checkpoint:
    """The model's metadata, and its tensors in their storage types. Nothing is read yet."""
    check_model(model)
    tensors: dict[str, Tensor] = {}
    for key, spec in model.plan.stacks.items():
        for member, name in enumerate(spec.tensors):
            if spec.matrix:
                tensors[name] = _matrix(model.matrices[key], member, spec.shape, model.backend.mesh)
            elif name not in tensors:
                tensors[name] = _array(model.arrays[key], member, spec.shape)
    return Checkpoint(model.lexicon.path or Path("the model"), model.lexicon._metadata, tensors)


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise JaxirError(f"the model must be a jaxir.Model, such as llm.model, not {type(model).__name__}")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(model)):
        raise JaxirError("a model's weights are read, replaced and saved outside jit, grad and vmap")


def _array(stack: jax.Array, member: int, shape: tuple[int, ...]) -> Tensor:
    return Tensor(
        shape,
        Storage.F32,
        lambda: np.array(np.asarray(stack)[member], np.float32).reshape(shape).view(np.uint8),
    )


def _matrix(stack: Stack, member: int, shape: tuple[int, ...], mesh: Mesh | None) -> Tensor:
    number, index = stack.places[member]
    format = (part := stack.parts[number]).format

    def fields(share: Share) -> Fields:
        if isinstance(part, Planar):
            whole = to_host({name: array[index] for name, array in part.fields.items()}, mesh)
        else:
            whole = deinterleave(format, np.asarray(part.tiles)[index])
        return {name: share.of(array[:, : stack.shape[1]]) for name, array in whole.items()}

    matrix = PlanarTensor.from_fields(shape, format, fields)
    if stack.scales is None or ((scales := np.asarray(stack.scales)[member]) == 1).all():
        return matrix
    return ScaledTensor.product(matrix, Tensor.of(scales))


def _checked(name: str, given: Any, tensors: Mapping[str, Tensor]) -> Float32[np.ndarray, "..."]:
    if name not in tensors:
        raise _unknown(name, tensors)
    try:
        values = np.asarray(given, np.float32)
    except (TypeError, ValueError):
        raise JaxirError(f"the new {name} must be an array of numbers, outside jit, grad and vmap") from None
    if values.shape != tensors[name].shape:
        raise JaxirError(f"{name} has the shape {list(tensors[name].shape)}, not {list(values.shape)}")
    if not np.isfinite(values).all():
        raise JaxirError(f"the new {name} has values that are NaN or infinite")
    return values


def _rounded(name: str, values: Float32[np.ndarray, "..."], old: Tensor, type: str | None) -> Tensor:
    kept = old.storage if old.storage.name.lower() in _ROUNDED_TO else Storage.Q8_0
    storage = Storage[type.upper()] if type else kept
    if values.shape[-1] % (block := gguf.GGML_QUANT_SIZES[storage][0]):
        raise JaxirError(f"{name} cannot be {storage.name}: the length of its rows is no multiple of {block}")
    stored = np.ascontiguousarray(gguf.quantize(values, storage)).view(np.uint8)
    return Tensor(values.shape, storage, lambda: stored)


def _unknown(name: object, known: Mapping[str, Tensor]) -> UnknownTensorError:
    return UnknownTensorError(f"the model has no tensor {show(name)}{suggest(str(name), known)}")
