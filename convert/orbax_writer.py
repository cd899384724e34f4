"""Saves a model's pytree, in the canonical layout, as an Orbax checkpoint with its document."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

import jax
import numpy as np

from jaxir import host
from jaxir.convert import orbax_reader as layout
from jaxir.convert.adapters.files import AdapterSource
from jaxir.convert.checkpoint import Checkpoint, Tensor
from jaxir.convert.documents import DOCUMENT_KEY, DocumentSource
from jaxir.convert.gguf_writer import to_gguf, write_gguf
from jaxir.convert.packing import pack_model, packed_bytes
from jaxir.convert.scales import ScaledTensor, scale_name
from jaxir.convert.sources import ModelSource, open_model
from jaxir.errors import JaxirError
from jaxir.extras import from_extra
from jaxir.files import as_path
from jaxir.ops.backend import XLA
from jaxir.ops.packed import Planar
from jaxir.trace.model import Model
from jaxir.trace.plan import Plan

_LEAST_CHUNK_BYTES = 2**20


def to_orbax(
    source: ModelSource | Model,
    output: str | os.PathLike[str],
    *,
    type: str | None = None,
    ir: DocumentSource | None = None,
    adapter: AdapterSource | None = None,
) -> Path:
    """Write a new folder, whole or not at all. Matrices keep their storage unless a `type` is given.

    `adapter` is merged into them, which without a `type` makes those that it changes F32.
    """
    from_extra("orbax.checkpoint", "orbax")
    host.check_not_forked()
    path = as_path("output", output)
    try:
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise JaxirError(f"{path} exists already; name a new or empty folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(".part", f".{path.name}.", path.parent) as scratch:
            if type is not None:
                source = to_gguf(source, Path(scratch, "converted.gguf"), type=type, ir=ir, adapter=adapter)
                adapter = None
            _write(Path(scratch, "checkpoint").resolve(), *open_model(source, ir, adapter))
            Path(scratch, "checkpoint").replace(path)
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as the latter
        raise JaxirError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from None
    return path


def _write(folder: Path, checkpoint: Checkpoint, plan: Plan) -> None:
    if (needed := packed_bytes(checkpoint.tensors, plan)) > (free := host.free_memory()):
        raise JaxirError(
            f"the model is too large for memory: saving its weights takes {host.describe_bytes(needed)}, "
            f"but this machine has {host.describe_bytes(free)} free"
        )
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        tree, tensors = _leaves(pack_model(checkpoint, plan, XLA, "f32"), checkpoint.tensors)
    manifest = {"format": layout.FORMAT, "version": layout.VERSION, "tensors": tensors}
    metadata = {key: value for key, value in checkpoint.metadata.items() if not key.startswith(DOCUMENT_KEY)}

    write_gguf(folder / layout.METADATA, metadata, {})
    (folder / layout.DOCUMENT).write_bytes(plan.document.text.encode())
    (folder / layout.MANIFEST).write_text(json.dumps(manifest))
    orbax = from_extra("orbax.checkpoint", "orbax")
    chunks = jax.tree.map(  # a chunk for each member, so that reading one tensor fetches no other
        lambda a: orbax.SaveArgs(chunk_byte_size=max(a[0].nbytes, _LEAST_CHUNK_BYTES), shard_axes=(0,)), tree
    )
    with orbax.Checkpointer(orbax.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=True)) as saver:
        saver.save(folder / layout.WEIGHTS, orbax.args.PyTreeSave(tree, save_args=chunks))


def _leaves(model: Model, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The model's arrays as nested dictionaries and lists, and where each tensor lies among them."""
    tree: dict[str, Any] = {}
    entries: dict[str, dict[str, Any]] = {}
    scales: dict[str, dict[str, Any]] = {}
    for name, spec in model.plan.stacks.items():
        key = quote(name, safe="{}'")
        if not spec.matrix:
            tree.setdefault("arrays", {})[key] = model.arrays[name]
            entries |= {each: {"leaf": f"arrays.{key}", "member": n} for n, each in enumerate(spec.tensors)}
            continue
        stack = model.matrices[name]
        tree.setdefault("matrices", {})[key] = [
            part.fields for part in stack.parts if isinstance(part, Planar)
        ]
        for tensor, (part, member) in zip(spec.tensors, stack.places, strict=True):
            format = stack.parts[part].format
            entries[tensor] = {"leaf": f"matrices.{key}.{part}", "member": member, "type": format.name}
        for member, tensor in enumerate(spec.tensors):
            if isinstance(tensors[tensor], ScaledTensor):
                tree.setdefault("scales", {})[key] = stack.scales
                scales[scale_name(tensor)] = {
                    "shape": stack.shape[:1],
                    "leaf": f"scales.{key}",
                    "member": member,
                }
    shaped = {name: {"shape": tensors[name].shape, **entry} for name, entry in entries.items()}
    return jax.tree.map(np.asarray, tree), shaped | scales
