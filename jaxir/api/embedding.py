"""Opens a model for embedding, whichever kind it is."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from jaxir import host
from jaxir.api.backends import choose_backend, default_kv_format
from jaxir.api.blueprint import Blueprint
from jaxir.convert.architectures import ARCHITECTURES
from jaxir.convert.checkpoint import Checkpoint, Metadata
from jaxir.convert.documents import DOCUMENT_KEY
from jaxir.convert.embedding_recipe import Pooling, Recipe, folder_recipe, gguf_recipe
from jaxir.convert.hf_reader import read_config, stored_tensors
from jaxir.convert.hub import download
from jaxir.convert.hub_names import hub_name
from jaxir.convert.orbax_reader import is_orbax
from jaxir.convert.packing import pack_model
from jaxir.convert.sources import ModelSource, locate, named_type, open_checkpoint, open_model
from jaxir.convert.tasks import BY_ARCHITECTURE, EMBED, task_of
from jaxir.engine.memory import admit
from jaxir.errors import JaxirError
from jaxir.media.embedding.bert import BertNetwork
from jaxir.media.embedding.bert_files import read_bert_folder, read_bert_gguf
from jaxir.media.embedding.causal import CausalNetwork, without_output_matrix
from jaxir.media.embedding.embedder import POOLINGS, Embedder, Network
from jaxir.ops.backend import Backend

Opened = tuple[Network, Metadata, Recipe]


def open_embedder(source: ModelSource, precision: str, pooling: Pooling | None) -> Embedder:
    backend = choose_backend(precision)
    if pooling not in (None, *POOLINGS):
        raise JaxirError(f"pooling must be one of {', '.join(POOLINGS)}, not {pooling!r}")
    path = locate(source, check=partial(_check_kind, source))
    opener = _open_folder if path.is_dir() and not is_orbax(path) else _open_file
    network, metadata, recipe = opener(source, path, backend, default_kv_format(backend, precision))
    return Embedder(network, metadata, replace(recipe, pooling=pooling or recipe.pooling))


def _check_kind(source: ModelSource, path: Path) -> None:
    """As far as a folder's settings tell."""
    if (task := task_of(path)) and task is not EMBED:
        raise task.refusal(source, EMBED)
    if not path.is_dir() or is_orbax(path):
        return
    _, folder = folder_recipe(path)
    language_models = [each.model_type for known in ARCHITECTURES.values() for each in known.sources]
    if (kind := read_config(folder).text("model_type")) not in language_models and task_of(
        folder
    ) is not EMBED:
        raise _unsupported(source, kind)


def _open_folder(source: ModelSource, path: Path, backend: Backend, kv_format: str) -> Opened:
    recipe, folder = folder_recipe(path)
    if task_of(folder) is EMBED:
        bert, metadata = read_bert_folder(folder, backend, named_type(source))
        return BertNetwork(bert), metadata, recipe
    with _read_with_or_without_head(folder) as checkpoint:
        return _causal(checkpoint, backend, kv_format), checkpoint.metadata, recipe


def _open_file(source: ModelSource, path: Path, backend: Backend, kv_format: str) -> Opened:
    checkpoint = open_checkpoint(path)
    metadata, recipe = checkpoint.metadata, gguf_recipe(checkpoint)
    kind = str(metadata.get("general.architecture"))
    if kind == "bert" and DOCUMENT_KEY not in metadata:
        return BertNetwork(read_bert_gguf(checkpoint, backend)), metadata, recipe
    if "bert" in kind and DOCUMENT_KEY not in metadata:
        raise _unsupported(source, kind)
    if (name := hub_name(source)) and path.is_relative_to(host.cache_folder() / "models"):
        settings = download(name._replace(tag=None), weights=False)  # a cached copy may lack some
        recipe, _ = folder_recipe(settings)
    return _causal(checkpoint, backend, kv_format), metadata, recipe


def _causal(checkpoint: Checkpoint, backend: Backend, kv_format: str) -> CausalNetwork:
    checkpoint, plan = open_model(checkpoint)
    plan = without_output_matrix(plan)
    admit([Blueprint(checkpoint, plan, backend, kv_format).footprint()], 1, None)
    return CausalNetwork(pack_model(checkpoint, plan, backend, kv_format))


@contextmanager
def _read_with_or_without_head(folder: Path) -> Iterator[Checkpoint]:
    """A folder that lacks its own output matrix is read through links, beside settings that call it tied."""
    config = read_config(folder)
    if config.within("text_config").flag("tie_word_embeddings", True) or "lm_head.weight" in stored_tensors(
        folder
    ):
        yield open_checkpoint(folder)
        return
    tied = {"tie_word_embeddings": True}
    settings = {**config.values, **tied, "text_config": {**config.section("text_config").values, **tied}}
    with tempfile.TemporaryDirectory() as links:
        (Path(links) / "config.json").write_text(json.dumps(settings))
        for path in folder.iterdir():
            if path.name != "config.json":
                (Path(links) / path.name).symlink_to(path.absolute())
        try:
            checkpoint = open_checkpoint(Path(links))
        except JaxirError as error:
            raise JaxirError(str(error).replace(links, str(folder))) from None
        tensors = dict(checkpoint.tensors)
        if "token_embd.weight" in tensors:  # only its shape is looked at
            tensors.setdefault("output.weight", tensors["token_embd.weight"])
        yield replace(checkpoint, path=folder, tensors=tensors)


def _unsupported(source: ModelSource, kind: str) -> JaxirError:
    encoders = ", ".join(name for name, task in BY_ARCHITECTURE.items() if task is EMBED)
    return JaxirError(
        f"{source} has the architecture {kind!r}, which is not supported. Text is embedded by {encoders} "
        f"and the language models that `jaxir run` takes; try {EMBED.default}"
    )
