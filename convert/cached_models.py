"""Lists and removes what is kept of hub models: the hub library's downloads, and jaxir's conversions."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import CachedRepoInfo, CacheNotFound, HFCacheInfo, constants, scan_cache_dir

from jaxir.convert import hub_cache
from jaxir.convert.hub_files import ends_with_tag, gguf_models
from jaxir.convert.hub_names import HubName, parse_hub_name
from jaxir.errors import JaxirError, JaxirWarning


@dataclass(frozen=True)
class Cached:
    """All that is kept of a repository, or one of its GGUF models."""

    name: str
    files: frozenset[Path]
    """Downloads are links to the blobs that hold their contents."""
    size: int
    """In bytes. Contents that several of the files share count once."""
    parts: tuple["Cached", ...] = ()
    """A repository's GGUF models, downloaded or converted."""


def cached_models() -> list[Cached]:
    """One for each repository, in the order of their names."""
    return _repositories(_scan())


def remove_model(name: str) -> Cached:
    """Delete a repository's downloads and conversions, or with a tag one GGUF model. Returns what went."""
    cache = _scan()
    repository, chosen = _find(name, _repositories(cache))
    blobs = _targets(chosen.files) - _targets(repository.files - chosen.files)
    download = _downloads(cache).get(repository.name)
    is_all = download is not None and _files(download) <= chosen.files
    try:
        for file in chosen.files:
            file.unlink()
    except OSError as error:
        raise JaxirError(f"cannot remove {error.filename}: {error.strerror}") from None
    if cache and download:
        # The library also frees what its repositories share. A link that leads elsewhere is not followed.
        blobs = frozenset(blob for blob in blobs if blob.parent == download.repo_path / "blobs")
        folders = frozenset([download.repo_path] if is_all else [])
        replace(cache.delete_revisions(), blobs=frozenset() if is_all else blobs, repos=folders).execute()
        if left := [path for path in blobs | folders if path.exists()]:
            raise JaxirError(f"cannot remove {left[0]}")
    return chosen


def _scan() -> HFCacheInfo | None:
    try:
        cache = scan_cache_dir(constants.HF_HUB_CACHE)  # as downloads do; the default is fixed at import
    except CacheNotFound:
        return None
    except (OSError, ValueError) as error:
        raise JaxirError(f"cannot read the hub's cache: {error}") from None
    for fault in cache.warnings:
        if "models--" in str(fault):
            warnings.warn(f"a download is left out: {fault}", JaxirWarning, stacklevel=3)
    return cache


def _downloads(cache: HFCacheInfo | None) -> dict[str, CachedRepoInfo]:
    return {each.repo_id: each for each in (cache.repos if cache else ()) if each.repo_type == "model"}


def _repositories(cache: HFCacheInfo | None) -> list[Cached]:
    downloads = _downloads(cache)
    tagged: dict[str, dict[str, set[Path]]] = defaultdict(lambda: defaultdict(set))
    for repository, download in downloads.items():
        for tag, files in _gguf_downloads(download):
            tagged[repository][f"{repository}:{tag}"] |= files
    for repository, name, file in hub_cache.conversions():
        tagged[repository][name].add(file)

    def whole(repository: str) -> Cached:
        parts = tuple(_cached(*each) for each in sorted(tagged[repository].items()))
        files = _files(downloads[repository]) if repository in downloads else set()
        return replace(_cached(repository, files.union(*(part.files for part in parts))), parts=parts)

    return [whole(repository) for repository in sorted({*downloads, *tagged}, key=str.lower)]


def _cached(name: str, files: set[Path]) -> Cached:
    return Cached(name, frozenset(files), sum(path.stat().st_size for path in {f.resolve() for f in files}))


def _files(download: CachedRepoInfo) -> set[Path]:
    """Of all revisions, with the downloads that were interrupted."""
    complete = (file.file_path for revision in download.revisions for file in revision.files)
    return {*complete, *download.repo_path.glob("blobs/*.incomplete")}


def _gguf_downloads(download: CachedRepoInfo) -> Iterator[tuple[str, set[Path]]]:
    """Each model's tag, the shortest end of its name that tells it from the others, and its files."""
    copies = defaultdict(set)
    for revision in download.revisions:
        for file in revision.files:
            copies[file.file_path.relative_to(revision.snapshot_path).as_posix()].add(file.file_path)
    for stem in (stems := gguf_models(list(copies))):
        ends = [stem[mark.end() :] for mark in re.finditer(r"[-./]", stem)][::-1]
        unique = (end for end in ends if sum(ends_with_tag(each, end) for each in stems) == 1)
        own = re.compile(rf"{re.escape(stem)}((-\d{{5}}-of-\d{{5}})?\.gguf|\.ir\.json)")
        yield next(unique, stem), {path for name in filter(own.fullmatch, copies) for path in copies[name]}


def _targets(files: Iterable[Path]) -> frozenset[Path]:
    return frozenset(Path(os.path.normpath(f.parent / f.readlink())) for f in files if f.is_symlink())


def _find(text: str, repositories: list[Cached]) -> tuple[Cached, Cached]:
    """The repository, and what of it is meant: by its listed name, or else by a hub name."""
    listed = [(repository, each) for repository in repositories for each in (repository, *repository.parts)]
    found = [pair for pair in listed if pair[1].name == text]
    if not found and (name := parse_hub_name(text)):
        found = [(repository, each) for repository in repositories for each in _meant(name, repository)]
    if len(found) > 1:
        raise JaxirError(
            f"{text} may mean {' or '.join(each.name for _, each in found)}; nothing was removed"
        )
    if not found:
        raise JaxirError(f"{text} is not among the cached models, which `jaxir models` lists")
    return found[0]


def _meant(name: HubName, repository: Cached) -> list[Cached]:
    """The name may leave out the owner. Only conversions are kept apart by revision and folder."""
    if not f"/{repository.name}".lower().endswith(f"/{name.repository}".lower()):
        return []
    name, is_plain = name._replace(repository=repository.name), not (name.revision or name.folder)
    if not (tag := name.tag):
        return [repository] if is_plain else []
    converted = {hub_cache.conversion(name, tag), *hub_cache.older_conversions(name, tag)}

    def is_meant(part: Cached) -> bool:
        downloaded = gguf_models([file.name for file in part.files if "snapshots" in file.parts])
        return bool(converted & part.files) or (is_plain and any(ends_with_tag(s, tag) for s in downloaded))

    return list(filter(is_meant, repository.parts))
