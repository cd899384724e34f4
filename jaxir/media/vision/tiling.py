"""Cuts an image into the square tiles that the encoder takes, and words their places for the prompt."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import UInt8

from jaxir.media.images import ImageSource, Size, open_shrunk
from jaxir.text.messages import IMAGE_MARKER

if TYPE_CHECKING:
    from PIL.Image import Image

TILE_MARKER = "<fake_token_around_image>"


class Grid(NamedTuple):
    """Both are 0 where the view of the whole is the only tile."""

    rows: int
    columns: int

    @property
    def tiles(self) -> int:
        return self.rows * self.columns + 1

    def text(self, tokens: int) -> str:
        """With a marker for each of a tile's `tokens` embeddings."""
        body = IMAGE_MARKER * tokens
        lines = [
            "".join(f"{TILE_MARKER}<row_{row + 1}_col_{column + 1}>{body}" for column in range(self.columns))
            for row in range(self.rows)
        ]
        return "\n".join([*lines, *[""] * bool(lines), f"{TILE_MARKER}<global-img>{body}{TILE_MARKER}"])


@dataclass(frozen=True)
class Tiling:
    """The image is scaled to `longest`, then stretched to whole tiles. A view of all of it comes last.

    Each step rounds as transformers does, since a pixel's difference can add a row of tiles.
    """

    side: int
    longest: int
    splits: bool = True
    resample: int = 1
    """Pillow's number for the filter; this one is Lanczos."""

    def grid(self, size: tuple[int, int]) -> Grid:
        width, height = self._stretched(self._scaled(size))
        return Grid(0, 0) if width == height == self.side else Grid(height // self.side, width // self.side)

    def open(self, source: ImageSource) -> tuple["Image", Size]:
        """No larger than its tiles need, and the size that it had."""
        return open_shrunk(source, self._scaled, self.resample)

    def cut(self, image: "Image", size: Size | None = None) -> list[UInt8[np.ndarray, "side side 3"]]:
        size = size or image.size
        side, (rows, columns), scaled = self.side, self.grid(size), self._scaled(size)
        whole = image.resize(scaled, self.resample).resize(self._stretched(scaled), self.resample)
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        tiles = [whole.crop((left, top, left + side, top + side)) for left, top in corners]
        return [np.asarray(tile) for tile in (*tiles, whole.resize((side, side), self.resample))]

    def _scaled(self, size: tuple[int, int]) -> tuple[int, int]:
        short = _short_side(size, self.longest)
        return _like(size, self.longest, max(short + short % 2, 1))

    def _stretched(self, size: tuple[int, int]) -> tuple[int, int]:
        if not self.splits:
            return self.side, self.side
        long = -(-max(size) // self.side) * self.side
        return _like(size, long, -(-_short_side(size, long) // self.side) * self.side)


def _short_side(size: tuple[int, int], long: int) -> int:
    width, height = size
    return int(long / (width / height) if width >= height else long * (width / height))


def _like(size: tuple[int, int], long: int, short: int) -> tuple[int, int]:
    return (long, short) if size[0] >= size[1] else (short, long)
