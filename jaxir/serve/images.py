"""Decodes small images at once, and large ones in another process, one at a time.

Pillow holds Python's lock while it decodes some formats, and a large image takes hundreds of megabytes.
"""

import base64
import json
import threading
from dataclasses import astuple
from typing import TYPE_CHECKING

from jaxir.errors import JaxirError
from jaxir.extras import from_extra
from jaxir.media.images import ImageSource, Size, count_pixels
from jaxir.media.vision.tiling import Tiling
from jaxir.serve.turns import Turns
from jaxir.workers import WorkerProcess, answer_lines

if TYPE_CHECKING:
    from PIL.Image import Image

_PIXELS_HERE, _BYTES_HERE = 2**22, 2**21


class ImageDecoder:
    def __init__(self, turns: Turns, tiling: Tiling) -> None:
        self._turns, self._tiling = turns, tiling
        self._lock, self._worker = threading.Lock(), WorkerProcess("decodes images", "-m", __name__)

    def __call__(self, source: ImageSource) -> tuple["Image", Size]:
        """As `Tiling.open`."""
        if not isinstance(source, bytes) or (
            count_pixels(source) <= _PIXELS_HERE and len(source) <= _BYTES_HERE
        ):
            return self._tiling.open(source)
        with self._turns.away(self._lock):
            reply = self._worker.ask(json.dumps([astuple(self._tiling), base64.b64encode(source).decode()]))
        if "error" in reply:
            raise JaxirError(reply["error"])
        pixels = base64.b64decode(reply["pixels"])
        return from_extra("PIL.Image", "media").frombytes("RGB", reply["shrunk"], pixels), tuple(
            reply["size"]
        )


def _answer(line: str) -> str:
    tiling, data = json.loads(line)
    try:
        image, size = Tiling(*tiling).open(base64.b64decode(data))
    except JaxirError as error:
        return json.dumps({"error": str(error)})
    return json.dumps(
        {"size": size, "shrunk": image.size, "pixels": base64.b64encode(image.tobytes()).decode()}
    )


if __name__ == "__main__":
    answer_lines(_answer)
