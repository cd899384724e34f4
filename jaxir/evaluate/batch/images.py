"""A row's `image`: a path, a data URL, or a list of those."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxir.api.llm import DESCRIBE_PROMPT, LLM
from jaxir.api.pictures import from_data_url, with_images
from jaxir.errors import JaxirError
from jaxir.evaluate.batch.rows import Json, Row
from jaxir.media.images import is_image_file


def conversation_with_images(llm: LLM, folder: Path, images: Any, given: Json) -> list[Any] | None:
    """The row's messages, with its images before the last of the user's. None if it has no image.

    A model that cannot see leaves the field as one like any other, unless it really holds an image.
    """
    listed = _listed(images)
    if not llm.can_see:
        if any(
            isinstance(each, str) and (is_data_url(each) or is_image_file(folder / each)) for each in listed
        ):
            try:
                llm._prompts.seeing()
            except JaxirError as error:
                raise JaxirError(f"{error}; or, to run without the image, rename its field") from None
        return None
    if not listed:
        return None
    if given.keys() & {"context", "continuation", "choices"}:
        raise JaxirError("a row with an image can generate, but not score")
    if not all(isinstance(each, str) for each in listed):
        raise JaxirError("image must be a path or a data URL, or a list of those")
    sources = [from_data_url(each) if is_data_url(each) else _find(folder, each) for each in listed]
    if "messages" not in given:
        return [with_images(sources, given.get("prompt", DESCRIBE_PROMPT))]
    messages = list(given["messages"]) if isinstance(given["messages"], list) else []
    users = [n for n, each in enumerate(messages) if isinstance(each, dict) and each.get("role") == "user"]
    if not users or "prompt" in given:
        raise JaxirError("a row with an image needs a prompt, or else messages of which one is the user's")
    messages[users[-1]] = messages[users[-1]] | with_images(sources, messages[users[-1]].get("content"))
    return messages


def files_of_rows(folder: Path, rows: Iterable[Row]) -> Iterator[Path]:
    return (file for row in rows for file in _files(folder, row.fields.get("image")))


def _files(folder: Path, images: Any) -> list[Path]:
    """Those of a row's images that are files, and are there."""
    names = [each for each in _listed(images) if isinstance(each, str) and not is_data_url(each)]
    paths = (_find(folder, name) for name in names if "://" not in name)
    return list(filter(os.path.isfile, paths))


def image_digests(folder: Path, images: Any) -> list[str]:
    digests = []
    for path in _files(folder, images):
        with suppress(OSError), path.open("rb") as file:  # which reading the image reports
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests


def _listed(images: Any) -> list[Any]:
    return images if isinstance(images, list) else [] if images in (None, "") else [images]


def is_data_url(value: Any) -> bool:
    return any(map(is_data_url, value)) if isinstance(value, list) else str(value)[:5].lower() == "data:"


def _find(folder: Path, name: str) -> Path:
    """Beside the input or, failing that, from the working folder."""
    if "://" in name:
        raise JaxirError(f"{name} is not fetched; download it, and give its path")
    with suppress(OSError, RuntimeError, ValueError):  # the field may hold any text, such as a long caption
        if (path := Path(name).expanduser()).exists() and not (folder / path).exists():
            return path
        return folder / path
    return folder / name
