"""Scales an image and its levels as a model's preprocessor_config.json says."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float32, UInt8

from jaxir.convert.architectures.config import Config
from jaxir.convert.json_files import read_json
from jaxir.errors import JaxirError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_EDGE = 4096
_DEFAULTS = {"size": 800, "image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_BILINEAR = 2


@dataclass(frozen=True)
class Preparation:
    shortest_edge: int
    longest_edge: int
    resample: int
    levels: Float32[np.ndarray, "2 3"]
    """What each channel's bytes are multiplied by, and what is then added."""

    def size(self, height: int, width: int) -> tuple[int, int]:
        """The short side gets its length unless the long one would pass its own. Rounds as in training."""
        short, long = sorted((height, width))
        too_long = long / short * self.shortest_edge > self.longest_edge
        wanted = self.longest_edge * short / long if too_long else self.shortest_edge
        if round(wanted) != short:
            short, long = max(round(wanted), 1), int(wanted * long / short)
        return (short, long) if height <= width else (long, short)

    def pixels(self, image: "Image") -> UInt8[np.ndarray, "height width 3"]:
        height, width = self.size(image.height, image.width)
        return np.asarray(image.resize((width, height), self.resample))


def read_preparation(folder: Path) -> Preparation:
    """A folder without the file gets the settings that DETR was published with."""
    path = folder / "preprocessor_config.json"
    config = Config(path, read_json(path) if path.exists() else {}).with_defaults(_DEFAULTS)
    config.require("do_resize", True)
    config.require("pad_size", None)
    config.require("resample", *range(6))
    if isinstance(config.values["size"], dict):
        size = config.section("size")
        if not (size.has("shortest_edge") and size.has("longest_edge")):
            raise JaxirError(f"size in {path} must give a shortest_edge and a longest_edge")
        edges = int(size.count("shortest_edge")), int(size.count("longest_edge"))
    else:
        edges = int(config.count("size")), int(config.count("max_size", 1333))
    if max(edges) > MAX_EDGE:
        raise JaxirError(f"size in {path} gives an edge of {max(edges):,}; the limit is {MAX_EDGE:,}")
    return Preparation(*edges, int(config.count("resample", _BILINEAR, least=0)), _levels(config))


def _levels(config: Config) -> Float32[np.ndarray, "2 3"]:
    factor = config.number("rescale_factor", 1 / 255) if config.flag("do_rescale", True) else 1
    mean, deviation = np.zeros(3), np.ones(3)
    if config.flag("do_normalize", True):
        mean, deviation = config.numbers("image_mean"), config.numbers("image_std")
    if len(mean) != 3 or len(deviation) != 3 or not deviation.all():
        raise JaxirError(f"image_mean and image_std in {config.path} must be 3 numbers each, and no std 0")
    return np.array([factor / deviation, -mean / deviation], np.float32)
