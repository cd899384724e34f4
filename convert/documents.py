"""Finds the document that a file is run by: given, embedded, in a sidecar, or built from the metadata."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxir import ir
from jaxir.convert.architectures import build_document, spare_prefixes, upgraded
from jaxir.convert.checkpoint import ONLY_AN_ADAPTER, Checkpoint
from jaxir.convert.scales import find_scales, named_tensors
from jaxir.convert.tasks import BY_ARCHITECTURE, GENERATE
from jaxir.errors import JaxirError, JaxirWarning
from jaxir.ir.limits import MAX_SIZE
from jaxir.trace.plan import Plan
from jaxir.trace.planner import make_plan

DOCUMENT_KEY = "paperkiln.ir"
DocumentSource = str | os.PathLike[str] | Mapping[str, Any]


def read_document(source: DocumentSource) -> ir.Document:
    """A document from a path, or from its JSON as text or as a mapping."""
    if isinstance(source, Mapping) or (isinstance(source, str) and source.lstrip("\ufeff \t\r\n")[:1] == "{"):
        return ir.parse_document(source)
    if not isinstance(source, str | os.PathLike):
        raise JaxirError(f"ir must be a path, JSON text or a mapping, not {type(source).__name__}")
    return ir.parse_document(_read(Path(source)))


def in_current_layout(file: Checkpoint, given: DocumentSource | None = None) -> Checkpoint:
    """A GGUF file as its builder needs it, unless the user's document names a tensor that would go."""
    current = upgraded(file)
    if (replaced := file.tensors.keys() - current.tensors.keys()) and (own := given or _sidecar(file)):
        return file if replaced & named_tensors(read_document(own)) else current
    return current


def plan_for(checkpoint: Checkpoint, given: DocumentSource | None = None) -> Plan:
    """The plan for a file. A tensor that it leaves out is an error, unless someone chose the document."""
    document, is_built = _find_document(checkpoint, given)
    plan = make_plan(document, checkpoint.shapes)
    if unread := _unread_tensors(checkpoint, document):
        if is_built:
            raise unread_error(checkpoint.path, unread)
        warnings.warn(_never_read(checkpoint.path, unread), JaxirWarning, stacklevel=3)
    return plan


def unread_error(path: Path, names: Sequence[str]) -> JaxirError:
    return JaxirError(f"{_never_read(path, names)}. Results would be wrong without them, so it is not loaded")


def _find_document(checkpoint: Checkpoint, given: DocumentSource | None) -> tuple[ir.Document, bool]:
    """Also says whether it was built from the metadata."""
    metadata, shapes = checkpoint.metadata, checkpoint.shapes
    _refuse_other_kinds(checkpoint, given)
    embedded = metadata.get(DOCUMENT_KEY)
    beside = _read(sidecar) if (sidecar := _sidecar(checkpoint)) else None

    if given is not None:
        document = read_document(given)
    elif isinstance(embedded, str):
        document = ir.parse_document(embedded)
    else:
        document = ir.parse_document(build_document(checkpoint) if beside is None else beside)
    ir.check_embedded(metadata, shapes, lambda: build_document(checkpoint, strict=True))
    if isinstance(embedded, str) and beside is not None:
        ir.check_sidecar(embedded, beside)
    ir.check_container(document, metadata, shapes)
    return document, given is None and not isinstance(embedded, str) and beside is None


def _sidecar(checkpoint: Checkpoint) -> Path | None:
    if checkpoint.path.is_file() and (path := checkpoint.path.with_suffix(".ir.json")).is_file():
        return path
    return None


def _unread_tensors(checkpoint: Checkpoint, document: ir.Document) -> list[str]:
    """An input_scale serves only engines that round activations to 4 or 8 bits with one fixed scale."""
    read = named_tensors(document).union(find_scales(checkpoint, document).values())
    unread = [name for name in checkpoint.tensors if name not in read and not name.endswith(".input_scale")]
    spare = spare_prefixes(checkpoint) if unread else ()
    return [name for name in unread if not name.startswith(spare)]


def _never_read(path: Path, names: Sequence[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return f"{path} has tensors that the graph never reads: {', '.join(names[:4])}{more}"


def _refuse_other_kinds(checkpoint: Checkpoint, given: DocumentSource | None) -> None:
    kind, architecture = (str(checkpoint.metadata.get(f"general.{key}")) for key in ("type", "architecture"))
    if kind == "adapter":
        raise JaxirError(f"{checkpoint.path} {ONLY_AN_ADAPTER}")
    if checkpoint.is_mtp_file and not given:
        raise JaxirError(f'{checkpoint.path} is only an MTP layer; load its model, with draft="mtp"')
    if kind in ("mmproj", "projector") or architecture == "clip":
        raise JaxirError(
            f"{checkpoint.path} is a multimodal projector, not a model; give the language model's file"
        )
    if (task := BY_ARCHITECTURE.get(architecture)) and DOCUMENT_KEY not in checkpoint.metadata and not given:
        raise task.refusal(checkpoint.path, GENERATE)
    if not checkpoint.tensors:
        raise JaxirError(f"{checkpoint.path} holds no tensors; `load_tokenizer` reads a vocabulary alone")


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_SIZE + 1)
    except OSError as error:
        raise JaxirError(f"cannot read the document {path}: {error.strerror}") from None
