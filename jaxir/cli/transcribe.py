"""`jaxir transcribe`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from jaxir.api.media import load_transcriber
from jaxir.cli.options import Model, Precision
from jaxir.convert.model_files import model_files
from jaxir.convert.tasks import TRANSCRIBE
from jaxir.files import check_outputs, replacing
from jaxir.media.recordings import RATE, open_recording
from jaxir.media.whisper.formats import FORMATS
from jaxir.media.whisper.results import Transcript
from jaxir.progress import track


def transcribe(
    audio: Annotated[Path, Argument(help="An audio or video file, or - for standard input.")],
    model: Model = TRANSCRIBE.default,
    precision: Precision = "fast",
    language: Annotated[str | None, Option(help="A code such as de. [default: detected]")] = None,
    translate: Annotated[bool, Option("--translate", help="Write English, whatever is spoken.")] = False,
    prompt: Annotated[str, Option(help="Names, terms or a style to follow.")] = "",
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.0,
    seed: Annotated[int | None, Option(help="Makes the draws repeatable.")] = None,
    format: Annotated[
        Literal["text", "json", "srt", "vtt"] | None,
        Option(help="All but text have times. [default: as -o ends, or text]"),
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write to this file.")] = None,
) -> None:
    """Write down what is said in a recording."""
    samples = open_recording(sys.stdin.buffer.read() if str(audio) == "-" else audio)
    if output:
        check_outputs([output := output.expanduser()], [audio.expanduser(), *model_files(model)])
    parts = load_transcriber(model, precision=precision).stream(
        samples,
        RATE,
        language=language,
        translate=translate,
        prompt=prompt,
        temperature=temperature,
        seed=seed,
    )
    name = format or (output.suffix[1:].lower() if output else "")
    text = FORMATS.get(name, FORMATS["text"])(Transcript.of(track(parts, "Transcribing")))
    if output:
        with replacing(output) as temporary:
            temporary.write_text(text, encoding="utf-8")
    else:
        print(text, end="")
