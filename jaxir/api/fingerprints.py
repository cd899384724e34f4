"""What tells one model from another, for the sessions and jobs that were stored with it."""

import hashlib
import json
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32

from jaxir.convert.checkpoint import Checkpoint
from jaxir.convert.packing import pack_stack
from jaxir.errors import JaxirError
from jaxir.ir.source import without_prose
from jaxir.ops.packed import Stack
from jaxir.trace.model import Model


def fingerprints(model: Model, stored: Checkpoint | None = None) -> list[str]:
    """The first identifies the graph and the weights' values, whatever their layout, device or file.

    Any others are those of the conversions that the model's file replaced.
    A model that was widened unasked is the same model, and goes by the values that are `stored`.
    """
    sums: dict[str, Any] = {}
    for name, spec in model.plan.stacks.items():
        for member, tensor in enumerate(spec.tensors):
            if spec.matrix:
                stack, index = model.matrices[name], member
                if stored:
                    stack, index = _as_stored(stored, tensor, stack, member), 0
                parts = [_matrix_sum(stack, index, choice) for choice in range(spec.matrix[0])]
                sums[f"matrix {tensor}"] = [int(part) for part in parts]
            else:
                sums[f"array {tensor}"] = hashlib.sha256(np.asarray(model.arrays[name])[member]).hexdigest()
    documents = [model.plan.document.json, *(document for document, _ in model.lexicon.replaced)]
    graphs = ({key: each.get(key) for key in ("model", "embed", "block", "head")} for each in documents)
    texts = (json.dumps([without_prose(graph), sums], sort_keys=True) for graph in graphs)
    return [hashlib.sha256(text.encode()).hexdigest() for text in texts]


def _as_stored(stored: Checkpoint, tensor: str, loaded: Stack, member: int) -> Stack:
    with suppress(OSError, ValueError):
        stack = pack_stack([stored.tensors[tensor]], loaded.shape, tiled=False)
        if _same_in_bf16(stack, loaded, member):
            return stack
    raise JaxirError(f"{stored.path} has changed since it was loaded, and is needed to identify the model")


@jax.jit
def _same_in_bf16(single: Stack, stack: Stack, member: Int[Array, ""]) -> Bool[Array, ""]:
    return jnp.array_equal(single.bf16_matrix(0), stack.bf16_matrix(member), equal_nan=True)


@jax.jit
def _matrix_sum(stack: Stack, member: Int[Array, ""], choice: Int[Array, ""]) -> UInt32[Array, ""]:
    """A sum modulo 2**32, so in any order, of each value's bits mixed with its place."""
    bits = stack.matrix(member, choice).view(jnp.uint32).ravel()
    mixed = (bits + jnp.arange(len(bits), dtype=jnp.uint32) * jnp.uint32(0x9E3779B1)) ^ bits >> 15
    mixed *= jnp.uint32(0x85EBCA6B)
    return (mixed ^ mixed >> 13).sum(dtype=jnp.uint32)
