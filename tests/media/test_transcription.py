import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxir
from jaxir import JaxirError, Segment, Transcript
from jaxir.cli import app
from jaxir.media.whisper import programs
from jaxir.media.whisper.silence import is_steady
from jaxir.media.whisper.spectrogram import excerpt, levelled
from jaxir.media.whisper.transcriber import Transcriber
from jaxir.media.whisper.windows import Span, cut
from jaxir.ops.backend import XLA
from tests.support import listeners
from tests.support.compilations import compilations
from tests.support.data import reference
from tests.support.forks import assert_refused_in_a_fork
from tests.support.listeners import WINDOW, babble, encoded
from tests.support.models import damaged


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("whisper")


@pytest.fixture(scope="module")
def theirs(folder):
    return listeners.save_tiny(folder)


@pytest.fixture(scope="module")
def ours(folder, theirs):
    transcriber = jaxir.load_transcriber(folder, precision="exact")
    transcriber.warm()
    return transcriber


@pytest.mark.parametrize("bands", [80, 128])
@pytest.mark.parametrize("seconds", [0.7, WINDOW])
def test_the_spectrogram_is_that_of_transformers(bands, seconds):
    extractor = reference("transformers").WhisperFeatureExtractor(bands, chunk_length=WINDOW)
    levels = programs.spectrogram(excerpt(babble(seconds), 0, 100 * WINDOW), bands)
    (expected,) = extractor(babble(seconds), sampling_rate=16000).input_features
    np.testing.assert_allclose(levelled(levels, -np.inf, 100 * WINDOW), expected.T, atol=2e-4)


@pytest.mark.parametrize(
    ("keywords", "options"),
    [
        ({}, {}),
        ({"language": "DE-at", "translate": True}, {"language": "de", "task": "translate"}),
        ({"prompt": "a cat sat at <|en|>, and at the mat too"}, None),
    ],
    ids=["detected", "translated", "prompted"],
)
def test_greedy_tokens_are_those_of_transformers(ours, theirs, keywords, options):
    if options is None:  # a marker in a prompt is text, which transformers would refuse
        ids = theirs.tokenizer(" " + keywords["prompt"], add_special_tokens=False, split_special_tokens=True)
        previous = theirs.model.generation_config.prev_sot_token_id
        options = {"prompt_ids": reference("torch").tensor([previous, *ids.input_ids])}
    with compilations() as seconds:
        result = ours.transcribe(babble(1.5), 16000, timestamps=False, **keywords)
    assert not seconds
    (segment,) = result.segments
    expected = theirs.tokens(babble(1.5), **options)
    assert len(set(expected)) > 5
    assert list(segment.tokens) == expected
    assert result.text == theirs.tokenizer.decode(theirs.words(expected)).strip()
    assert result.language == options.get("language", theirs.language(babble(1.5)))


@pytest.mark.parametrize("seed", range(3))
def test_a_long_recording_has_the_segments_of_transformers(ours, theirs, seed):
    samples = babble(7.3, seed=seed) * np.geomspace(0.01, 1, 116800, dtype=np.float32)
    with compilations() as seconds:
        result = ours.transcribe(samples, 16000)
    assert not seconds
    assert len(result.segments) > 3
    assert [(each.end, theirs.words(each.tokens)) for each in result.segments] == theirs.segments(samples)
    assert result.seconds == 7.3


@pytest.mark.slow
def test_an_english_only_model_on_plain_xla(tmp_path):
    theirs, ours = listeners.save_tiny(tmp_path, multilingual=False), Transcriber(tmp_path, XLA, "f32")
    result = ours.transcribe(babble(1.5), 16000, timestamps=False)
    assert (list(result.segments[0].tokens), result.language) == (theirs.tokens(babble(1.5)), "en")
    with pytest.raises(JaxirError, match="knows only English"):
        ours.transcribe(babble(1.5), 16000, translate=True)


def test_it_lowers_for_accelerators(folder, theirs):
    transcriber = Transcriber(folder, replace(XLA, activations="bf16"), "bf16")
    (leaves, structure), markers = jax.tree.flatten(transcriber._model), transcriber._markers

    def whole(leaves, samples, tokens, number, key):
        model = jax.tree.unflatten(structure, leaves)
        heard = programs.hear(model, markers, programs.spectrogram(samples, 80), samples[0], number)
        return tuple(programs.write(model, markers, heard.memory, tokens, number, samples[0], key))

    operands = (
        excerpt(babble(1), 0, 100 * WINDOW),
        np.zeros(96, np.int32),
        np.int32(3),
        np.zeros(2, np.uint32),
    )
    text = jax.export.export(jax.jit(whole), platforms=["cuda", "tpu"])(leaves, *operands).mlir_module()
    assert "while" in text
    assert "jaxir_" not in text


def test_a_stream_works_only_when_asked_and_joins_to_the_whole(ours, monkeypatch):
    whole, windows, hear = ours.transcribe(babble(5), 16000), [], ours._hear
    monkeypatch.setattr(ours, "_hear", lambda *given: windows.append(1) or hear(*given))
    parts = ours.stream(babble(5), 16000)
    first = next(parts)
    assert (len(windows), 0 < first.seconds <= WINDOW) == (1, True)
    assert Transcript.of([first, *parts]) == whole


def test_a_seed_repeats_the_draws(ours):
    first, again, other = (ours.transcribe(babble(1), 16000, temperature=1, seed=n) for n in (1, 1, 2))
    assert first == again != other


