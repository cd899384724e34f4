"""Spoken audio, and the formats that it can be written in."""

import io
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32

from jaxir.errors import JaxirError
from jaxir.extras import from_extra
from jaxir.files import as_path, replacing

_SAMPLES_AT_ONCE = 2**16


class Format(NamedTuple):
    media_type: str
    container: str
    codec: str
    sample_rate: int | None = None
    bit_rate: int | None = None


FORMATS = {
    "wav": Format("audio/wav", "wav", "pcm_s16le"),
    "mp3": Format("audio/mpeg", "mp3", "libmp3lame", bit_rate=64_000),
    "flac": Format("audio/flac", "flac", "flac"),
    "opus": Format("audio/ogg", "ogg", "libopus", 48_000, 48_000),
    "aac": Format("audio/aac", "adts", "aac", bit_rate=64_000),
    "pcm": Format("audio/pcm", "s16le", "pcm_s16le", 24_000),
}


@dataclass(frozen=True, eq=False)
class Speech:
    samples: Float32[np.ndarray, " samples"]
    """One channel, from -1 to 1."""
    sample_rate: int

    @staticmethod
    def of(parts: Iterable["Speech"]) -> "Speech":
        """Join what `Speaker.stream` gives."""
        parts = list(parts)
        return Speech(np.concatenate([part.samples for part in parts]), parts[0].sample_rate)

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate

    def encode(self, format: str = "wav") -> bytes:
        """A file in wav, mp3, flac, opus or aac, or as OpenAI's pcm: bare 16-bit samples at 24 kHz."""
        if format not in tuple(FORMATS):
            raise JaxirError(f"the audio format must be one of {', '.join(FORMATS)}, not {format!r}")
        av, chosen, file = from_extra("av", "media"), FORMATS[format], io.BytesIO()
        rate = chosen.sample_rate or self.sample_rate
        try:
            rate = min(av.Codec(chosen.codec, "w").audio_rates or [rate], key=lambda each: abs(each - rate))
            # Without the flag, a file would name its encoder, and an Ogg stream would get a random number.
            with av.open(file, "w", chosen.container, container_options={"fflags": "+bitexact"}) as container:
                stream = container.add_stream(chosen.codec, rate, layout="mono")
                if chosen.bit_rate:
                    stream.codec_context.bit_rate = chosen.bit_rate
                for start in range(0, len(self.samples), _SAMPLES_AT_ONCE):
                    part = np.ascontiguousarray(
                        self.samples[None, start : start + _SAMPLES_AT_ONCE], np.float32
                    )
                    frame = av.AudioFrame.from_ndarray(part, "flt", "mono")
                    frame.sample_rate, frame.pts = self.sample_rate, start
                    container.mux(stream.encode(frame))
                container.mux(stream.encode(None))
        except (av.FFmpegError, av.codec.codec.UnknownCodecError) as error:
            raise JaxirError(f"this build of av cannot write {format}: {error}") from None
        return file.getvalue()

    def save(self, path: str | os.PathLike[str]) -> None:
        """In the format that the suffix names. The file is written whole or not at all."""
        data = self.encode(format_of(path := as_path("path", path).expanduser()))
        with replacing(path) as temporary:
            temporary.write_bytes(data)


def format_of(path: Path) -> str:
    if (format := path.suffix[1:].lower()) not in FORMATS:
        raise JaxirError(f"cannot write {path}: its name must end with one of .{', .'.join(FORMATS)}")
    return format
