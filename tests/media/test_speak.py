import copy
import json
import re
import shutil
import wave
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import jaxir
from jaxir.cli import app
from jaxir.convert.tasks import SPEAK
from jaxir.media.speak import vits
from jaxir.media.speak.graph import read_graph
from jaxir.media.speak.phonemes import sentences
from jaxir.media.speak.speaker import Speaker
from jaxir.media.speak.voice import find_voice
from jaxir.ops.backend import XLA
from tests.support import voices
from tests.support.compilations import compilations
from tests.support.data import reference
from tests.support.forks import assert_refused_in_a_fork
from tests.test_docs import run_page

pytestmark = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")

SENTENCE = "The quick brown fox jumps over the lazy dog, and then runs away into the forest."


@pytest.fixture(scope="module")
def model():
    return voices.random_vits()


@pytest.fixture(scope="module")
def graph(model):
    return voices.voice_graph(model)


@pytest.fixture(scope="module")
def path(graph, tmp_path_factory):
    return voices.write_voice(tmp_path_factory.mktemp("voice") / "tiny.onnx", graph)


@pytest.fixture(scope="module")
def speaker(path):
    return jaxir.load_speaker(path)


def ids_of(sentence, table):
    (phonemes,) = sentences(sentence, "en", 1000)
    return [1, 0, *(number for each in phonemes for number in (*table[each], 0)), 2]


def by_transformers(model, monkeypatch, sentence, speed=1.0, noise=1.0, seed=0):
    """Which is given the same random numbers."""
    torch, random = reference("torch"), np.random.default_rng(seed)

    def draw(_, channels, rows):
        return torch.from_numpy(random.standard_normal((rows, channels), np.float32).T[None])

    monkeypatch.setattr(torch, "randn", draw)
    monkeypatch.setattr(torch, "randn_like", lambda like: draw(*like.shape))
    model.noise_scale, model.noise_scale_duration, model.speaking_rate = 0.5 * noise, 0.8 * noise, speed / 2
    return model(torch.tensor([ids_of(sentence, voices.SETTINGS["phoneme_id_map"])])).waveform[0].numpy()


@pytest.mark.parametrize(
    ("sentence", "speed", "noise"),
    [("Oh", 4, 0), (SENTENCE, 0.4, 0), (SENTENCE, 0.5, 2)],
    ids=["within a window", "without noise", "with noise"],
)
def test_the_waveform_is_that_of_transformers(model, speaker, monkeypatch, sentence, speed, noise):
    speech = speaker.speak(sentence, speed=speed, noise=noise, seed=0)
    expected = by_transformers(model, monkeypatch, sentence, speed, noise)
    assert (speech.sample_rate, speech.samples.dtype) == (16000, np.float32)
    assert expected.std() > 0.01
    assert sentence != SENTENCE or len(expected) > 8 * vits.FLOW_WINDOW
    np.testing.assert_allclose(speech.samples, expected, atol=1e-4)


@pytest.mark.slow
def test_plain_xla_agrees_in_a_larger_bucket(model, path, monkeypatch):
    sentence = f"{SENTENCE[:-1]}; {SENTENCE}"
    samples = Speaker(path, XLA).speak(sentence, seed=0).samples
    np.testing.assert_allclose(samples, by_transformers(model, monkeypatch, sentence), atol=1e-4)


def test_it_lowers_for_accelerators(path):
    def whole(leaves, ids, noise, z):
        model = jax.tree.unflatten(structure, leaves)
        return vits._read(model.encoder, model.durations, ids, noise, ids > 0), [
            module(z, z[:, 0] > 0) for module in (model.flow, model.decoder)
        ]

    leaves, structure = jax.tree.flatten(vits.Vits(read_graph(path), replace(XLA, activations="bf16")))
    operands = leaves, np.ones(16, np.int32), np.ones((16, 2), np.float32), np.ones((64, 12), np.float32)
    assert (
        "convolution" in jax.export.export(jax.jit(whole), platforms=["cuda", "tpu"])(*operands).mlir_module()
    )


