"""An image on its way into a prompt."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32

from jaxir.engine.inserts import Embeddings


@dataclass(frozen=True, eq=False)
class EncodedImage:
    """What the image encoder makes of an image. It may be given wherever an image may."""

    vectors: Float32[np.ndarray, "tiles tokens width"]
    """The tiles row by row, then a view of the whole."""
    rows: int
    columns: int
    """Both are 0 where that view is the only tile."""


class Picture(NamedTuple):
    text: str
    """What stands for it in the prompt."""
    tiles: list[Embeddings]
