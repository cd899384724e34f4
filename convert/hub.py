"""Downloads models from the Hugging Face hub."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from jaxir.convert import hub_cache
from jaxir.convert.checkpoint import ONLY_AN_ADAPTER
from jaxir.convert.hf_reader import ADAPTER, ADAPTER_WEIGHTS, INDEX, WEIGHTS, read_config, shard_names
from jaxir.convert.hub_files import choose_gguf, choose_voice, gguf_models, mtp_files
from jaxir.convert.hub_names import HubName
from jaxir.convert.projectors import choose_projector
from jaxir.convert.quantise.mixes import MIXES
from jaxir.convert.tasks import task_of
from jaxir.errors import JaxirError, JaxirWarning

_SETTINGS = (
    *("*.json", "*.jinja", "merges.txt", "vocab.txt", "rwkv_vocab*.txt", "tokenizer.model"),
    *("*_Pooling/config.json", "additional_chat_templates/*.jinja"),
)


class _UnavailableError(JaxirError):
    """Neither the hub nor its cache has the files."""


def download(name: HubName, weights: bool, check: Callable[[Path], object] = read_config) -> Path:
    """The repository's safetensors, or with a tag its GGUF of that type, which is made if there is none.

    `check` sees the folder of settings before any safetensors are fetched.
    """
    if (tag := name.tag) and tag.lower() in MIXES:
        if (converted := hub_cache.conversion(name, tag)).exists():
            return converted
        if older := hub_cache.older_conversions(name, tag):
            return _renew(name, older[-1], weights, check)
    files = _list_files(name)
    if voice := choose_voice(name.repository, files, tag):
        return _fetch(name, [voice, f"{voice}.json"]) / voice
    has_safetensors = WEIGHTS in files or INDEX in files
    if (tag or not has_safetensors) and (parts := choose_gguf(files, tag)):
        sidecar = parts[0].removesuffix(".gguf") + ".ir.json"
        return _fetch(name, [*parts, sidecar] if sidecar in files else parts) / parts[0]
    if not has_safetensors or (tag and tag.lower() not in MIXES):
        raise _nothing_to_load(name, files, has_safetensors)
    return _from_safetensors(name, name.revision, files, weights, check)


def download_projector(name: HubName) -> Path:
    """The repository's projector file, or else its safetensors."""
    files = _list_files(name)
    if projectors := [file for file in files if file.endswith(".gguf") and "mmproj" in file.lower()]:
        return _fetch(name, [chosen := choose_projector(projectors, name.tag)]) / chosen
    if WEIGHTS not in files and INDEX not in files:
        raise JaxirError(f"{name.repository} has neither an mmproj file nor safetensors")
    _fetch_weights(name, files, folder := _fetch_settings(name, files), read_config)
    return folder


def download_mtp(name: HubName, model: str) -> Path | None:
    """The repository's mtp- file for the file `model`, if it has one."""
    found = mtp_files(files := _list_files(name), model)
    return _fetch(name, choose_gguf(files, found[0])) / found[0] if found else None


def download_adapter(name: HubName) -> Path:
    """The repository's PEFT folder, or with a tag, or if it has none, its GGUF file."""
    files = _list_files(name)
    if ADAPTER in files and not name.tag:
        return _fetch(name, [each for each in (ADAPTER, ADAPTER_WEIGHTS) if each in files])
    if parts := choose_gguf(files, name.tag):
        return _fetch(name, parts) / parts[0]
    if offered := sorted(gguf_models(files)):
        raise JaxirError(f"{name.repository}: after a colon, name one of its files: {', '.join(offered)}")
    raise JaxirError(f"{name.repository} is not an adapter: it has neither {ADAPTER} nor a GGUF file")


def _from_safetensors(
    name: HubName, revision: str | None, files: Sequence[str], weights: bool, check: Callable[[Path], object]
) -> Path:
    folder = _fetch_settings(source := name._replace(revision=revision), files)
    if weights:
        _fetch_weights(source, files, folder, check)
    if not (name.tag and weights) or task_of(folder):  # other kinds of model are converted as they load
        return folder
    return hub_cache.convert(folder, name, name.tag)


