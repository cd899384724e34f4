"""Finds a model's multi-token prediction layer: in its own file or folder, or in an mtp- file beside it."""

from collections.abc import Iterator
from dataclasses import replace

from jaxir import ir
from jaxir.convert.architectures import mtp
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.checkpoint import Checkpoint, Tensor
from jaxir.convert.documents import DOCUMENT_KEY
from jaxir.convert.hub_files import mtp_files
from jaxir.convert.hub_names import hub_name
from jaxir.convert.scales import named_tensors
from jaxir.convert.sources import ModelSource, open_checkpoint, open_model
from jaxir.errors import JaxirError
from jaxir.trace.plan import Plan

_ARCHITECTURE = "general.architecture"


def find_mtp(model: Checkpoint, source: ModelSource | Checkpoint) -> Checkpoint:
    """What holds the MTP layer of a model that came from `source`."""
    if (architecture := model.metadata.get(_ARCHITECTURE)) not in mtp.ARCHITECTURES:
        raise JaxirError(
            f"{model.path} has no MTP layer that can draft: its architecture is {architecture}, and these "
            f'may have one: {", ".join(mtp.ARCHITECTURES)}. Draft with a smaller model, or with "ngram"'
        )
    for holder in _candidates(model, source):
        if _layer(holder, model):
            return holder
    raise JaxirError(
        f"{model.path} has no MTP layer ({_prefix(model)}nextn.*), and no mtp-*.gguf file beside it has its "
        'layer. Use a file that was converted with it, or draft with a smaller model or with "ngram"'
    )


def open_mtp(holder: Checkpoint, model: Checkpoint) -> tuple[Checkpoint, Plan]:
    """The layer as a model of one block. Its tensors outside that block are `model`'s, not copies."""
    if not (layer := _layer(holder, model)):
        raise JaxirError(f"{holder.path} is the MTP layer of another model than {model.path}")
    sizes = f"{model.metadata[_ARCHITECTURE]}."
    metadata = {key: value for key, value in model.metadata.items() if not key.startswith(DOCUMENT_KEY)}
    metadata |= {key: value for key, value in holder.metadata.items() if key.startswith(sizes)}
    outer = {name: tensor for name, tensor in model.tensors.items() if not name.startswith("blk.")}
    document = mtp.build(checkpoint := Checkpoint(holder.path, metadata, outer | layer))
    read = {name.rpartition(".")[0] for name in named_tensors(ir.parse_document(document))}
    outer = {name: tensor for name, tensor in outer.items() if name.rpartition(".")[0] in read}
    return open_model(replace(checkpoint, tensors=outer | layer), document)


def stored_name(name: str, model: Checkpoint) -> str:
    """In its file, of a tensor that `open_mtp` gives."""
    return name.replace("blk.0.", _prefix(model))


def _candidates(model: Checkpoint, source: ModelSource | Checkpoint) -> Iterator[Checkpoint]:
    yield model
    if model.path.is_file():
        for name in mtp_files([each.name for each in model.path.parent.glob("*.gguf")], model.path.name):
            yield open_checkpoint(model.path.parent / name)
        if isinstance(source, str) and (repository := hub_name(source)):
            from jaxir.convert.hub import download_mtp

            if path := download_mtp(repository, model.path.name):
                yield open_checkpoint(path)


def _layer(holder: Checkpoint, model: Checkpoint) -> dict[str, Tensor]:
    """The tensors of its first MTP layer as those of block 0, if it has one that suits the model."""
    if holder.metadata.get(_ARCHITECTURE) not in mtp.ARCHITECTURES or _form(holder) != _form(model):
        return {}
    prefix = _prefix(model)
    layer = {"blk.0." + n.removeprefix(prefix): t for n, t in holder.tensors.items() if n.startswith(prefix)}
    return layer if any(name.startswith(mtp.OWN) for name in layer) else {}


def _form(checkpoint: Checkpoint) -> tuple[str, int, int]:
    keys = Keys(checkpoint, str(checkpoint.metadata.get(_ARCHITECTURE)), strict=False)
    return keys.architecture, keys.width, keys.layers


def _prefix(model: Checkpoint) -> str:
    return f"blk.{_form(model)[2]}."
