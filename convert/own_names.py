"""Reads a folder's safetensors as they are, for a document that names them."""

from pathlib import Path

import numpy as np

from jaxir import ir
from jaxir.convert.checkpoint import Checkpoint
from jaxir.convert.hf_reader import ADAPTER, FAMILIES, INDEX, WEIGHTS, generation_keys, stored_tensors
from jaxir.convert.hf_vocabulary import vocabulary_metadata
from jaxir.convert.json_files import read_json
from jaxir.convert.scales import named_tensors
from jaxir.convert.tasks import task_of


def is_of_unknown_family(folder: Path) -> bool:
    """Whether it has safetensors, and no config.json or one whose `model_type` jaxir has no builder for."""
    config = read_json(path) if (path := folder / "config.json").exists() else {}
    has_weights = (folder / WEIGHTS).exists() or (folder / INDEX).exists()
    return has_weights and str(config.get("model_type")) not in FAMILIES and not task_of(folder)


def goes_by_own_names(folder: Path, document: ir.Document) -> bool:
    """For a known family a document may use GGUF's names too. The name of its embedding tells which."""
    tables = {
        document.tensor_names(node, None)["weight"] for node in document.embed if node.op == "embedding"
    }
    return is_of_unknown_family(folder) or bool(
        tables & stored_tensors(folder).keys() - {"token_embd.weight"}
    )


def read_as_stored(folder: Path, document: ir.Document | None = None) -> Checkpoint:
    """Nothing is renamed or reordered. Without a document, the result only lists the tensors."""
    if document is None:
        return Checkpoint(folder, {}, stored_tensors(folder))
    layers = max(document.weight_index) + 1
    metadata = {
        "general.architecture": "paperkiln",
        "paperkiln.block_count": np.uint32(layers),
        **vocabulary_metadata(folder, document.vocab),
        **generation_keys(folder),
    }
    tensors = stored_tensors(folder, needed=named_tensors(document))
    return Checkpoint(folder, metadata, tensors, (folder / ADAPTER).exists())
