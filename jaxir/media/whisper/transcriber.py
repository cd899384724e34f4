"""From a recording to its text, a window at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxir.checks import as_flag, check_number, generator
from jaxir.convert.hf_tokenizer_files import optional
from jaxir.convert.hf_vocabulary import vocabulary_metadata
from jaxir.convert.sources import ModelSource
from jaxir.convert.tasks import TRANSCRIBE
from jaxir.errors import JaxirError
from jaxir.host import check_not_forked
from jaxir.media.outputs import check_finite
from jaxir.media.recordings import RATE, AudioSource, Samples, open_recording
from jaxir.media.sources import open_folder
from jaxir.media.whisper.markers import read_markers
from jaxir.media.whisper.network import STRIDE, Whisper
from jaxir.media.whisper.programs import Heard, hear, spectrogram, write
from jaxir.media.whisper.results import Segment, Transcript
from jaxir.media.whisper.silence import is_made_up, is_steady
from jaxir.media.whisper.spectrogram import HOP, excerpt
from jaxir.media.whisper.windows import Span, cut
from jaxir.ops.backend import Backend
from jaxir.text import Tokenizer
from jaxir.text.vocabulary import check_text

MAX_PROMPT_CHARACTERS = 10_000


class _Task(NamedTuple):
    language: str | None
    translate: bool
    prompt: list[int]
    timestamps: bool
    temperature: float
    random: np.random.Generator


class Transcriber:
    """What `jaxir.load_transcriber` returns. Threads may share one."""

    def __init__(self, source: ModelSource, backend: Backend, kv_format: str) -> None:
        config, weights = open_folder(source, TRANSCRIBE, backend)
        self._model, self._path = Whisper(config, weights, kv_format), weights.path
        if not (metadata := vocabulary_metadata(weights.path, self._model.writer.vocab)):
            raise JaxirError(f"{weights.path} has no tokenizer; copy in that of the model that it came from")
        self.tokenizer = Tokenizer(metadata)
        settings = config.replacing(optional(weights.path / "generation_config.json"))
        self._markers = read_markers(self.tokenizer, settings)
        self.languages = self._markers.languages or ("en",)

    def transcribe(
        self,
        audio: AudioSource,
        sample_rate: int | None = None,
        *,
        language: str | None = None,
        translate: bool = False,
        prompt: str = "",
        timestamps: bool = True,
        temperature: float = 0.0,
        seed: int | None = None,
    ) -> Transcript:
        """Write down what is said in a file, given as a path or as bytes, or in an array of samples.

        Args:
            language: A code such as "de". By default it is detected in the first window that has speech.
            translate: Write English, whatever is spoken.
            prompt: Names, terms or a style to follow.
            timestamps: Without them a window is one segment, and its edge may cut a word.
        """
        task = self._task(language, translate, prompt, timestamps, temperature, seed)
        return Transcript.of(self._windows(open_recording(audio, sample_rate), task))

    def stream(
        self,
        audio: AudioSource,
        sample_rate: int | None = None,
        *,
        language: str | None = None,
        translate: bool = False,
        prompt: str = "",
        timestamps: bool = True,
        temperature: float = 0.0,
        seed: int | None = None,
    ) -> Iterator[Transcript]:
        """As `transcribe`, computing a window's part when it is asked for. Bad input raises at the call."""
        task = self._task(language, translate, prompt, timestamps, temperature, seed)
        return self._windows(open_recording(audio, sample_rate), task)

    def warm(self) -> None:
        """Compile all that `transcribe` can need."""
        heard = self._hear(self._levels(np.zeros(1, np.float32), 0), -np.inf, 0)
        self._write(heard, [self._markers.end], self._task(None, False, "", True, 0, 0))

    def _task(
        self,
        language: str | None,
        translate: bool,
        prompt: str,
        timestamps: bool,
        temperature: float,
        seed: int | None,
    ) -> _Task:
        code = language.replace("_", "-").partition("-")[0].lower() if isinstance(language, str) else language
        if code is not None and code not in self.languages:
            raise JaxirError(f"the language must be one of {', '.join(self.languages)}, not {language!r}")
        translate, timestamps = as_flag("translate", translate), as_flag("timestamps", timestamps)
        if translate and not self._markers.languages:
            raise JaxirError(f"this model knows only English; one that translates is {TRANSCRIBE.default}")
        check_text(prompt, "the prompt")
        room = self._model.writer.ctx // 2 - 1
        ids = self.tokenizer.encode(f" {prompt.strip()}"[:MAX_PROMPT_CHARACTERS]) if prompt.strip() else []
        if len(ids) > room or len(prompt) > MAX_PROMPT_CHARACTERS:
            raise JaxirError(f"the prompt is longer than the {room} tokens that this model has room for")
        check_number("temperature", temperature, 0, 2)
        return _Task(code, translate, ids, timestamps, temperature, generator(seed))

    def _windows(self, samples: Samples, task: _Task) -> Iterator[Transcript]:
        """Positions are in the spectrogram's frames."""
        width, frames, seconds = self._model.listener.frames, len(samples) // HOP, len(samples) / RATE
        later = range(0, frames, width) if frames > width else ()
        peak = max(
            (np.asarray(self._levels(samples, at))[: frames - at].max() for at in later), default=-np.inf
        )
        if not frames:
            yield Transcript((), task.language, seconds)
        first = 0
        while first < frames:
            levels = self._levels(samples, first)
            if is_steady(np.asarray(levels)[: frames - first]):
                segments, step = list[Segment](), width
            else:
                heard = self._hear(levels, peak, max(frames, width) - first)
                language = task.language or self.languages[int(heard.language) % len(self.languages)]
                segments, step = self._segments(heard, language, task, first, seconds)
                task = task._replace(language=language) if segments else task
            first += step
            yield Transcript(
                tuple(segments), task.language, first * HOP / RATE if first < frames else seconds
            )

    def _segments(
        self, heard: Heard, language: str, task: _Task, first: int, seconds: float
    ) -> tuple[list[Segment], int]:
        """Those of the window that starts at the frame `first`, and how many frames they account for."""
        markers, ticks = self._markers, self._model.listener.frames // STRIDE
        opening = markers.opening(task.prompt, language, task.translate, task.timestamps)
        (tokens, logprob), no_speech = self._write(heard, opening, task), float(heard.no_speech)
        if is_made_up(no_speech, logprob):
            return [], ticks * STRIDE
        spans, ticks = (
            cut(tokens, markers.zero, ticks) if task.timestamps else ([Span(0, ticks, tokens)], ticks)
        )
        segments = []
        for span in spans:
            start, end = (min((first + tick * STRIDE) * HOP / RATE, seconds) for tick in span[:2])
            text = self.tokenizer.decode([token for token in span.tokens if token < markers.end])
            if text.strip():
                segments.append(Segment(start, end, text, tuple(span.tokens), logprob, no_speech))
        return segments, ticks * STRIDE

    def _levels(self, samples: Samples, first: int) -> Float[Array, "frames bands"]:
        check_not_forked()
        listener = self._model.listener
        return spectrogram(excerpt(samples, first, listener.frames), listener.bands)

    def _hear(self, levels: Float[Array, "frames bands"], peak: float, live: int) -> Heard:
        return hear(self._model, self._markers, levels, np.float32(peak), np.int32(live))

    def _write(self, heard: Heard, opening: list[int], task: _Task) -> tuple[list[int], float]:
        """The tokens after the opening and before the end token, and the mean of their log-probabilities."""
        padded = np.zeros(self._model.writer.ctx, np.int32)
        padded[: len(opening)] = opening
        draws = np.float32(task.temperature), task.random.integers(2**32, size=2, dtype=np.uint32)
        written = write(self._model, self._markers, heard.memory, padded, np.int32(len(opening)), *draws)
        tokens, length, logprob = jax.device_get(written)
        check_finite(self._path, "logits", logprob, heard.no_speech)
        drawn = tokens[len(opening) : length].tolist()
        return [token for token in drawn if token != self._markers.end], float(logprob) / max(len(drawn), 1)
