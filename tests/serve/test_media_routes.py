"""Embeddings, audio and images through a real server process and the official client."""

import io
import shutil
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import jaxir
from jaxir.media.recordings import open_recording
from tests.support import embedders, listeners, vision, voices
from tests.support.listeners import babble, encoded
from tests.support.server import serving

TEXTS = ["a b c " * 20, "the cat", "", "Sitting [SEP] é", *(f"the {'z ' * n}" for n in range(20))]
FLAC = encoded(babble(5), 16000, "flac", "flac")
needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="module")
def bert(folder):
    return embedders.save_encoder(folder / "bert")


@pytest.fixture(scope="module")
def whisper(folder):
    return listeners.save_tiny(folder / "whisper")


@pytest.fixture(scope="module")
def server(folder, bert, whisper):
    options = ["--transcribe", folder / "whisper", "--precision", "exact"]
    options += ["--max-body-bytes", 30_000, "--max-upload-bytes", 400_000, "--max-audio-seconds", 9_000]
    if shutil.which("espeak-ng"):
        options += [
            "--speak",
            voices.write_voice(folder / "voice.onnx", voices.voice_graph(voices.random_vits())),
        ]
    with serving(folder / "bert", folder, *options) as running:
        yield running
        assert running.metric("jaxir_compilations_total") == running.compiled
        assert "Traceback" not in running.log.read_text()


@pytest.fixture
def embed(server):
    return lambda input, **keywords: server.client.embeddings.create(model="any", input=input, **keywords)


@pytest.fixture
def transcribe(server):
    return lambda data=FLAC, **keywords: server.client.audio.transcriptions.create(
        model="any", file=("a.bin", data), **keywords
    )


@pytest.fixture
def speak(server):
    return lambda text="One of us. And another!", **keywords: server.client.audio.speech.create(
        model="any", voice="alloy", input=text, **keywords
    )


def vectors(reply):
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data], np.float32)


def test_embeddings_are_those_of_transformers(embed, bert, folder):
    ids = embedders.reference_ids(folder / "bert", TEXTS)
    reply = embed(TEXTS)
    np.testing.assert_allclose(vectors(reply), embedders.reference_vectors(bert, ids), atol=1e-5)
    assert (reply.model, reply.usage.prompt_tokens) == ("bert", sum(map(len, ids)))
    np.testing.assert_array_equal(vectors(embed(ids, encoding_format="float")), vectors(reply))
    np.testing.assert_array_equal(vectors(embed(TEXTS[1])), vectors(reply)[1:2])
    (start,) = vectors(reply)[:1, :8]
    np.testing.assert_allclose(vectors(embed(TEXTS[0], dimensions=8))[0], start / np.linalg.norm(start), 1e-6)


def test_a_long_text_is_cut_only_on_request(embed):
    with pytest.raises(openai.BadRequestError, match=r"text 25 .* has 302 tokens") as caught:
        embed([*TEXTS, "a " * 300])
    assert caught.value.code == "context_length_exceeded"
    assert embed("a " * 300, extra_body={"truncate": True}).usage.total_tokens == 202
    long, cut = "the cat " * 3000, {"truncate": True}
    with pytest.raises(openai.BadRequestError, match="has over 8,194 tokens"):
        embed(long)
    np.testing.assert_array_equal(vectors(embed(long, extra_body=cut)), vectors(embed(long[:400])))


def test_a_transcription_in_each_format(transcribe, whisper):
    verbose = transcribe(response_format="verbose_json", timestamp_granularities=["segment"], temperature=0)
    samples = open_recording(FLAC)
    assert [(each.end, whisper.words(each.tokens)) for each in verbose.segments] == whisper.segments(samples)
    assert (verbose.language, verbose.duration) == (whisper.language(samples), 5)
    assert transcribe().text == verbose.text == transcribe(response_format="text").strip()
    assert transcribe(response_format="srt").count(" --> ") == len(verbose.segments)
    assert transcribe(response_format="vtt").startswith("WEBVTT\n\n00:00:00.")
    *deltas, done = transcribe(stream=True)
    assert len(deltas) > 1
    assert "".join(each.delta for each in deltas) == done.text == verbose.text


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_translation(server, whisper):
    reply = server.client.audio.translations.create(model="any", file=FLAC, response_format="verbose_json")
    expected = whisper.segments(open_recording(FLAC), task="translate")
    assert [(each.end, whisper.words(each.tokens)) for each in reply.segments] == expected


@needs_espeak
def test_speech_is_the_voices(speak, folder):
    expected = jaxir.load_speaker(folder / "voice.onnx").speak("One of us. And another!", speed=2, seed=5)
    with wave.open(io.BytesIO(speak(response_format="wav", speed=2, extra_body={"seed": 5}).content)) as file:
        np.testing.assert_allclose(
            np.frombuffer(file.readframes(10**6), "<i2") / 2**15, expected.samples, atol=1e-4
        )
    reply = speak(speed=2, extra_body={"seed": 5})
    assert (reply.response.headers["content-type"], reply.content) == ("audio/mpeg", expected.encode("mp3"))


