"""Draws labelled boxes on an image, and saves it."""

import math
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from jaxir.errors import JaxirError
from jaxir.files import replacing
from jaxir.media.detection.results import Box, Detection
from jaxir.media.images import ImageSource, open_image

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = {
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".webp": "WEBP",
    ".tif": "TIFF",
    ".tiff": "TIFF",
    ".bmp": "BMP",
}
_LEAST_WIDTH, _LEAST_HEIGHT, _LEAST_TYPE = 160, 48, 13


def draw_detections(image: ImageSource, detections: Iterable[Detection]) -> "Image":
    """An upright copy with the boxes on it. One too small to hold a label is enlarged by a whole factor."""
    canvas = open_image(image)
    from PIL import ImageDraw, ImageFont

    found = list(detections) if isinstance(detections, Iterable) else None
    if found is None or not all(isinstance(each, Detection) for each in found):
        raise JaxirError("detections must be a list of jaxir.Detection, as Detector.detect returns")
    zoom = math.ceil(max(_LEAST_WIDTH / canvas.width, _LEAST_HEIGHT / canvas.height))
    if zoom > 1:
        canvas = canvas.resize((canvas.width * zoom, canvas.height * zoom))
    type_size = max(_LEAST_TYPE, min(max(canvas.size) // 50, canvas.width // 12, canvas.height // 4))
    pen, font, line = ImageDraw.Draw(canvas), ImageFont.load_default(type_size), round(type_size / 6)
    boxes = [_within(each.box, zoom, *canvas.size) for each in found]
    for each, box in zip(found, boxes, strict=True):
        pen.rectangle(box, outline=_colour(each.label), width=line)

    tags: list[Box] = []  # after all the boxes, so that no line crosses a label
    for each, box in zip(found, boxes, strict=True):
        text = f"{each.label} {each.score:.2f}"
        tag = _place(box, font.getlength(text) + 2 * line, type_size + 2 * line, tags, *canvas.size)
        tags.append(tag)
        pen.rectangle(tag, fill=_colour(each.label))
        pen.text((tag.left + line, (tag.top + tag.bottom) / 2), text, "black", font, anchor="lm")
    return canvas


def format_for(path: Path) -> str:
    if path.suffix.lower() not in _FORMATS:
        raise JaxirError(f"cannot write {path}: its name must end with one of {', '.join(_FORMATS)}")
    return _FORMATS[path.suffix.lower()]


def save_image(image: "Image", path: Path) -> None:
    """Of what the original's file said, only a profile of RGB colours is kept."""
    profile = image.info.get("icc_profile") or b""
    bare = image.copy()
    bare.info = {}
    options = {"icc_profile": profile} if profile[16:20] == b"RGB " else {}
    if (format := format_for(path)) in ("JPEG", "WEBP"):
        options["quality"] = 92
    with replacing(path) as temporary:
        try:
            bare.save(temporary, format, **options)
        except ValueError as error:  # such as a side too long for the format
            raise JaxirError(f"cannot write {path}: {error}") from None


def _colour(label: str) -> str:
    """The same for a label in every image, and light enough for black text."""
    return f"hsl({zlib.crc32(label.encode(errors='replace')) % 360}, 100%, 68%)"


def _within(box: Box, zoom: int, width: int, height: int) -> Box:
    left, right = sorted(min(max(round(x * zoom), 0), width - 1) for x in box[::2])
    top, bottom = sorted(min(max(round(y * zoom), 0), height - 1) for y in box[1::2])
    return Box(left, top, right, bottom)


def _place(box: Box, length: float, depth: int, taken: list[Box], width: int, height: int) -> Box:
    """Above the box's corner, or else at the first free place below that, and always in the image."""
    left, first = max(min(box.left, width - length), 0), max(int(box.top) - depth, 0)
    tags = [Box(left, top, left + length, top + depth) for top in range(first, height - depth, depth)]
    free = (tag for tag in tags if not any(_overlap(tag, other) for other in taken))
    return next(free, Box(left, first, left + length, first + depth))


def _overlap(a: Box, b: Box) -> bool:
    return a.left < b.right and b.left < a.right and a.top < b.bottom and b.top < a.bottom
