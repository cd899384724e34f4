"""From a sentence's phoneme ids to its samples, through programs of a few fixed sizes."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Float32, Int

from jaxir.errors import JaxirError
from jaxir.media.outputs import check_finite
from jaxir.media.speak.convolution import Live, Rows
from jaxir.media.speak.decoder import Decoder
from jaxir.media.speak.durations import DurationPredictor
from jaxir.media.speak.flow import Flow
from jaxir.media.speak.graph import Graph
from jaxir.media.speak.text_encoder import TextEncoder
from jaxir.media.weights import Weights
from jaxir.ops.backend import Backend

BUCKETS = (256, 512, 1024)
"""Of phoneme ids."""
FLOW_WINDOW, DECODER_WINDOW = 384, 64
"""In frames."""
MAX_FRAMES = 2**16
MAX_HOP = 2048


class Vits(nnx.Module):
    def __init__(self, graph: Graph, backend: Backend) -> None:
        weights = Weights(graph.path, graph.tensors, backend)
        # Durations are rounded, so a small error in one would move everything after it.
        exact = replace(weights, backend=backend.in_f32())
        self.path = graph.path
        self.encoder = TextEncoder(exact.within("enc_p."))
        self.durations = DurationPredictor(exact, graph.steps, self.encoder.width)
        self.flow = Flow(weights, graph.steps, self.encoder.channels)
        self.decoder = Decoder(weights, graph.steps, self.encoder.channels)
        if graph.unread:
            raise graph.refusal(f"the tensor {min(graph.unread)!r}")
        if self.decoder.hop > MAX_HOP:
            raise graph.refusal(f"frames of {self.decoder.hop:,} samples")

    def __call__(
        self,
        ids: Sequence[int],
        stretch: float,
        frame_noise: float,
        duration_noise: float,
        random: np.random.Generator,
    ) -> Float32[np.ndarray, " samples"]:
        count = len(ids)
        padding = next(size for size in BUCKETS if size >= count) - count
        noise = random.standard_normal((count, 2), np.float32) * np.float32(duration_noise)
        padded = np.pad(np.array(ids, np.int32), (0, padding)), np.pad(noise, ((0, padding), (0, 0)))
        read = _read(self.encoder, self.durations, *padded, np.arange(count + padding) < count)
        mean, deviation, lengths = (np.asarray(each)[:count] for each in read)
        frames = np.ceil(lengths * np.float32(stretch))
        if not 0 < frames.sum() <= MAX_FRAMES:
            raise JaxirError(
                f"{self.path} gives a sentence {frames.sum():,.0f} frames, not from 1 to {MAX_FRAMES:,}; "
                "use less noise or more speed"
            )
        mean, deviation = (np.repeat(each, frames.astype(int), 0) for each in (mean, deviation))
        z = mean + random.standard_normal(mean.shape, np.float32) * deviation * np.float32(frame_noise)
        z = _in_windows(self.flow, z, FLOW_WINDOW)[: len(z)]
        samples = _in_windows(self.decoder, z, DECODER_WINDOW)[: len(z) * self.decoder.hop]
        check_finite(self.path, "samples", samples)
        return samples

    def warm(self) -> None:
        for size in BUCKETS:
            ids, noise = np.zeros(size, np.int32), np.zeros((size, 2), np.float32)
            _read(self.encoder, self.durations, ids, noise, np.arange(size) < 1)
        frame = np.zeros((1, self.encoder.channels), np.float32)
        _in_windows(self.flow, frame, FLOW_WINDOW)
        _in_windows(self.decoder, frame, DECODER_WINDOW)


def _in_windows(module: Flow | Decoder, z: Float32[np.ndarray, "frames channels"], size: int) -> np.ndarray:
    """What the module would give for all of the frames at once, and then some padding."""
    ends, whole = (module.margin, module.margin + size), size + 2 * module.margin
    padded, live = np.pad(z, (ends, (0, 0))), np.pad(np.ones(len(z), bool), ends)
    return np.concatenate(
        [_run(module, padded[at:][:whole], live[at:][:whole]) for at in range(0, len(z), size)]
    )


@jax.jit
def _read(
    encoder: TextEncoder,
    durations: DurationPredictor,
    ids: Int[Array, " rows"],
    noise: Float[Array, "rows 2"],
    live: Live,
) -> tuple[Rows, Rows, Float[Array, " rows"]]:
    x, mean, deviation = encoder(ids, live)
    return mean, deviation, durations(x, live, noise)


@jax.jit
def _run(module: Flow | Decoder, z: Rows, live: Live) -> Array:
    return module(z, live)
