"""Opens a recording as one channel of floats, at the rate that a model listens at."""

import io
import os
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Float32

from jaxir.checks import check_integer
from jaxir.errors import JaxirError, JaxirWarning
from jaxir.extras import from_extra
from jaxir.media.speak.speech import Speech
from jaxir.pacing import pace

RATE = 16_000
MAX_SECONDS = 24 * 3600
MAX_CHANNELS = 64
RATES = 1_000, 768_000
# Not all that FFmpeg knows: some of the others are playlists, which name more files and addresses to open.
_CONTAINERS = "wav,w64,mp3,flac,mov,ogg,matroska,aac,aiff,caf,amr,asf,au,avi,mpeg,mpegts"
_STATING_LENGTH = ("flac", "mov")  # the others' may be a guess
_MOST_DAMAGED = 0.1
_SAMPLES_AT_ONCE = 2**16

AudioSource: TypeAlias = str | os.PathLike[str] | bytes | np.ndarray | jax.Array | Speech
Samples = Float32[np.ndarray, " samples"]


class TooLongError(JaxirError):
    """A recording is longer than the caller allows."""


class _Block(NamedTuple):
    rate: int
    samples: Samples


def open_recording(
    source: AudioSource, sample_rate: int | None = None, max_seconds: float = MAX_SECONDS
) -> Samples:
    """From a path, a file's bytes, what a voice said, or an array with its `sample_rate`."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the recording"
    if isinstance(source, np.ndarray | jax.Array):
        return _joined(_blocks_of_array(np.asarray(source), sample_rate), name, max_seconds)
    if not isinstance(source, str | os.PathLike | bytes | Speech):
        raise JaxirError(f"a recording must be a path, bytes or an array, not {type(source).__name__}")
    if sample_rate is not None:
        raise JaxirError(f"sample_rate is only for arrays: {name} states its own")
    if isinstance(source, Speech):
        return open_recording(source.samples, source.sample_rate, max_seconds)
    try:
        with _seekable(source) as file:
            return _joined(_blocks_of_file(file, name, max_seconds), name, max_seconds)
    except (OSError, ValueError) as error:
        raise JaxirError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None


def _seekable(source: str | os.PathLike[str] | bytes) -> BinaryIO:
    """FFmpeg is never given a name, which it might take for an address."""
    if isinstance(source, bytes):
        return io.BytesIO(source)
    path = Path(source).expanduser()
    return io.BytesIO(path.read_bytes()) if path.is_fifo() else path.open("rb")


def _joined(blocks: Iterable[_Block], name: str, max_seconds: float) -> Samples:
    data = bytearray()  # which grows in place
    for rate, run in groupby(blocks, lambda block: block.rate):
        check_integer(f"the sample rate of {name}", rate, *RATES)
        for samples in _resampled((block.samples for block in run), rate):
            if not np.isfinite(samples).all():
                raise JaxirError(f"{name} has samples that are not finite numbers")
            data += samples.tobytes()
            pace(20 + len(samples) // 32)
            _check_length(name, len(data) / samples.itemsize / RATE, max_seconds)
    return np.frombuffer(data, np.float32)


def _resampled(blocks: Iterable[Samples], rate: int) -> Iterator[Samples]:
    if rate == RATE:
        yield from blocks
        return
    av = from_extra("av", "media")

    def as_frame(samples: Samples) -> Any:
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = rate
        return frame

    resampler = av.AudioResampler("flt", "mono", RATE)
    for frame in chain(map(as_frame, blocks), [None]):
        yield from (each.to_ndarray()[0] for each in resampler.resample(frame))


def _blocks_of_array(samples: np.ndarray, rate: int | None) -> Iterator[_Block]:
    if rate is None:
        raise JaxirError("an array of samples needs its sample_rate")
    check_integer("sample_rate", rate, *RATES)
    whole = samples.dtype in (np.uint8, np.int16, np.int32)
    if samples.ndim not in (1, 2) or not (whole or samples.dtype.kind == "f"):
        raise JaxirError(
            "samples must be floats, int16, int32 or uint8, with at most an axis of channels beside time, "
            f"not {samples.dtype} as {list(samples.shape)}"
        )
    if not samples.size:
        return
    samples = np.atleast_2d(samples)
    samples = samples.T if samples.shape[0] < samples.shape[1] else samples
    if samples.shape[1] > MAX_CHANNELS:
        raise JaxirError(f"the recording has {samples.shape[1]:,} channels; the limit is {MAX_CHANNELS}")
    full = 2 ** (8 * samples.itemsize - 1) if whole else 1
    zero = full if samples.dtype == np.uint8 else 0
    for start in range(0, len(samples), _SAMPLES_AT_ONCE):
        mixed = samples[start : start + _SAMPLES_AT_ONCE].mean(1, dtype=np.float32)
        yield _Block(int(rate), (mixed - zero) / full)


def _blocks_of_file(file: BinaryIO, name: str, max_seconds: float) -> Iterator[_Block]:
    av = from_extra("av", "media")
    # Tags are often not UTF-8. Later versions accept that, and no longer have this option.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        container = av.open(file, "r", container_options={"format_whitelist": _CONTAINERS}, **lenient)
    except (av.FFmpegError, OSError):
        raise JaxirError(
            f"{name} is corrupt, or not audio in a format such as WAV, MP3, FLAC, M4A, Ogg or WebM; "
            "save or download it again"
        ) from None
    with container:
        if (stream := container.streams.best("audio")) is None:
            raise JaxirError(f"{name} has no sound track")
        is_stated = stream.duration and container.format.name.startswith(_STATING_LENGTH)
        stated, seconds = float(stream.duration * stream.time_base) if is_stated else 0, 0.0
        _check_length(name, stated, max_seconds)
        try:
            frames = _frames(container.demux(stream), name)
            for _, run in groupby(frames, lambda f: (f.format.name, f.layout.name, f.sample_rate)):
                as_floats = av.AudioResampler("flt")
                for frame in chain.from_iterable(map(as_floats.resample, run)):
                    seconds += frame.samples / frame.sample_rate
                    yield _Block(frame.sample_rate, frame.to_ndarray().reshape(frame.samples, -1).mean(1))
        except av.FFmpegError as error:
            raise JaxirError(
                f"{name} cannot be decoded past {seconds:.1f} s ({error.strerror}); save it again as WAV"
            ) from None
    if seconds < stated - 1:
        raise JaxirError(
            f"{name} is truncated: it holds {seconds:.1f} of its {stated:.1f} s; save or download it again"
        )


def _frames(packets: Iterable[Any], name: str) -> Iterator[Any]:
    """Players pass over a few bad packets, such as the tags between MP3 files that were joined."""
    count = damaged = 0
    for packet in packets:
        count += bool(packet.size)
        pace(50)
        try:
            yield from packet.decode()
        except from_extra("av", "media").InvalidDataError:
            damaged += 1
            yield from _silence_for(packet)
    if damaged > _MOST_DAMAGED * count:
        raise JaxirError(f"{name} is corrupt in {damaged:,} of {count:,} packets; save or download it again")
    if damaged:
        warnings.warn(f"{name} has {damaged:,} damaged packets, which count as silence", JaxirWarning, 1)


def _silence_for(packet: Any) -> Iterator[Any]:
    """So that what follows keeps its times."""
    seconds = min((packet.duration or 0) * (packet.time_base or 0), 1)
    rate = packet.stream.codec_context.sample_rate
    if count := round(seconds * rate):
        samples = np.zeros((1, count), np.float32)
        frame = from_extra("av", "media").AudioFrame.from_ndarray(samples, "flt", "mono")
        frame.sample_rate = rate
        yield frame


def _check_length(name: str, seconds: float, most: float) -> None:
    if seconds > most:
        raise TooLongError(f"{name} is longer than the limit of {most:,.0f} seconds; split it")
