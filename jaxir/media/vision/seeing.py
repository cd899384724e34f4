"""The host's part: from an image to its tiles' embeddings, at once or when the engine asks for them."""

import hashlib
from functools import cached_property, partial

import jax
import numpy as np

from jaxir.checks import check_integer, float_rows
from jaxir.engine.inserts import Embeddings, Vectors
from jaxir.errors import JaxirError
from jaxir.media.images import ImageSource
from jaxir.media.outputs import check_finite
from jaxir.media.vision.pictures import EncodedImage, Picture
from jaxir.media.vision.tiling import Grid, Tiling
from jaxir.media.vision.tower import Tower, encode_tile


class Vision:
    def __init__(self, tower: Tower, tiling: Tiling) -> None:
        self.tower = tower
        self.tiling = tiling
        self.open = tiling.open  # the server has its own

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr((self.tiling, self.tower.patching)).encode())
        for leaf in jax.tree.leaves(self.tower):
            digest.update(np.asarray(leaf).data)
        return digest.hexdigest()

    def warm(self) -> None:
        self._encode(np.zeros((self.tiling.side, self.tiling.side, 3), np.uint8))

    def encode(self, source: ImageSource) -> EncodedImage:
        image, size = self.open(source)
        vectors = np.stack([self._encode(tile) for tile in self.tiling.cut(image, size)])
        check_finite("the image encoder", "vectors", vectors)
        return EncodedImage(vectors, *self.tiling.grid(size))

    def picture(self, source: "ImageSource | EncodedImage") -> Picture:
        """Decodes the image now, since other requests wait for whatever is done in its turn."""
        if isinstance(source, EncodedImage):
            return self._given(source)
        image, size = self.open(source)
        grid, tokens = self.tiling.grid(size), self.tower.patching.tokens
        identity = hashlib.sha256(image.tobytes()).digest()
        waiting: dict[int, np.ndarray] = {}

        def compute(number: int) -> Vectors:
            if number not in waiting:
                waiting.update(enumerate(self.tiling.cut(image, size)[number:], number))
            return self._encode(waiting.pop(number))

        tiles = [
            Embeddings(tokens, identity + repr((size, number)).encode(), partial(compute, number))
            for number in range(grid.tiles)
        ]
        return Picture(grid.text(tokens), tiles)

    def _given(self, image: EncodedImage) -> Picture:
        for name in ("rows", "columns"):
            check_integer(name, getattr(image, name), 0)
        grid, tokens = Grid(image.rows, image.columns), self.tower.patching.tokens
        if np.shape(image.vectors) != (shape := (grid.tiles, tokens, self.tower.outputs)):
            raise JaxirError(
                f"an encoded image of {grid.rows} by {grid.columns} tiles must have vectors of the shape "
                f"{list(shape)}, not {list(np.shape(image.vectors))}"
            )
        tiles = [float_rows("an image's vectors", tile, shape[2]) for tile in image.vectors]
        return Picture(grid.text(tokens), list(map(Embeddings.of, tiles)))

    def _encode(self, tile: np.ndarray) -> Vectors:
        return np.asarray(encode_tile(self.tower, tile))
