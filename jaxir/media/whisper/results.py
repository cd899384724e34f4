"""What a transcriber gives, and the subtitles that are made of it."""

import html
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Segment:
    start: float
    end: float
    """In seconds from the recording's start."""
    text: str
    """With the space, if the language has one, that parts it from the segment before."""
    tokens: tuple[int, ...]
    """With the timestamps around the text."""
    logprob: float
    """The mean over the tokens of its window."""
    no_speech: float
    """The model's probability that its window holds no speech."""


@dataclass(frozen=True)
class Transcript:
    segments: tuple[Segment, ...]
    language: str | None
    """What is spoken, as a code such as "en". None if none was given and nothing has been said."""
    seconds: float
    """How much of the recording has been heard."""

    @staticmethod
    def of(parts: Iterable["Transcript"]) -> "Transcript":
        """Join what `Transcriber.stream` gives."""
        segments, last = list[Segment](), Transcript((), None, 0)
        for last in parts:
            segments += last.segments
        return Transcript(tuple(segments), last.language, last.seconds)

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    def srt(self) -> str:
        return "".join(
            f"{number}\n{_times(segment, ',')}\n{' '.join(segment.text.split())}\n\n"
            for number, segment in enumerate(self.segments, 1)
        )

    def vtt(self) -> str:
        return "WEBVTT\n\n" + "".join(
            f"{_times(segment, '.')}\n{html.escape(' '.join(segment.text.split()), quote=False)}\n\n"
            for segment in self.segments
        )


def _times(segment: Segment, point: str) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
