import io
import os
import struct
import sys
import threading
import wave

import jax.numpy as jnp
import numpy as np
import pytest

from jaxir import JaxirError, JaxirWarning, Speech
from jaxir.media.recordings import open_recording
from tests.support.listeners import babble, encoded

SOUND = babble(3)


def assert_same_sound(heard, tolerance):
    """A lossy codec may add a little at both ends."""
    assert 0 <= len(heard) - len(SOUND) + 2 < 2500
    errors = [np.abs(heard[lag:][1000:47000] - SOUND[1000:47000]).mean() for lag in range(len(heard) - 47990)]
    assert min(errors) < tolerance


def wav(samples, rate, width=2):
    with wave.open(file := io.BytesIO(), "w") as output:
        output.setparams((samples[0].size, width, rate, 0, "NONE", ""))
        output.writeframes(
            (samples * 2**31).astype("<i4").reshape(-1, 1).view("u1")[:, 4 - width :].tobytes()
        )
    return file.getvalue()


@pytest.mark.parametrize(
    ("rate", "channels", "width"), [(16000, 1, 2), (8000, 1, 2), (44100, 2, 3), (96000, 6, 4), (22050, 11, 2)]
)
def test_any_rate_and_channels(rate, channels, width):
    shares = np.linspace(0, 2, channels) if channels > 1 else np.ones(1)
    assert_same_sound(open_recording(wav(babble(3, rate)[:, None] * shares, rate, width)), 1e-3)


@pytest.mark.parametrize(
    ("container", "codec", "tolerance"),
    [
        ("wav", "pcm_f32le", 1e-4),
        ("flac", "flac", 1e-4),
        ("mp3", "libmp3lame", 5e-3),
        ("ipod", "aac", 5e-3),
        ("ipod", "alac", 1e-4),
        ("ogg", "libopus", 1e-2),
        ("webm", "libopus", 1e-2),
    ],
)
def test_formats_are_told_by_their_content(tmp_path, container, codec, tolerance):
    stereo = np.repeat(babble(3, 48000)[:, None], 2, 1)
    (path := tmp_path / "concat:a|b é.txt").write_bytes(encoded(stereo, 48000, container, codec, "stereo"))
    assert_same_sound(open_recording(path), tolerance)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(np.float64),
        lambda x: np.stack([x, x]),
        lambda x: np.stack([x * 0, x * 2], 1),
        lambda x: (x * 2**15).astype(np.int16),
        lambda x: np.rint(x * 128 + 128).astype(np.uint8),
        jnp.asarray,
    ],
)
def test_arrays(convert):
    assert_same_sound(open_recording(convert(babble(3, 24000)), 24000), 2e-3)


def test_what_a_voice_said():
    assert_same_sound(open_recording(Speech(babble(3, 22050), 22050)), 1e-4)


def test_a_pipe_with_a_header_that_was_written_before_the_length_was_known(tmp_path):
    data = bytearray(wav(SOUND, 16000))
    data[4:8] = data[40:44] = struct.pack("<I", 0x7FFFF000)
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[data], daemon=True).start()
    assert_same_sound(open_recording(pipe, max_seconds=10), 1e-4)


@pytest.mark.filterwarnings("ignore", category=JaxirWarning)
def test_joined_files_may_change_their_rate():
    parts = [encoded(babble(3, rate), rate, "mp3", "libmp3lame") for rate in (44100, 32000)]
    assert 5.9 < len(open_recording(b"".join(parts))) / 16000 < 6.2


def test_a_little_damage_keeps_the_times_of_what_follows():
    data = bytearray(encoded(SOUND, 16000, "adts", "aac"))
    whole, middle = open_recording(bytes(data)), data.index(data[:3], len(data) // 2)
    data[middle + 7 : middle + 40] = b"\xaa" * 33
    with pytest.warns(JaxirWarning, match="has 1 damaged packets"):
        assert len(open_recording(bytes(data))) == len(whole)


def test_tags_need_not_be_utf8():
    title, data = b"INFOINAM" + struct.pack("<I", 6) + "Café!\0".encode("latin-1"), wav(SOUND, 16000)
    tagged = data[:36] + b"LIST" + struct.pack("<I", len(title)) + title + data[36:]
    np.testing.assert_array_equal(open_recording(tagged), open_recording(data))


def test_no_samples_are_no_error():
    assert len(open_recording(np.zeros(0), 8000)) == len(open_recording(wav(SOUND, 8000)[:44])) == 0


def test_a_playlist_opens_nothing_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").write_bytes(wav(SOUND, 16000))
    for text in (
        "ffconcat version 1.0\nfile a.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\na.wav\n",
    ):
        with pytest.raises(JaxirError, match="not audio"):
            open_recording(text.encode())


FLAC, M4A = encoded(babble(9), 16000, "flac", "flac"), encoded(SOUND, 16000, "ipod", "aac")


@pytest.mark.parametrize(
    ("source", "rate", "message"),
    [
        (b"", None, "corrupt, or not audio"),
        (b"Not a sound.\n" * 99, None, "corrupt, or not audio"),
        (np.random.default_rng(0).bytes(9000), None, "corrupt"),
        (M4A[: len(M4A) // 2], None, "corrupt"),
        (FLAC[: len(FLAC) // 2], None, r"truncated: it holds \d.\d of its 9.0 s"),
        ("missing.wav", None, "cannot read missing.wav: No such file"),
        ("http://127.0.0.1:9/a.wav", None, "No such file"),
        (".", None, "Is a directory"),
        (FLAC, 16000, "only for arrays"),
        (SOUND, None, "needs its sample_rate"),
        (SOUND, 16, "sample_rate must be an integer from 1,000"),
        (wav(SOUND, 1), None, "the sample rate of the recording"),
        (np.full(99, np.nan), 16000, "not finite"),
        (np.zeros((2, 2, 99)), 16000, r"not float64 as \[2, 2, 99\]"),
        (np.zeros((80, 3000)), 16000, "80 channels"),
        (np.zeros(99, np.int64), 16000, "not int64"),
        ([0.0], 16000, "not list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore", category=JaxirWarning)
def test_bad_input_is_named(source, rate, message):
    with pytest.raises(JaxirError, match=message):
        open_recording(source, rate)


@pytest.mark.parametrize("data", [FLAC, wav(babble(9), 16000)], ids=["stated", "counted"])
def test_the_limit_on_length(data):
    assert len(open_recording(data, max_seconds=9)) == 9 * 16000
    with pytest.raises(JaxirError, match="longer than the limit of 8 seconds; split it"):
        open_recording(data, max_seconds=8)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(JaxirError, match=r"jaxir\[media\]"):
        open_recording(FLAC)
