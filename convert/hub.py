"""Downloads models from the Hugging Face hub."""

import re
import warnings
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from jaxir import host
from jaxir.convert.gguf_writer import TYPES, to_gguf
from jaxir.convert.projectors import choose_projector
from jaxir.convert.tasks import task_of
from jaxir.errors import JaxirError

_SETTINGS = (
    *("*.json", "*.jinja", "merges.txt", "vocab.txt", "rwkv_vocab*.txt", "tokenizer.model"),
    "*_Pooling/config.json",
)
_WEIGHTS = ("model.safetensors", "model-*.safetensors")
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0", "Q4_0")
_PART = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")


def download(repository: str, tag: str | None, weights: bool) -> Path:
    """The repository's safetensors, or with a tag its GGUF of that type, which is made if there is none."""
    converted = host.cache_folder() / "models" / f"{repository.replace('/', '--')}.{(tag or '').upper()}.gguf"
    if tag and converted.exists():
        return converted
    files = _list_files(repository)
    if voice := choose_voice(repository, files, tag):
        return _fetch(repository, [voice, f"{voice}.json"]) / voice
    has_safetensors = any(_matching(files, _WEIGHTS))
    if (tag or not has_safetensors) and (parts := choose_gguf(files, tag)):
        return _fetch(repository, parts) / parts[0]
    if not has_safetensors or (tag and tag.lower() not in TYPES):
        offered = sorted({_PART.sub("", name) for name in files if name.endswith(".gguf")})
        offered += [name.upper() for name in TYPES] if has_safetensors else []
        if not offered:
            raise JaxirError(f"{repository} has neither safetensors nor GGUF files")
        raise JaxirError(
            f"{repository} has no {tag or 'default'} file; after a colon, name one of: {', '.join(offered)}"
        )
    folder = _fetch(repository, _matching(files, _SETTINGS + _WEIGHTS if weights else _SETTINGS))
    if not (tag and weights) or task_of(folder):  # other kinds of model are converted as they load
        return folder
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "llama.cpp will not run")  # this copy is only for jaxir
        return to_gguf(folder, converted, type=tag)


def download_projector(repository: str, tag: str | None) -> Path:
    """The repository's projector file, or else its safetensors."""
    files = _list_files(repository)
    if projectors := [name for name in files if name.endswith(".gguf") and "mmproj" in name]:
        return _fetch(repository, [name := choose_projector(projectors, tag)]) / name
    if not _matching(files, _WEIGHTS):
        raise JaxirError(f"{repository} has neither an mmproj file nor safetensors")
    return _fetch(repository, _matching(files, _SETTINGS + _WEIGHTS))


def choose_gguf(files: Sequence[str], tag: str | None) -> list[str]:
    """The parts of the GGUF model whose name ends with the tag, or else of the default one."""
    models: dict[str, list[str]] = {}
    for name in sorted(files, key=lambda name: (len(name), name)):
        if name.endswith(".gguf") and "mmproj" not in name:
            models.setdefault(_PART.sub("", name), []).append(name)
    for wanted in [_PART.sub("", tag.removesuffix(".gguf") + ".gguf")] if tag else _DEFAULT_TAGS:
        for stem, parts in models.items():
            if re.search(rf"(^|[-._/]){re.escape(wanted)}$", stem, re.IGNORECASE):
                return parts
    return next(iter(models.values())) if not tag and len(models) == 1 else []


def choose_voice(repository: str, files: Sequence[str], tag: str | None) -> str | None:
    """The ONNX file of the Piper voice that the tag names, if the repository is one of voices."""
    voices = {Path(name[:-5]).stem: name[:-5] for name in files if name.endswith(".onnx.json")}
    if not voices or (not tag and len(voices) == 1):
        return next(iter(voices.values()), None)
    if tag not in voices:
        raise JaxirError(
            f"{repository} has no {tag or 'default'} voice; after a colon, name one of: {', '.join(voices)}"
        )
    return voices[tag]


def _matching(files: Sequence[str], patterns: Sequence[str]) -> list[str]:
    return [
        name
        for name in files
        if any(fnmatch(name, each) and name.count("/") == each.count("/") for each in patterns)
    ]


def _list_files(repository: str) -> list[str]:
    """What the hub has, or when it cannot say, what has been downloaded before."""
    import huggingface_hub  # slow to import, and not needed for a converted model

    try:
        return [file.rfilename for file in huggingface_hub.model_info(repository).siblings or ()]
    except Exception as error:  # the hub's own errors, and those of whichever HTTP library it uses
        if not (folder := _cached_snapshot(repository)):
            raise _failure(repository, error) from None
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _cached_snapshot(repository: str) -> Path | None:
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    revision = folder / "refs" / "main"
    return folder / "snapshots" / revision.read_text().strip() if revision.is_file() else None


def _fetch(repository: str, files: list[str]) -> Path:
    """The folder that holds these files. The hub's library shows its own progress bars."""
    import huggingface_hub

    try:
        paths = [Path(huggingface_hub.hf_hub_download(repository, name)) for name in files]
    except Exception as error:
        raise _failure(repository, error) from None
    return paths[0].parents[files[0].count("/")]


def _failure(repository: str, error: Exception) -> JaxirError:
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return JaxirError(
        f"{repository} is not a file or folder, and the Hugging Face hub did not give it: {cause} "
        "(a private or gated model needs `hf auth login`)"
    )