TIME, HISS = np.arange(5 * 16000) / 16000, np.random.default_rng(0).standard_normal(5 * 16000)
STEADY = {
    "nothing": TIME[:0],
    "one sample": TIME[:1],
    "zeros": TIME * 0,
    "hiss": HISS / 10,
    "hum": np.sin(377 * TIME) / 20 + HISS / 1000,
    "a click": HISS * np.where(np.abs(TIME - 1) < 0.005, 0.3, 0.001),
    "hiss that starts late": HISS * (TIME > 1) / 100,
}


@pytest.mark.parametrize("name", STEADY)
def test_silence_gives_no_text(ours, name):
    assert ours.transcribe(STEADY[name], 16000) == Transcript((), None, len(STEADY[name]) / 16000)


def test_faint_or_noisy_syllables_are_not_silence():
    for samples in (babble(WINDOW) / 1000, babble(WINDOW) + HISS[: 16000 * WINDOW].astype(np.float32) / 20):
        assert not is_steady(np.asarray(programs.spectrogram(excerpt(samples, 0, 100 * WINDOW), 80)))


def test_times_count_the_silence_before(ours):
    result = ours.transcribe(np.pad(babble(1), (2 * WINDOW * 16000 + 800, 0)), 16000)
    assert 2 * WINDOW <= result.segments[0].start <= result.segments[-1].end <= result.seconds


@pytest.mark.parametrize(
    ("tokens", "spans", "ticks"),
    [
        ([101, 7, 105], [(1, 5, [101, 7, 105])], 50),
        ([100, 7, 105, 106, 8, 109], [(0, 5, [100, 7, 105]), (6, 9, [106, 8, 109])], 50),
        ([100, 7, 105, 106, 8], [(0, 5, [100, 7, 105])], 5),
        ([100, 7, 105, 106], [(0, 5, [100, 7, 105])], 5),
        ([102, 7, 8], [(2, 50, [102, 7, 8])], 50),
    ],
)
def test_a_segment_that_the_window_cut_is_heard_again(tokens, spans, ticks):
    assert cut(tokens, 100, 50) == ([Span(*span) for span in spans], ticks)


def test_subtitles_keep_text_as_text():
    segments = Segment(0, 1.5, " a <b> & c", (), 0, 0), Segment(3599.9996, 3723.04, " d\n\n--> e", (), 0, 0)
    transcript = Transcript(segments, "en", 4000)
    assert transcript.srt() == (
        "1\n00:00:00,000 --> 00:00:01,500\na <b> & c\n\n2\n01:00:00,000 --> 01:02:03,040\nd --> e\n\n"
    )
    assert transcript.vtt() == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\na &lt;b&gt; &amp; c\n\n"
        "01:00:00.000 --> 01:02:03.040\nd --&gt; e\n\n"
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"language": "Klingon"}, "one of en, zh, de, not 'Klingon'"),
        ({"language": 3}, "not 3"),
        ({"prompt": "x" * 47}, "longer than the 47 tokens"),
        ({"prompt": None}, "the prompt"),
        ({"temperature": -1}, "temperature"),
        ({"seed": 0.5}, "seed"),
    ],
)
def test_bad_keywords_are_refused_at_the_call(ours, keywords, message):
    with pytest.raises(JaxirError, match=message):
        ours.stream(babble(1), 16000, **keywords)


def test_models_that_cannot_transcribe_are_named(folder, theirs, tiny_file, tmp_path):
    with pytest.raises(JaxirError, match=r"not a model that transcribes speech.*whisper-base"):
        jaxir.load_transcriber(tiny_file)
    with pytest.raises(JaxirError, match="use it with `jaxir transcribe`"):
        jaxir.load(folder)
    shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(JaxirError, match="has no tokenizer"):
        jaxir.load_transcriber(tmp_path / "bare")


def test_the_command(ours, folder, tmp_path):
    def run(audio, *options, input=None):
        arguments = ["transcribe", audio, "-m", folder, "--precision", "exact", *options]
        return CliRunner().invoke(app, list(map(str, arguments)), input=input, catch_exceptions=False).stdout

    (path := tmp_path / "a.flac").write_bytes(data := encoded(babble(3), 16000, "flac", "flac"))
    expected = ours.transcribe(path)
    assert run("-", input=data) == expected.text + "\n"
    printed = json.loads(run(path, "--format", "json"))
    assert (printed["text"], printed["language"]) == (expected.text, expected.language)
    assert [each["end"] for each in printed["segments"]] == [each.end for each in expected.segments]
    assert run(path, "-o", tmp_path / "a.SRT") == ""
    assert (tmp_path / "a.SRT").read_text() == expected.srt()
    with pytest.raises(JaxirError, match="it is the input"):
        run(path, "-o", path)
    assert path.read_bytes() == data


def test_a_forked_child_is_refused(ours):
    assert_refused_in_a_fork(lambda: ours.transcribe(listeners.babble(1), 16000), ours.warm)


def test_a_nan_logit_is_an_error_even_where_its_token_is_ruled_out(folder, theirs, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    with damaged(tmp_path) as tensors:
        tensors["model.decoder.embed_tokens.weight"][-1, 0] = np.nan  # the latest time
    with pytest.raises(JaxirError, match="non-finite logits"):
        jaxir.load_transcriber(tmp_path, precision="exact").transcribe(babble(1.5), 16000, timestamps=False)
