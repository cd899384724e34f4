"""A transcript as the contents of a file."""

import json
from collections.abc import Callable
from dataclasses import asdict

from jaxir.media.whisper.results import Transcript

FORMATS: dict[str, Callable[[Transcript], str]] = {
    "text": lambda transcript: transcript.text and transcript.text + "\n",
    "json": lambda transcript: json.dumps({"text": transcript.text, **asdict(transcript)}) + "\n",
    "srt": Transcript.srt,
    "vtt": Transcript.vtt,
}