def test_a_text_is_its_sentences_with_pauses_between(speaker):
    parts = [each.samples for each in speaker.stream("One of us. And then another!", noise=0)]
    first, second = (speaker.speak(each, noise=0).samples for each in ("One of us.", "And then another!"))
    np.testing.assert_array_equal(parts[0], first)
    np.testing.assert_array_equal(parts[1], np.pad(second, (3200, 0)))
    whole = speaker.speak("One of us. And then another!", noise=0)
    np.testing.assert_array_equal(whole.samples, np.concatenate(parts))


def test_a_stream_computes_only_what_is_asked_for(speaker, monkeypatch):
    calls, call = [], vits.Vits.__call__
    monkeypatch.setattr(vits.Vits, "__call__", lambda *given: calls.append(given) or call(*given))
    next(speaker.stream("Hello there. " * 5000))
    assert len(calls) == 1


def test_a_seed_repeats_on_any_thread_and_new_lengths_compile_nothing(speaker):
    def say(seed):
        return speaker.speak("Hello there.", seed=seed).samples.tobytes()

    first = say(-1)
    with compilations() as seconds, ThreadPoolExecutor(3) as pool:
        again, *others = pool.map(say, [-1, 2, None, None])
        speaker.speak(SENTENCE, speed=0.3)
    assert (again, len({first, *others}), seconds) == (first, 4, [])


def test_phonemes_that_the_voice_lacks_are_reported(speaker):
    with pytest.warns(jaxir.JaxirWarning, match="lacks the phonemes x"):
        speaker.speak("loch")


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (" ... !\n", {}, "nothing to say"),
        ("|", {}, "nothing to say"),
        (b"hello", {}, "must be a string"),
        ("a" * 100_001, {}, "at most 100,000"),
        ("hello", {"speed": 0}, "speed must be"),
        ("hello", {"noise": float("nan")}, "noise must be"),
        ("hello", {"seed": 1.5}, "seed must be"),
    ],
    ids=range(7),
)
def test_a_bad_request_raises_at_the_call(speaker, text, settings, message):
    with pytest.raises(jaxir.JaxirError, match=message):
        speaker.stream(text, **settings)


def test_a_voice_is_found_by_either_file_or_its_folder(path, graph, tmp_path):
    assert {find_voice(each) for each in (path, f"{path}.json", path.parent)} == {path}
    for name in "ab":
        voices.write_voice(tmp_path / f"{name}.onnx", graph)
    with pytest.raises(jaxir.JaxirError, match=r"name one of: a\.onnx, b\.onnx"):
        jaxir.load_speaker(tmp_path)
    (tmp_path / "a.onnx.json").unlink()
    with pytest.raises(jaxir.JaxirError, match=r"needs its settings beside it, in a\.onnx\.json"):
        jaxir.load_speaker(tmp_path / "a.onnx")


def test_other_models_and_damaged_files_are_refused(tiny_file, graph, tmp_path):
    with pytest.raises(jaxir.JaxirError, match="not a model that speaks"):
        jaxir.load_speaker(tiny_file)
    path = voices.write_voice(tmp_path / "voice.onnx", graph)
    for data, message in [(path.read_bytes()[:5000], "cut short"), (b"", "not a Piper voice")]:
        path.write_bytes(data)
        with pytest.raises(jaxir.JaxirError, match=message):
            jaxir.load_speaker(path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_speakers": 4}, "num_speakers is 4"),
        ({"phoneme_type": "pinyin"}, "phoneme_type is 'pinyin'"),
        ({"espeak": {"voice": "../en"}}, "must be a language's name"),
        ({"espeak": {"voice": "zz"}}, "in the language 'zz'"),
        ({"inference": {"length_scale": 1e9}}, "length_scale in"),
        ({"phoneme_id_map": {"_": [0], "^": [1], "$": [999]}}, "not 999"),
    ],
)
def test_bad_settings_are_refused_by_name(graph, tmp_path, settings, message):
    with pytest.raises(jaxir.JaxirError, match=message):
        jaxir.load_speaker(voices.write_voice(tmp_path / "voice.onnx", graph, **settings))


def external(graph):
    graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
    graph.initializer[0].external_data.add(key="location", value="voice.onnx.json")


