"""Turns what a user names as a model into a file or folder on this machine."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import gguf

from jaxir.convert.adapters.files import AdapterSource, adapter_of, merge
from jaxir.convert.checkpoint import Checkpoint
from jaxir.convert.documents import DocumentSource, in_current_layout, plan_for, read_document
from jaxir.convert.gguf_reader import read_gguf
from jaxir.convert.hf_reader import check_settings, read_config, read_folder
from jaxir.convert.hub_names import hub_name
from jaxir.convert.loaded import as_checkpoint
from jaxir.convert.orbax_reader import OrbaxCheckpoint, is_orbax, read_orbax
from jaxir.convert.own_names import goes_by_own_names, read_as_stored
from jaxir.convert.scales import apply_scales, find_scales
from jaxir.convert.tasks import GENERATE, is_voice, task_of
from jaxir.trace.model import Model
from jaxir.trace.plan import Plan
from jaxir.trace.planner import make_plan

ModelSource = str | os.PathLike[str]


def open_model(
    source: ModelSource | Checkpoint | Model,
    ir: DocumentSource | None = None,
    adapter: AdapterSource | None = None,
) -> tuple[Checkpoint, Plan]:
    """The tensors, with each matrix joined to its scale, and their plan."""
    checkpoint, plan = open_stored(source, ir, adapter)
    scales = find_scales(checkpoint, plan.document)
    return replace(checkpoint, tensors=apply_scales(checkpoint.tensors, scales)), plan


def open_stored(
    source: ModelSource | Checkpoint | Model, ir: DocumentSource | None, adapter: AdapterSource | None = None
) -> tuple[Checkpoint, Plan]:
    """The tensors as they are stored, and their plan. The source's own adapter is merged, then `adapter`."""
    own: AdapterSource | None
    if isinstance(source, Model):
        checkpoint, own = as_checkpoint(source), adapter_of(source)
        plan = source.plan if ir is None else plan_for(checkpoint, ir)
    else:
        checkpoint = source if isinstance(source, Checkpoint) else open_checkpoint(source, ir)
        if ir is None and isinstance(checkpoint, OrbaxCheckpoint):
            ir = checkpoint.document
        own, plan = checkpoint.path if checkpoint.has_adapter else None, plan_for(checkpoint, ir)
    for each in (own, adapter):
        if each is not None:
            checkpoint = replace(merge(each, checkpoint, plan), has_adapter=False)
            plan = make_plan(plan.document, checkpoint.shapes)
    return checkpoint, plan


def open_checkpoint(source: ModelSource, ir: DocumentSource | None = None) -> Checkpoint:
    """With `ir`, a folder's tensors keep their own names if that document goes by those."""

    def refuse_other_tasks(path: Path) -> None:
        if (path.is_dir() or is_voice(path)) and (task := task_of(path)):  # a GGUF file may bring a document
            raise task.refusal(source, GENERATE)

    path = locate(source, check=refuse_other_tasks, any_family=ir is not None)
    if not path.is_dir():
        return in_current_layout(read_gguf(path), ir)
    if is_orbax(path):
        return read_orbax(path)
    if ir is not None and goes_by_own_names(path, document := read_document(ir)):
        return read_as_stored(path, document)
    return read_folder(path)


def locate(
    source: ModelSource,
    weights: bool = True,
    check: Callable[[Path], object] = lambda _: None,
    any_family: bool = False,
) -> Path:
    """A path that exists wins over a hub name. Without `weights`, a hub's safetensors are not fetched.

    `check` refuses a model that the caller has no use for, if possible before its weights are fetched.
    """

    def check_early(folder: Path) -> None:
        check(folder)
        if task_of(folder):
            read_config(folder)
        elif not any_family:
            check_settings(folder)

    if name := hub_name(source):
        from jaxir.convert.hub import download  # it converts, and so needs this module

        path = download(name, weights, check_early)
    else:
        path = Path(source).expanduser()
    check(path)
    return path


def named_type(source: ModelSource) -> gguf.GGMLQuantizationType | None:
    """The storage type after the colon of a hub name."""
    name = hub_name(source)
    return gguf.GGMLQuantizationType.__members__.get(name.tag.upper()) if name and name.tag else None