def _renew(name: HubName, older: Path, weights: bool, check: Callable[[Path], object]) -> Path:
    """From the commit that was downloaded, if that is known, so that the weights stay the same."""
    revision = snapshot.name if (snapshot := _cached_snapshot(name)).is_dir() else name.revision
    with suppress(_UnavailableError):
        if WEIGHTS in (files := _list_files(name._replace(revision=revision))) or INDEX in files:
            return _from_safetensors(name, revision, files, weights, check)
    message = f"{older} is an older jaxir's conversion; it is made again once the hub gives {name.repository}"
    warnings.warn(message, JaxirWarning, stacklevel=2)
    return older


def _nothing_to_load(name: HubName, files: Sequence[str], has_safetensors: bool) -> JaxirError:
    offered = [*sorted(gguf_models(files)), *(kind.upper() for kind in MIXES if has_safetensors)]
    if offered:
        cause = f"has no {name.tag or 'default'} file; after a colon, name one of: {', '.join(offered)}"
    elif ADAPTER in files:
        cause = ONLY_AN_ADAPTER
    elif any(file.endswith(".safetensors") for file in files):
        cause = f"has no {WEIGHTS}, and no {INDEX} to say which of its safetensors make the model"
    else:
        cause = "has neither safetensors nor GGUF files"
    return JaxirError(f"{name.repository} {cause}")


def _fetch_settings(name: HubName, files: Sequence[str]) -> Path:
    if "config.json" not in files:
        raise JaxirError(f"{name.repository} has safetensors but no config.json")
    wanted = [
        file
        for file in files
        if any(fnmatch(file, each) and file.count("/") == each.count("/") for each in _SETTINGS)
    ]
    if not any(file.startswith("adapter_model.") for file in files):  # merging may leave its settings behind
        wanted = [file for file in wanted if file != ADAPTER]
    return _fetch(name, wanted)


def _fetch_weights(
    name: HubName, files: Sequence[str], folder: Path, check: Callable[[Path], object]
) -> None:
    shards = [WEIGHTS] if WEIGHTS in files else shard_names(folder)
    shards += [ADAPTER_WEIGHTS] * (ADAPTER_WEIGHTS in files)
    if missing := [shard for shard in shards if not (folder / shard).exists()]:
        try:
            check(folder)
        except JaxirError as error:
            error.args = (str(error).replace(str(folder), name.repository),)
            raise
        _fetch(name, missing)


def _list_files(name: HubName) -> list[str]:
    """What the hub has, or when it cannot say, what has been downloaded before."""
    import huggingface_hub  # slow to import, and not needed for a converted model

    try:
        listed = huggingface_hub.model_info(name.repository, **_revision(name)).siblings
        files = [file.rfilename for file in listed or ()]
    except Exception as error:  # the hub's own errors, and those of whichever HTTP library it uses
        if not (folder := _cached_snapshot(name)).is_dir():
            raise _failure(name, error) from None
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    return [file.removeprefix(_prefix(name)) for file in files if file.startswith(_prefix(name))]


def _cached_snapshot(name: HubName) -> Path:
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE) / f"models--{name.repository.replace('/', '--')}"
    reference = folder / "refs" / (revision := name.revision or "main")
    return folder / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)


def _fetch(name: HubName, files: list[str]) -> Path:
    """The folder that holds these files. The hub's library shows its own progress bars."""
    import huggingface_hub

    try:
        paths = [
            huggingface_hub.hf_hub_download(name.repository, _prefix(name) + file, **_revision(name))
            for file in files
        ]
    except Exception as error:
        raise _failure(name, error) from None
    return Path(paths[0]).parents[files[0].count("/")]


def _prefix(name: HubName) -> str:
    return f"{name.folder}/" if name.folder else ""


def _revision(name: HubName) -> dict[str, Any]:
    return {"revision": name.revision} if name.revision else {}


def _failure(name: HubName, error: Exception) -> JaxirError:
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return _UnavailableError(
        f"{name.repository}{f'@{name.revision}' if name.revision else ''} is not a file or folder, and the "
        f"Hugging Face hub did not give it: {cause} (a private or gated model needs `hf auth login`)"
    )
