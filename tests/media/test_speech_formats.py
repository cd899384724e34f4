import io

import av
import numpy as np
import pytest

import jaxir


def tone(rate=22050, seconds=4):
    return jaxir.Speech(
        np.sin(np.arange(rate * seconds) * 2 * np.pi * 440 / rate).astype(np.float32) / 2, rate
    )


def decoded(data):
    with av.open(io.BytesIO(data)) as file:
        stream, resampler = file.streams.audio[0], av.AudioResampler("flt")
        parts = [each.to_ndarray()[0] for frame in file.decode(stream) for each in resampler.resample(frame)]
        return stream.codec_context.codec.canonical_name, np.concatenate(parts), stream.codec_context.rate


def check_tone(samples, rate):
    assert len(samples) / rate == pytest.approx(4, abs=0.15)
    assert np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples) == pytest.approx(440, abs=1)
    assert samples.std() == pytest.approx(tone().samples.std(), rel=0.1)


@pytest.mark.parametrize("rate", [16000, 22050, 23000])
@pytest.mark.parametrize("format", ["wav", "mp3", "flac", "opus", "aac"])
def test_each_format_holds_the_sound(format, rate):
    codec, samples, stored_rate = decoded(tone(rate).encode(format))
    assert codec == {"wav": "pcm_s16le"}.get(format, format)
    check_tone(samples, stored_rate)
    if format in ("wav", "flac"):
        np.testing.assert_allclose(samples, tone(rate).samples, atol=2**-15)


def test_pcm_is_bare_samples_at_24_khz():
    samples = np.frombuffer(tone().encode("pcm"), "<i2") / 2**15
    np.testing.assert_allclose(samples[50:-50], tone(24000).samples[50:-50], atol=1e-3)


def test_save_goes_by_the_suffix_and_a_refusal_leaves_the_file(tmp_path):
    tone().save(tmp_path / "new" / "a.OPUS")
    assert (tmp_path / "new" / "a.OPUS").read_bytes() == tone().encode("opus")
    (tmp_path / "notes.txt").write_text("kept")
    with pytest.raises(jaxir.JaxirError, match=r"must end with one of \.wav, \.mp3"):
        tone().save(tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "kept"
    with pytest.raises(jaxir.JaxirError, match="must be one of wav, mp3"):
        tone().encode("midi")
