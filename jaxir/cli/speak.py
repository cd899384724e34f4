"""`jaxir speak`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxir.api.media import load_speaker
from jaxir.cli.options import Model, Precision
from jaxir.convert.model_files import model_files
from jaxir.convert.tasks import SPEAK
from jaxir.files import check_outputs, decode_text
from jaxir.media.speak.request import check_request
from jaxir.media.speak.speech import Speech, format_of
from jaxir.progress import track


def speak(
    text: Annotated[str, Argument(help="What to say, or - to read it from standard input.")],
    output: Annotated[Path, Option("--output", "-o", help="A .wav, .mp3, .flac, .opus, .aac or .pcm file.")],
    model: Model = SPEAK.default,
    speed: Annotated[float, Option(help="From 0.25 to 4.")] = 1.0,
    noise: Annotated[float, Option(help="Scales the voice's variation; 0 turns it off.")] = 1.0,
    seed: Annotated[int | None, Option(help="Makes the noise repeatable.")] = None,
    precision: Precision = "fast",
) -> None:
    """Read a text aloud into an audio file."""
    format_of(output)
    check_outputs([output.expanduser()], [Path(text) if text == "-" else None, *model_files(model)])
    if text == "-":
        text = decode_text(sys.stdin.buffer.read(), "standard input")
    check_request(text, speed, noise, seed)
    speaker = load_speaker(model, precision=precision)
    sentences = track(speaker.stream(text, speed=speed, noise=noise, seed=seed), "Speaking")
    Speech.of(sentences).save(output)