@pytest.mark.parametrize(
    ("route", "keywords", "status", "message"),
    [
        ("embed", {"input": []}, 400, "from 1 to 2,048 texts, not 0"),
        ("embed", {"input": ["a"] * 2049}, 400, "not 2,049"),
        ("embed", {"input": [[10**6]]}, 400, "each token id"),
        ("embed", {"input": [[9, 8, 7]]}, 400, "text 1 are not this model's own"),
        ("embed", {"input": "a", "dimensions": 33}, 400, "dimensions must be an integer from 1 to 32"),
        ("embed", {"input": "a", "extra_body": {"pooling": "max"}}, 400, "'pooling' is not supported"),
        ("embed", {"input": "a" * 30_000}, 413, "30,000 bytes"),
        ("transcribe", {"data": b"not a sound"}, 400, "corrupt, or not audio"),
        ("transcribe", {"data": bytes(400_000)}, 413, "400,000 bytes"),
        ("transcribe", {"language": "xx"}, 400, "one of en, zh, de"),
        ("transcribe", {"temperature": "warm"}, 400, "temperature must be a number"),
        ("transcribe", {"response_format": "docx"}, 400, "response_format must be 'json', "),
        ("transcribe", {"timestamp_granularities": ["word", "segment"]}, 400, "can only be .*segment"),
        pytest.param("speak", {"text": "..."}, 400, "nothing to say", marks=needs_espeak),
        pytest.param("speak", {"text": "a" * 20_001}, 400, "at most 20000", marks=needs_espeak),
        pytest.param("speak", {"speed": 9}, 400, "speed must be", marks=needs_espeak),
        pytest.param("speak", {"instructions": "Whisper."}, 400, "not supported", marks=needs_espeak),
    ],
)
def test_bad_requests_are_named(request, route, keywords, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as caught:
        request.getfixturevalue(route)(**keywords)
    assert caught.value.status_code == status


def test_a_recording_past_the_limit_is_refused_by_its_header(transcribe):
    data = bytearray(FLAC)
    data[22:26] = (9_001 * 16000).to_bytes(4)  # the count of samples
    with pytest.raises(openai.BadRequestError, match="limit of 9,000 seconds"):
        transcribe(bytes(data))


def test_no_file_is_opened_by_name(server, tmp_path):
    (path := tmp_path / "a.flac").write_bytes(FLAC)
    assert "multipart" in server.call("/v1/audio/transcriptions", {"file": str(path)})[1]["error"]["message"]
    with pytest.raises(openai.BadRequestError, match="must be an upload"):
        server.client.post(
            "/audio/transcriptions",
            cast_to=object,
            body={"file": str(path)},
            files=[("model", b"")],
            options={"headers": {"Content-Type": "multipart/form-data"}},
        )


def test_the_models_are_listed_and_a_missing_one_is_named(server):
    first, second, *_ = server.client.models.list().data
    assert (first.id, first.max_model_len, second.id) == ("bert", 202, "whisper")
    for route, body in (("/v1/completions", {"prompt": "a"}), ("/tokenizer_info", None)):
        status, reply, _ = server.call(route, body)
        assert status == 400
        assert "no model here generates text; start the server with -m " in reply["error"]["message"]


def test_clients_at_once_get_their_own_replies(embed, transcribe):
    calls = [lambda n=n: embed(TEXTS[n:]) for n in range(6)]
    calls += [lambda code=code: transcribe(language=code) for code in listeners.LANGUAGES * 2]
    with ThreadPoolExecutor(len(calls)) as threads:
        assert list(threads.map(lambda call: call(), calls)) == [call() for call in calls]


def test_a_hang_up_frees_its_place(server, transcribe):
    with transcribe(encoded(babble(90, 8000), 8000, "mp3", "libmp3lame"), stream=True) as events:
        assert next(events).delta
    server.settle()
    assert transcribe().text


@pytest.mark.slow
def test_generated_requests_cause_no_500(server, tmp_path):
    before = server.metric("jaxir_requests_total", status="200")
    server.fuzz(tmp_path, 60)
    assert server.metric("jaxir_requests_total", status="200") > before + 20


@pytest.mark.slow
def test_images_in_a_chat(tmp_path):
    folder, image = vision.write_tiny(tmp_path), vision.blotches(70, 30)
    image.save(tmp_path / "a.png")
    theirs, url = vision.Reference(folder), vision.data_url(image)
    expected = theirs.processor.decode(theirs.greedy(vision.asking(image), 12))

    def chat(part, **keywords):
        messages = [{"role": "user", "content": [part, {"type": "text", "text": "What is this?"}]}]
        settings = {"max_tokens": 12, "temperature": 0, **keywords}
        return own.client.chat.completions.create(model="any", messages=messages, **settings)

    def at(url):
        return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}

    with serving(folder, tmp_path, "--max-batch", 1, "--precision", "exact", "--max-body-bytes", 999) as own:
        assert chat(at(url)).choices[0].message.content.strip() == expected.strip()
        streamed = "".join(each.choices[0].delta.content or "" for each in chat(at(url), stream=True))
        assert streamed.strip() == expected.strip()
        assert chat(at(url)).usage.prompt_tokens_details.cached_tokens > 0
        greedy, question = {"model": "any", "temperature": 0}, "What is this?"
        parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": question}]
        asked = [{"role": "user", "content": parts}]
        reply = own.client.responses.create(input=asked, max_output_tokens=12, **greedy)
        assert reply.output_text.strip() == expected.strip()
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        parts[:] = {"type": "image", "source": source}, {"type": "text", "text": question}
        (block,) = own.call("/v1/messages", {"messages": asked, "max_tokens": 12, **greedy})[1]["content"]
        assert block["text"].strip() == expected.strip()
        counted = own.call("/v1/messages/count_tokens", {"messages": asked})[1]
        assert counted == {"input_tokens": reply.usage.input_tokens}
        for part, message in [
            (at(f"{own.url}/health"), "no other is fetched"),
            (at((tmp_path / "a.png").as_uri()), "no other is fetched"),
            ({"type": "image", "image": str(tmp_path / "a.png")}, "never text"),
            (at(url[:200]), "truncated or corrupt"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                chat(part)
        with pytest.raises(
            openai.BadRequestError, match="start the server with --embed sentence-transformers/"
        ):
            own.client.embeddings.create(model="any", input="a")
        assert own.metric("jaxir_compilations_total") == own.compiled
