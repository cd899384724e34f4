"""Writes a model as a standard GGUF file."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType

from jaxir import ir
from jaxir.convert.adapters.files import AdapterSource
from jaxir.convert.architectures import build_document
from jaxir.convert.checkpoint import Checkpoint, Metadata, Tensor
from jaxir.convert.documents import DOCUMENT_KEY, DocumentSource
from jaxir.convert.gguf_reader import NUMBER_TYPES
from jaxir.convert.model_files import model_files, paths_among
from jaxir.convert.packing import packed_bytes
from jaxir.convert.portability import llama_cpp_differences
from jaxir.convert.quantise.windows import TOKENS, Calibration
from jaxir.convert.sources import ModelSource, open_model
from jaxir.errors import JaxirError, JaxirWarning
from jaxir.files import as_path, check_outputs, replacing
from jaxir.progress import track
from jaxir.trace.model import Model

_ARCHITECTURE = "general.architecture"
_VALUE_TYPES = {dtype: GGUFValueType(kind) for kind, dtype in NUMBER_TYPES.items()}


def to_gguf(
    source: ModelSource | Checkpoint | Model,
    output: str | os.PathLike[str],
    *,
    type: str | None = None,
    size: int | str | None = None,
    calibrate: Calibration | None = None,
    imatrix: str | os.PathLike[str] | None = None,
    calibration_tokens: int = TOKENS,
    embed_ir: bool = False,
    ir: DocumentSource | None = None,
    adapter: AdapterSource | None = None,
) -> Path:
    """Convert a GGUF file, a folder or a hub model, or save a `Model`, one tensor at a time.

    Args:
        type: A storage type or one of llama.cpp's mixes, such as "q4_k_m". Without it or `size`, a `Model`
            keeps its storage types, and any other source becomes Q8_0.
        size: The most that the file may take, in bytes or as in "2.5GB". Each matrix's type is chosen to fit.
        calibrate: A file of text or JSONL, or rows of text or messages, on which the rounding is fitted.
        imatrix: An importance matrix that llama.cpp made, in place of `calibrate`.
        calibration_tokens: The most of `calibrate` that is used.
        embed_ir: Stores the document in the file. One given as `ir`, or that the source came with, always is.
        adapter: Is merged into the matrices before they are rounded.
    """
    from jaxir.convert.quantise.recipe import Recipe  # slow to import, and loading does not need it

    if all(each is None for each in (type, size, calibrate, imatrix)) and not isinstance(source, Model):
        type = "q8_0"
    recipe = Recipe(type, size, calibrate, imatrix, calibration_tokens)
    origin = source.lexicon if isinstance(source, Model) else source
    inputs = *model_files(getattr(origin, "path", origin), ir, adapter), *paths_among(calibrate, imatrix)
    check_outputs([path := as_path("output", output)], inputs)
    checkpoint, plan = open_model(source, ir, adapter)
    packed_bytes(checkpoint.tensors, plan)
    metadata = {k: v for k, v in checkpoint.metadata.items() if not k.startswith(DOCUMENT_KEY)}
    metadata["general.quantization_version"] = np.uint32(gguf.GGML_QUANT_VERSION)
    if embed_ir or DOCUMENT_KEY in checkpoint.metadata or not _builds(checkpoint, plan.document):
        metadata = _with_document(metadata, checkpoint, plan.document)
    with recipe.applied(replace(checkpoint, metadata=metadata), plan, path, _header_bytes) as result:
        write_gguf(path, result.metadata, result.tensors)
    if _builds(checkpoint, plan.document) and (differences := "; ".join(llama_cpp_differences(checkpoint))):
        message = f"llama.cpp will not run {path.name} as jaxir does: it {differences}"
        warnings.warn(message, JaxirWarning, stacklevel=2)
    return path


def write_gguf(path: Path, metadata: Metadata, tensors: Mapping[str, Tensor]) -> None:
    with replacing(path) as temporary, _after_header(temporary, metadata, tensors) as writer:
        for tensor in track(tensors.values(), f"Writing {path.name}", len(tensors)):
            writer.write_tensor_data(tensor.read())


@contextmanager
def _after_header(path: Path, metadata: Metadata, tensors: Mapping[str, Tensor]) -> Iterator[gguf.GGUFWriter]:
    with closing(gguf.GGUFWriter(path, str(metadata.get(_ARCHITECTURE)))) as writer:
        for key, value in metadata.items():
            if key not in (_ARCHITECTURE, "general.alignment") and not _is_empty_array(value):
                writer.add_key_value(key, *_typed(value))
        for name, tensor in tensors.items():
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, tensor.storage)
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), tensor.nbytes, tensor.storage)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        yield writer


def _header_bytes(checkpoint: Checkpoint) -> int:
    with (
        NamedTemporaryFile() as file,
        _after_header(Path(file.name), checkpoint.metadata, checkpoint.tensors) as writer,
    ):
        return writer.ggml_pad(os.fstat(file.fileno()).st_size, writer.data_alignment)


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
