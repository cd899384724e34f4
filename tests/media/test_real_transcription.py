"""The published Whisper models against transformers, on synthetic speech."""

import difflib
import re
import shutil
import subprocess

import numpy as np
import pytest

import jaxir
from jaxir.convert.sources import locate
from jaxir.media.recordings import open_recording
from tests.support.listeners import STORY, Reference
from tests.test_docs import run_page

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")]

SENTENCE = "The quick brown fox jumps over the lazy dog."


@pytest.fixture(scope="module")
def said():
    speaker = jaxir.load_speaker()
    return {text: speaker.speak(text, speed=0.85, seed=1) for text in (SENTENCE, STORY)}


@pytest.fixture(scope="module")
def default():
    return jaxir.load_transcriber()


def likeness(heard, text):
    return difflib.SequenceMatcher(
        None, *(re.findall(r"\w+", each.lower()) for each in (heard, text))
    ).ratio()


def espeak(text, voice):
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", "140", text]
    return open_recording(subprocess.run(command, capture_output=True, check=True).stdout)


@pytest.mark.parametrize("name", ["openai/whisper-tiny", "openai/whisper-base"])
def test_greedy_tokens_are_those_of_transformers(said, name):
    theirs, short, long = Reference(locate(name)), open_recording(said[SENTENCE]), open_recording(said[STORY])
    german = espeak("Guten Morgen, meine Damen und Herren. Ich wohne in einer kleinen Stadt.", "de")
    plain, prompted = theirs.tokens(short), theirs.tokens(short, prompt="Fox and Dog")
    translated, segments = theirs.tokens(german, task="translate"), theirs.segments(long)
    for precision in ("exact", "fast"):
        ours = jaxir.load_transcriber(name, precision=precision)
        for samples, keywords, expected in [
            (short, {}, plain),
            (short, {"prompt": "Fox and Dog"}, prompted),
            (german, {"translate": True}, translated),
        ]:
            result = ours.transcribe(samples, 16000, timestamps=False, **keywords)
            assert (list(result.segments[0].tokens), result.language) == (expected, theirs.language(samples))
        result = ours.transcribe(long, 16000)
        assert [(each.end, theirs.words(each.tokens)) for each in result.segments] == segments


def test_all_of_45_seconds_is_transcribed(default, said):
    result = default.transcribe(said[STORY])
    assert result.seconds > 45
    assert likeness(result.text, STORY) > 0.95
    assert result.segments[-1].end > result.seconds - 1


def test_speech_is_found_between_silences(default, said):
    speech = open_recording(said[SENTENCE])
    samples = np.pad(speech, (62 * 16000, 40 * 16000))
    result = default.transcribe(samples + np.random.default_rng(0).normal(0, 1e-3, len(samples)), 16000)
    assert (result.text, result.language) == (SENTENCE, "en")
    assert 60 <= result.segments[0].start < 62.5
    assert abs(result.segments[0].end - 62 - len(speech) / 16000) < 2  # the model's own times are coarse


def test_quantised_as_it_loads(said):
    result = jaxir.load_transcriber("openai/whisper-base:Q8_0").transcribe(said[STORY])
    assert likeness(result.text, STORY) > 0.95


def test_the_manual(said, tmp_path):
    said[SENTENCE].save(tmp_path / "talk.mp3")
    assert run_page("docs/transcription.md", tmp_path).startswith(f"en {SENTENCE}")