def strided(graph):
    node = next(each for each in graph.node if "dec.conv_pre.bias" in each.input)
    next(each for each in node.attribute if each.name == "strides").ints[0] = 2


def extended(graph):
    graph.initializer.append(onnx.numpy_helper.from_array(np.ones(3, np.float32), "dec.snake.alpha"))


def shortened(graph):
    graph.initializer[0].raw_data = b"1234"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (external, "'sid' in another file"),
        (strided, "the convolution dec.conv_pre"),
        (extended, "the tensor 'dec.snake.alpha'"),
        (shortened, "'sid' in .* is damaged"),
    ],
)
def test_what_would_not_be_run_is_refused_by_name(graph, tmp_path, change, message):
    change(graph := copy.deepcopy(graph))
    with pytest.raises(jaxir.JaxirError, match=message):
        jaxir.load_speaker(voices.write_voice(tmp_path / "voice.onnx", graph))


def test_the_command(speaker, path, tmp_path):
    def run(text, output, model=path, input=None):
        arguments = ["speak", text, "-o", output, "-m", model, "--speed", 2, "--noise", 0.5, "--seed", 3]
        return CliRunner().invoke(app, list(map(str, arguments)), input=input, catch_exceptions=False)

    assert run("-", tmp_path / "out.wav", input="Hello.\r\nThere.".encode("utf-16")).stdout == ""
    expected = speaker.speak("Hello.\nThere.", speed=2, noise=0.5, seed=3).samples
    with wave.open(str(tmp_path / "out.wav")) as file:
        np.testing.assert_allclose(np.frombuffer(file.readframes(10**6), "<i2") / 2**15, expected, atol=1e-4)
    for text, output, message in [("Hello", "out.txt", "must end with"), ("", "out.wav", "nothing to say")]:
        with pytest.raises(jaxir.JaxirError, match=message):
            run(text, tmp_path / output, tmp_path / "missing.onnx")


@pytest.fixture(scope="module")
def real():
    speaker = jaxir.load_speaker()
    speaker.warm()
    return speaker


@pytest.mark.slow
@pytest.mark.parametrize("repeats", [1, 2, 5])
def test_the_default_voice_matches_onnxruntime_in_each_bucket(real, repeats):
    path, sentence = find_voice(SPEAK.default), f"{SENTENCE[:-1]}; " * (repeats - 1) + SENTENCE
    ids = ids_of(sentence, json.loads(path.with_suffix(".onnx.json").read_bytes())["phoneme_id_map"])
    inputs = {
        "input": np.array([ids]),
        "input_lengths": np.array([len(ids)]),
        "scales": np.float32([0, 1, 0]),
    }
    (expected,) = reference("onnxruntime").InferenceSession(path).run(None, inputs)
    with compilations() as seconds:
        samples = real.speak(sentence, noise=0).samples
    assert not seconds
    np.testing.assert_allclose(samples, expected.ravel(), atol=1e-3)


@pytest.mark.slow
def test_transcribe_recovers_the_sentences(real):
    text = f"{SENTENCE} Nobody has seen it since."
    speech = real.speak(text, seed=0)
    heard = jaxir.load_transcriber("openai/whisper-base").transcribe(
        speech.samples, sample_rate=speech.sample_rate
    )
    assert re.findall(r"\w+", heard.text.lower()) == re.findall(r"\w+", text.lower())


@pytest.mark.slow
def test_the_manual(tmp_path):
    whole, *sentences = run_page("docs/speech.md", tmp_path).splitlines()
    assert (" 22050 " in whole, len(sentences)) == (True, 2)
    assert (tmp_path / "hello.flac").read_bytes().startswith(b"fLaC")


def test_a_forked_child_is_refused(speaker):
    assert_refused_in_a_fork(lambda: speaker.speak("Hello."), speaker.warm)


def test_samples_that_are_not_finite_are_an_error(path):
    voice = vits.Vits(read_graph(path), XLA)
    voice.decoder = jax.tree.map(lambda weight: weight * 1e30, voice.decoder)
    with pytest.raises(jaxir.JaxirError, match="non-finite samples"):
        voice([1, 0, 2], 1.0, 0.5, 0.5, np.random.default_rng(0))
