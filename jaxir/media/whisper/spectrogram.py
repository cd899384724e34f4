"""The log-mel spectrogram that Whisper was trained on."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int

from jaxir.media.recordings import RATE, Samples

HOP, SPAN = 160, 400
"""The samples from one frame to the next, and those that a frame covers."""
_DECADES = 8  # of power below the recording's peak that are told apart


def excerpt(samples: Samples, first: int, frames: int) -> Samples:
    """What these frames cover. A recording is at least so long, with silence, and mirrored at its ends."""
    last = max(len(samples), frames * HOP) - 1
    places = np.abs(np.arange((frames - 1) * HOP + SPAN) + first * HOP - SPAN // 2)
    places = np.abs(np.minimum(places, 2 * last - places))
    return np.where(places < len(samples), samples.take(places, mode="clip"), 0)


def log_mel(samples: Float[Array, " samples"], bands: int) -> Float[Array, "frames bands"]:
    frames, hops = (len(samples) - SPAN) // HOP + 1, -(-SPAN // HOP)
    rows = jnp.pad(samples, (0, hops * HOP - SPAN)).reshape(-1, HOP)
    covered = jnp.concatenate([rows[hop : hop + frames] for hop in range(hops)], 1)[:, :SPAN]
    spectrum = jnp.fft.rfft(covered * np.hanning(SPAN + 1).astype(np.float32)[None, :SPAN])
    power = jnp.matmul(spectrum.real**2 + spectrum.imag**2, _filters(bands), precision="highest")
    return jnp.log10(jnp.maximum(power, 1e-10))


def levelled(
    levels: Float[Array, "frames bands"], peak: Float[Array, ""], live: Int[Array, ""]
) -> Float[Array, "frames bands"]:
    """Frames from `live` on lie past the end of the recording."""
    scaled = (jnp.maximum(levels, jnp.maximum(peak, levels.max()) - _DECADES) + 4) / 4
    return jnp.where(jnp.arange(len(levels), dtype=jnp.int32)[:, None] < live, scaled, 0)


def _filters(bands: int) -> Float32[np.ndarray, "frequencies bands"]:
    """Triangles of equal area on Slaney's scale: linear up to 15 mels at 1 kHz, and logarithmic above."""
    mels_a_neper = 27 / np.log(6.4)
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) * mels_a_neper, bands + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) / mels_a_neper))
    frequencies = np.fft.rfftfreq(SPAN, 1 / RATE)
    triangles = [
        np.interp(frequencies, (low, middle, high), (0, 2 / (high - low), 0))
        for low, middle, high in zip(corners, corners[1:], corners[2:], strict=False)
    ]
    return np.stack(triangles, 1).astype(np.float32)
