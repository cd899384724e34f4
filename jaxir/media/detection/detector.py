"""From an image to the objects in it."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from jaxir.checks import check_number
from jaxir.convert.sources import ModelSource
from jaxir.convert.tasks import DETECT
from jaxir.extras import from_extra
from jaxir.host import check_not_forked
from jaxir.media.detection.detr import Detr
from jaxir.media.detection.preparation import read_preparation
from jaxir.media.detection.results import THRESHOLD, Box, Detection
from jaxir.media.images import ImageSource, open_image
from jaxir.media.outputs import check_finite
from jaxir.media.sources import open_folder
from jaxir.ops.backend import Backend
from jaxir.ops.conv2d import Grid


class Detector:
    """What `jaxir.load_detector` returns. Threads may share one."""

    def __init__(self, source: ModelSource, backend: Backend) -> None:
        from_extra("PIL.Image", "media")  # before anything is downloaded
        if backend.activations == "bf16":  # which moves boxes by more than a pixel
            backend = backend.in_f32()
        config, weights = open_folder(source, DETECT, backend)
        self._path, self._preparation = weights.path, read_preparation(weights.path)
        self._model = Detr(config, weights)
        weights.refuse_unread()
        names = config.section("id2label")
        self.labels = tuple(names.text(str(n), f"LABEL_{n}") for n in range(self._model.classes))
        """All that the model can find."""

    def detect(self, image: ImageSource, *, threshold: float = THRESHOLD) -> list[Detection]:
        """The objects whose score is above the threshold, best first."""
        check_number("threshold", threshold, 0, 1)
        upright = open_image(image)
        probabilities, boxes = self._run(self._preparation.pixels(upright))
        check_finite(self._path, "scores or boxes", probabilities, boxes)
        scores, centres, sizes = probabilities.max(1).tolist(), boxes[:, :2], boxes[:, 2:]
        corners = np.hstack([centres - sizes / 2, centres + sizes / 2]) * np.tile(upright.size, 2)
        found = [
            Detection(self.labels[label], score, Box(*box))
            for label, score, box in zip(probabilities.argmax(1), scores, corners.tolist(), strict=True)
            if score > threshold
        ]
        return sorted(found, key=lambda each: -each.score)

    def warm(self) -> None:
        """Compile now, and not for the first image."""
        self._run(np.zeros((1, 1, 3), np.uint8))

    def _run(self, pixels: UInt8[np.ndarray, "height width 3"]) -> tuple[np.ndarray, np.ndarray]:
        check_not_forked()
        height, width, _ = pixels.shape
        largest = self._room(self._preparation.shortest_edge, self._preparation.longest_edge)
        padded = np.zeros((max(largest, self._room(height, width)), 3), np.uint8)
        padded[: height * width] = pixels.reshape(-1, 3)
        size = np.array([height, width], np.int32)
        return jax.device_get(_predict(self._model, padded, size, self._preparation.levels))

    def _room(self, height: int, width: int) -> int:
        stride = self._model.backbone.stride
        return (height + -height % stride) * (width + -width % stride)


@jax.jit
def _predict(
    model: Detr, pixels: UInt8[Array, "room 3"], size: Int[Array, " 2"], levels: Float[Array, "2 3"]
) -> tuple[Float[Array, "queries classes"], Float[Array, "queries 4"]]:
    return model(Grid(pixels.astype(jnp.float32) * levels[:1] + levels[1:], size))
