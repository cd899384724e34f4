"""Sessions on disk. docs/sessions.md describes the format."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jaxtyping import Array, Bool, Int, UInt32

from jaxir.convert.checkpoint import Checkpoint
from jaxir.convert.packing import pack_stack
from jaxir.engine import programs
from jaxir.engine.context import Private
from jaxir.engine.runner import Runner
from jaxir.engine.snapshot import Cache, Snapshot
from jaxir.errors import JaxirError
from jaxir.files import replacing
from jaxir.ir.source import without_prose
from jaxir.ops.cache import PAGE
from jaxir.ops.packed import Stack
from jaxir.trace.model import Model
from jaxir.trace.state import empty_pools

FORMAT = "jaxir session"
VERSION = 1
_CACHE_LAYOUT = 1  # raise it when the arrays of a cache change meaning; older files then replay their ids

Arrays = Mapping[str, np.ndarray]


def save(path: Path, snapshot: Snapshot, fingerprint: str) -> None:
    arrays, cache = {"ids": snapshot._ids}, snapshot._cache
    assert cache
    arrays |= {
        "oldest_text": np.array([cache.oldest_text], np.int32),
        "entries": cache.entries.astype(np.int32),
    }
    depths = None if cache.private.depths is None else np.asarray(cache.private.depths)[:, : cache.held]
    leaves = jax.tree.leaves((cache.private.recurrent, depths, cache.pages))
    arrays |= {f"cache.{index}": leaf for index, leaf in enumerate(leaves)}
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "model": fingerprint,
        "cache": _cache_kind(snapshot._runner.model),
        "sha256": _checksum(arrays),
    }
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(arrays, metadata))


def load(path: Path, runner: Runner, fingerprints: Sequence[str]) -> Snapshot:
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            _check_header(path, metadata, fingerprints)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  # not iterable
    except FileNotFoundError:
        raise JaxirError(f"there is no file {path}") from None
    except (safetensors.SafetensorError, OSError) as error:
        raise JaxirError(f"{path} is not a saved session, or is truncated: {error}") from None
    ids, plan = arrays.get("ids", np.zeros(())), runner.model.plan
    valid = (
        ids.ndim == 1
        and ids.dtype == np.int32
        and ((ids >= 0) & (ids < plan.vocab + plan.state_tokens)).all()
    )
    if not valid or metadata.get("sha256") != _checksum(arrays):
        raise JaxirError(f"{path} is damaged: its contents do not match its checksum")
    runner.check_fits(len(ids), f"the session in {path}")
    cache = None
    if metadata["model"] == fingerprints[0] and metadata.get("cache") == _cache_kind(runner.model):
        with suppress(LookupError, ValueError):
            cache = _read_cache(arrays, runner)
    return Snapshot(runner, ids, cache)


def _check_header(path: Path, metadata: Mapping[str, str], fingerprints: Sequence[str]) -> None:
    if metadata.get("format") != FORMAT:
        raise JaxirError(f"{path} is not a saved session")
    if metadata.get("version") != str(VERSION):
        raise JaxirError(
            f"{path} has the format version {metadata.get('version')}, which needs a later jaxir"
        )
    if metadata.get("model") not in fingerprints:
        raise JaxirError(f"{path} was saved with another model: the weights or the document differ")


def _read_cache(arrays: Arrays, runner: Runner) -> Cache:
    """Raises `ValueError` or `LookupError` if the arrays are not what this model keeps."""
    model, held, entries = runner.model, len(arrays["ids"]), arrays["entries"]
    blank = runner.context().private
    page = jax.eval_shape(lambda: programs.read_page(empty_pools(model.plan, 1, model.kv_format), 0))
    depths = None if blank.depths is None else jax.ShapeDtypeStruct((1, held), np.int32)
    expected, structure = jax.tree.flatten((blank.recurrent, depths, [page] * len(entries)))
    leaves = [arrays[f"cache.{index}"] for index in range(len(expected))]
    if [(a.shape, a.dtype) for a in leaves] != [(a.shape, a.dtype) for a in expected]:
        raise ValueError("the cache has other shapes")
    recurrent, depths, pages = jax.tree.unflatten(structure, leaves)
    padded = None if depths is None else np.pad(depths, ((0, 0), (0, runner.ctx - held)))
    private = Private(*jax.device_put((recurrent, padded)))
    return Cache(held, int(arrays["oldest_text"][0]), private, entries, pages)


def _cache_kind(model: Model) -> str:
    return json.dumps([_CACHE_LAYOUT, PAGE, model.kv_format, model.backend.activations])


def _checksum(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(name.encode() + arrays[name].tobytes())
    return digest.hexdigest()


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
