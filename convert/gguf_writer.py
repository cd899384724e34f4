"""Writes a model as a standard GGUF file."""

import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Storage
from gguf import GGUFValueType, LlamaFileType
from jaxtyping import UInt8

from jaxir import ir
from jaxir.convert.adapters.files import AdapterSource
from jaxir.convert.architectures import build_document
from jaxir.convert.checkpoint import Checkpoint, Metadata, Tensor
from jaxir.convert.documents import DOCUMENT_KEY, DocumentSource
from jaxir.convert.gguf_reader import NUMBER_TYPES
from jaxir.convert.model_files import model_files
from jaxir.convert.mtp_layers import open_mtp, stored_name
from jaxir.convert.packing import packed_bytes
from jaxir.convert.portability import llama_cpp_differences
from jaxir.convert.scales import apply_scales, find_scales
from jaxir.convert.sources import ModelSource, open_stored
from jaxir.errors import JaxirError, JaxirWarning
from jaxir.files import as_path, check_outputs, replacing
from jaxir.progress import track
from jaxir.trace.model import Model
from jaxir.trace.plan import Plan

TYPES = {
    "f32": (Storage.F32, LlamaFileType.ALL_F32),
    "f16": (Storage.F16, LlamaFileType.MOSTLY_F16),
    "bf16": (Storage.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (Storage.Q8_0, LlamaFileType.MOSTLY_Q8_0),
    "q4_0": (Storage.Q4_0, LlamaFileType.MOSTLY_Q4_0),
}
_ARCHITECTURE = "general.architecture"
_VALUE_TYPES = {dtype: GGUFValueType(kind) for kind, dtype in NUMBER_TYPES.items()}
_KEPT_EXACT = {
    ("pos_embedding", "weight"),
    ("moe_ffn", "router"),
    ("experts", "router.weight"),
    ("depth_route", "weight"),
}
_CHUNK_VALUES = 2**20


def to_gguf(
    source: ModelSource | Checkpoint | Model,
    output: str | os.PathLike[str],
    *,
    type: str | None = None,
    embed_ir: bool = False,
    ir: DocumentSource | None = None,
    adapter: AdapterSource | None = None,
) -> Path:
    """Convert a GGUF file, a folder or a hub model, or save a `Model`, one tensor at a time.

    Without `type`, a `Model` keeps its storage types, and any other source becomes Q8_0.
    `embed_ir` stores the document in the file. A document given as `ir`, or one that the source came
    with, is always stored. `adapter` is merged into the matrices before they are rounded.
    """
    if type is None and not isinstance(source, Model):
        type = "q8_0"
    if type is not None and str(type).lower() not in TYPES:
        raise JaxirError(f"the type {type!r} cannot be written; these can: {', '.join(TYPES)}")
    origin = source.lexicon if isinstance(source, Model) else source
    inputs = model_files(getattr(origin, "path", origin), ir, adapter)
    check_outputs([path := as_path("output", output)], inputs)
    checkpoint, plan = open_stored(source, ir, adapter)
    packed_bytes(checkpoint.tensors, plan)
    scales = find_scales(checkpoint, plan.document)
    checkpoint = replace(checkpoint, tensors=apply_scales(checkpoint.tensors, scales))
    metadata = {k: v for k, v in checkpoint.metadata.items() if not k.startswith(DOCUMENT_KEY)}
    storages: dict[str, Storage] = {}
    if type is not None:
        storage, file_type = TYPES[type.lower()]
        metadata["general.file_type"] = np.uint32(file_type)
        # Models come in MXFP4 as they were trained, so that any other type would only be larger or worse.
        targets = (_mtp_storages(checkpoint, storage) | _storages(plan, storage)).items()
        storages = {name: to for name, to in targets if checkpoint.tensors[name].storage != Storage.MXFP4}
    metadata["general.quantization_version"] = np.uint32(gguf.GGML_QUANT_VERSION)
    if embed_ir or DOCUMENT_KEY in checkpoint.metadata or not _builds(checkpoint, plan.document):
        metadata = _with_document(metadata, checkpoint, plan.document)
    write_gguf(path, metadata, checkpoint.tensors, storages)
    if _builds(checkpoint, plan.document) and (differences := "; ".join(llama_cpp_differences(checkpoint))):
        message = f"llama.cpp will not run {path.name} as jaxir does: it {differences}"
        warnings.warn(message, JaxirWarning, stacklevel=2)
    return path


def write_gguf(
    path: Path, metadata: Metadata, tensors: Mapping[str, Tensor], storages: Mapping[str, Storage]
) -> None:
    """Tensors that `storages` does not name keep their type."""
    with replacing(path) as temporary:
        writer = gguf.GGUFWriter(temporary, str(metadata.get(_ARCHITECTURE)))
        for key, value in metadata.items():
            if key not in (_ARCHITECTURE, "general.alignment") and not _is_empty_array(value):
                writer.add_key_value(key, *_typed(value))
        targets = {name: storages.get(name, tensor.storage) for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, targets[name])
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), targets[name])
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in track(tensors.items(), f"Writing {path.name}", len(tensors)):
                writer.write_tensor_data(_converted(tensor, targets[name]))
        finally:
            writer.close()


