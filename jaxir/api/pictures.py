"""Finds the images in a conversation, and where their embeddings go in its prompt."""

import base64
import binascii
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from jaxir.api.prompts import Prompts, naming
from jaxir.engine.inserts import Insert
from jaxir.errors import JaxirError
from jaxir.media.vision.pictures import Picture
from jaxir.text.messages import IMAGE_MARKER, is_image

_PIECE = re.compile(r".{1,65536}[^%]{0,2}", re.DOTALL)  # of a URL, which ends inside no escape


def with_images(images: Sequence[Any], content: Any) -> dict[str, Any]:
    """A user's message. Its images come from the caller's own program, so text among them names a file."""
    parts = [{"type": "image", "image": Path(each) if isinstance(each, str) else each} for each in images]
    rest = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return {"role": "user", "content": [*parts, *rest]}


def has_images(messages: Any) -> bool:
    return any(_image_parts(messages))


def image_characters(messages: Any) -> int:
    return sum(len(url) for _, part in _image_parts(messages) if isinstance(url := _url(part), str))


def read_pictures(prompts: Prompts, messages: Any) -> list[Picture]:
    pictures, rows = [], 0
    for name, part in _image_parts(messages):
        with naming(name):
            pictures.append(prompts.seeing().picture(_source(part)))
        rows += sum(tile.count for tile in pictures[-1].tiles)
        prompts.engine.check_fits(rows, f"up to {name}, the conversation's imagery alone", room=1)
    return pictures


def place_pictures(prompts: Prompts, pictures: Sequence[Picture], ids: list[int]) -> list[Insert]:
    if not (tiles := [tile for picture in pictures for tile in picture.tiles]):
        return []
    (marker,) = prompts.model.lexicon.tokenizer.encode(IMAGE_MARKER, special=True)
    places = np.flatnonzero(np.array(ids) == marker)
    return list(map(Insert, places[:: tiles[0].count].tolist(), tiles))


def from_data_url(url: Any) -> bytes:
    head, _, data = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise JaxirError('an image\'s url must be like "data:image/png;base64,..."; no other is fetched')
    try:
        pieces = ("".join(unquote(piece[0]).split()) for piece in _PIECE.finditer(data))
        return base64.b64decode("".join([*pieces, "=="]), altchars=b"-_")
    except (binascii.Error, ValueError):
        raise JaxirError("the image's data URL is not valid base64") from None


def _image_parts(messages: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Whatever is malformed is left for the chat template to refuse."""
    for m, message in enumerate(messages if isinstance(messages, list | tuple) else ()):
        content = message.get("content") if isinstance(message, Mapping) else None
        for p, part in enumerate(content if isinstance(content, list | tuple) else ()):
            if is_image(part):
                yield f"messages[{m}].content[{p}]", part


def _url(part: Mapping[str, Any]) -> Any:
    given = part.get("image_url") if part["type"] == "image_url" else None
    return given.get("url") if isinstance(given, Mapping) else given


def _source(part: Mapping[str, Any]) -> Any:
    """Text never names a file, so that messages which came as JSON cannot read one."""
    if part["type"] == "image_url":
        return from_data_url(_url(part))
    if isinstance(given := part.get("image"), str):
        raise JaxirError(
            "an image in a message is a pathlib.Path, bytes or pixels, or an image_url; never text"
        )
    return given
