"""Sessions on disk. docs/sessions.md describes the format."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

from jaxir.engine.cache.snapshot import Contents, Snapshot
from jaxir.engine.device.slots import SequenceState, Slots, read_page
from jaxir.errors import JaxirError
from jaxir.files import replacing
from jaxir.ops.cache import PAGE
from jaxir.trace.model import Model

FORMAT = "jaxir session"
VERSION = 1
_CACHE_LAYOUT = 1  # raise it when the arrays of a cache change meaning; older files then replay their ids

Arrays = Mapping[str, np.ndarray]


def save(path: Path, snapshot: Snapshot, fingerprint: str) -> None:
    contents = snapshot.contents
    assert contents
    arrays = {
        "ids": np.array(snapshot.ids, np.int32),
        "oldest_text": np.array([contents.oldest_text], np.int32),
        "entries": np.array(list(contents.pages), np.int32).reshape(-1, 2),
    }
    recurrent, depths = contents.state
    leaves = jax.tree.leaves(
        (
            recurrent,
            None if depths is None else np.asarray(depths)[:, : len(snapshot)],
            [*contents.pages.values()],
        )
    )
    arrays |= {f"cache.{index}": leaf for index, leaf in enumerate(leaves)}
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "model": fingerprint,
        "cache": _cache_kind(snapshot.model),
        "sha256": _checksum(arrays),
    }
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(arrays, metadata))


def load(path: Path, model: Model, ctx: int, fingerprints: Sequence[str]) -> Snapshot:
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            _check_header(path, metadata, fingerprints)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  # not iterable
    except FileNotFoundError:
        raise JaxirError(f"there is no file {path}") from None
    except (safetensors.SafetensorError, OSError) as error:
        raise JaxirError(f"{path} is not a saved session, or is truncated: {error}") from None
    ids, plan = arrays.get("ids", np.zeros(())), model.plan
    valid = (
        ids.ndim == 1
        and ids.dtype == np.int32
        and ((ids >= 0) & (ids < plan.vocab + plan.state_tokens)).all()
    )
    if not valid or metadata.get("sha256") != _checksum(arrays):
        raise JaxirError(f"{path} is damaged: its contents do not match its checksum")
    contents = None
    if metadata["model"] == fingerprints[0] and metadata.get("cache") == _cache_kind(model):
        with suppress(LookupError, ValueError):
            contents = _read_contents(arrays, model, ctx)
    return Snapshot(model, tuple(ids.tolist()), contents)


def _check_header(path: Path, metadata: Mapping[str, str], fingerprints: Sequence[str]) -> None:
    if metadata.get("format") != FORMAT:
        raise JaxirError(f"{path} is not a saved session")
    if metadata.get("version") != str(VERSION):
        raise JaxirError(
            f"{path} has the format version {metadata.get('version')}, which needs a later jaxir"
        )
    if metadata.get("model") not in fingerprints:
        raise JaxirError(f"{path} was saved with another model: the weights or the document differ")


def _read_contents(arrays: Arrays, model: Model, ctx: int) -> Contents:
    """Raises `ValueError` or `LookupError` if the arrays are not what this model keeps."""
    plan, length = model.plan, len(arrays["ids"])
    places = [(table, index) for table, index in arrays["entries"].reshape(-1, 2).tolist()]
    one = jax.eval_shape(lambda model: Slots.empty(model, 1, length, dict.fromkeys(plan.pools, 1)), model)
    page = {name: jax.eval_shape(read_page, pool, 0) for name, pool in one.pools.items()}
    halves = 1 + plan.has_turns
    expected, structure = jax.tree.flatten(
        (*one.states, [page[plan.page_groups[table // halves].pool] for table, _ in places])
    )
    leaves = [arrays[f"cache.{index}"] for index in range(len(expected))]
    if [(a.shape, a.dtype) for a in leaves] != [(a.shape, a.dtype) for a in expected]:
        raise ValueError("the cache has other shapes")
    recurrent, depths, pages = jax.tree.unflatten(structure, leaves)
    state = SequenceState(recurrent, jax.tree.map(lambda d: np.pad(d, ((0, 0), (0, ctx - length))), depths))
    return Contents(int(arrays["oldest_text"][0]), state, dict(zip(places, pages, strict=True)))


def _cache_kind(model: Model) -> str:
    """The groups of layers are named, unless one has all the pages and keeps them."""
    groups = model.plan.page_groups
    named = list(groups) if len(groups) > 1 or any(each.window for each in groups) else []
    return json.dumps([_CACHE_LAYOUT, PAGE, model.kv_format, model.backend.activations, *named])


def _checksum(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(name.encode() + arrays[name].tobytes())
    return digest.hexdigest()