def _builds(checkpoint: Checkpoint, document: ir.Document) -> bool:
    """Whether a reader would arrive at this document from the metadata alone."""
    try:
        return ir.parse_document(build_document(checkpoint)) == document
    except JaxirError:
        return False


def _with_document(metadata: Metadata, checkpoint: Checkpoint, document: ir.Document) -> dict[str, Any]:
    """A file may name one of llama.cpp's architectures only if its document is the IR's graph for it."""
    keys = {
        DOCUMENT_KEY: document.text,
        f"{DOCUMENT_KEY}_version": np.uint32(document.json["ir_version"]),
    }
    with suppress(JaxirError):  # a document that holds -0.0 has no digest
        keys[f"{DOCUMENT_KEY}_sha256"] = ir.digest(document.text)
    try:
        ir.check_embedded(
            {**metadata, **keys}, checkpoint.shapes, lambda: build_document(checkpoint, strict=True)
        )
    except ir.RuleError as error:
        if _builds(checkpoint, document):
            raise JaxirError(
                f"llama.cpp could not run this model with its document embedded: {error}"
            ) from None
        prefix = f"{metadata.get(_ARCHITECTURE)}."
        renamed = {
            "paperkiln." + k.removeprefix(prefix) if k.startswith(prefix) else k: v
            for k, v in metadata.items()
        }
        return renamed | {_ARCHITECTURE: "paperkiln"} | keys
    return {**metadata, **keys}


def _storages(plan: Plan, storage: Storage) -> dict[str, Storage]:
    """As llama.cpp chooses: vectors, positions and routers in F32, and the head in no fewer than 8 bits."""
    storages: dict[str, Storage] = {}
    for step, finest in [(step, storage) for step, _ in plan.steps()] + [
        (step, Storage.Q8_0 if storage == Storage.Q4_0 else storage) for step in plan.head
    ]:
        for each in (step, *step.siblings):
            for role, (name, _) in each.places.items():
                if role in ("state", "table"):
                    continue
                spec, target = plan.stacks[name], finest
                if not spec.matrix or (each.node.op, role) in _KEPT_EXACT:
                    target = Storage.F32
                elif spec.matrix[2] % gguf.GGML_QUANT_SIZES[target][0]:
                    target = Storage.F16
                storages |= dict.fromkeys(spec.tensors, target)
    return storages


def _mtp_storages(checkpoint: Checkpoint, storage: Storage) -> dict[str, Storage]:
    """Those of its MTP layer. One that cannot run stays as it is."""
    try:
        _, plan = open_mtp(checkpoint, checkpoint)
    except JaxirError:
        return {}
    return {stored_name(name, checkpoint): to for name, to in _storages(plan, storage).items()}


def _converted(tensor: Tensor, storage: Storage) -> UInt8[np.ndarray, "rows row_bytes"]:
    rows = (stored := tensor.read()).reshape(-1, stored.shape[-1])
    if storage == tensor.storage:
        return rows
    step = max(_CHUNK_VALUES // tensor.shape[-1], 1)
    chunks = (gguf.dequantize(rows[at : at + step], tensor.storage) for at in range(0, len(rows), step))
    return np.concatenate([gguf.quantize(chunk, storage).view(np.uint8) for chunk in chunks])


def _is_empty_array(value: Any) -> bool:
    return isinstance(value, list | np.ndarray) and len(value) == 0


def _typed(value: Any) -> tuple[Any, GGUFValueType, GGUFValueType | None]:
    if isinstance(value, np.ndarray):
        return value.tolist(), GGUFValueType.ARRAY, _VALUE_TYPES[value.dtype]
    if isinstance(value, list):
        items = [_typed(item) for item in value]
        return [item[0] for item in items], GGUFValueType.ARRAY, items[0][1]
    if isinstance(value, str):
        return value.encode("utf-8", "surrogateescape"), GGUFValueType.STRING, None
    number = np.asarray(value)
    return number.item(), _VALUE_TYPES[number.dtype], None
