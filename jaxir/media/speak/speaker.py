"""What `load_speaker` returns."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxir.checks import generator
from jaxir.convert.sources import ModelSource
from jaxir.errors import JaxirError
from jaxir.host import check_not_forked
from jaxir.media.speak.graph import read_graph
from jaxir.media.speak.phonemes import find_espeak, pronounce, sentences
from jaxir.media.speak.request import check_request
from jaxir.media.speak.speech import Speech
from jaxir.media.speak.vits import BUCKETS, Vits
from jaxir.media.speak.voice import Voice, find_voice
from jaxir.ops.backend import Backend

PAUSE = 0.2
"""The seconds between sentences, at the usual speed."""


class Speaker:
    """A voice. Threads may share it."""

    def __init__(self, source: ModelSource, backend: Backend) -> None:
        find_espeak()  # before a download
        self._voice = Voice(path := find_voice(source))
        pronounce([""], self._voice.language)  # which fails if espeak-ng lacks the language
        self._model = Vits(read_graph(path), backend)
        self._voice.check_ids(self._model.encoder.symbols)
        self.sample_rate = self._voice.sample_rate

    def speak(self, text: str, *, speed: float = 1.0, noise: float = 1.0, seed: int | None = None) -> Speech:
        """Read a text aloud.

        Args:
            speed: From 0.25 to 4 times the voice's own pace. The pitch stays.
            noise: From 0 to 2 times the voice's own variation in timing and sound.
            seed: Makes the noise repeatable.
        """
        return Speech.of(self.stream(text, speed=speed, noise=noise, seed=seed))

    def stream(
        self, text: str, *, speed: float = 1.0, noise: float = 1.0, seed: int | None = None
    ) -> Iterator[Speech]:
        """As `speak`, computing each sentence when it is asked for. Bad input raises at the call."""
        check_request(text, speed, noise, seed)
        remaining = sentences(text, self._voice.language, self._voice.phonemes_in(BUCKETS[-1]))
        if (first := next(remaining, None)) is None:
            raise JaxirError("the text has nothing to say in this voice's language")
        return self._say(itertools.chain([first], remaining), float(speed), float(noise), generator(seed))

    def warm(self) -> None:
        """Compile all that `speak` can need."""
        check_not_forked()
        self._model.warm()

    def _say(
        self, sentences: Iterator[str], speed: float, noise: float, random: np.random.Generator
    ) -> Iterator[Speech]:
        voice, pause = self._voice, 0
        scales = voice.stretch / speed, voice.frame_noise * noise, voice.duration_noise * noise
        for phonemes in sentences:
            check_not_forked()
            samples = self._model(voice.ids(phonemes), *scales, random)
            yield Speech(np.pad(samples, (pause, 0)), self.sample_rate)
            pause = round(PAUSE / speed * self.sample_rate)
