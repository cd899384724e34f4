"""Finds the image encoder that goes with a language model."""

import re
from collections.abc import Sequence
from pathlib import Path

from jaxir.convert.hub_names import hub_name
from jaxir.convert.sources import ModelSource


def locate_projector(source: ModelSource) -> Path:
    """A projector's file, or the folder of a whole model's safetensors."""
    if name := hub_name(source):
        from jaxir.convert.hub import download_projector

        return download_projector(name)
    return Path(source).expanduser()


def projector_beside(source: ModelSource) -> ModelSource | None:
    """Where a model's own encoder should be, if anywhere."""
    if hub_name(source):
        return source
    if (path := Path(source).expanduser()).is_dir():
        return path if (path / "config.json").exists() else None
    found = {each.name: each for each in path.parent.glob("*mmproj*.gguf")}
    own = [name for name in found if _model_name(name) in (_model_name(path.name), "", "model")]
    return found[choose_projector(own, None)] if own else None


def choose_projector(names: Sequence[str], tag: str | None) -> str:
    """The one of that type, or else one that is not quantised."""
    wanted = (*([tag.lower()] if tag else []), "f16", "f32")
    return min(names, key=lambda name: ([each not in name.lower() for each in wanted], name))


def _model_name(file: str) -> str:
    words = re.split(r"[-.]", Path(file).stem.lower())
    return "-".join(word for word in words if not re.fullmatch(r"mmproj|b?f\d\d|i?q\d\w*", word))
