import shutil

import pytest

import jaxir
from jaxir.media.speak.phonemes import sentences

pytestmark = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")


def said(text, language="en", most=500):
    return list(sentences(text, language, most))


def test_punctuation_stays_as_piper_has_it():
    assert said('"Hi," he said. Really?! Yes: no; yes — no!') == [
        "hˈaɪ, hiː sˈɛd.",
        "ɹˈiəlɪ?",
        "jˈɛs: nˈəʊ; jˈɛs; nˈəʊ!",
    ]


def test_language_flags_are_dropped_and_marks_come_apart():
    assert said("the", "de") == ["ðˈə"]
    assert "c\u0327" in said("ich", "de")[0]


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("Dr. Smith met Mrs. Jones on Jan. 5 at 3.50 p.m. in St. Louis.", 1),
        ("J. R. Tolkien, e.g. Beowulf, and the U.S. Army, at example.com.", 1),
        ("So did I. He said no. Then (we left.) It was 1999. Done", 5),
        ("A title\r\n \r\nOne line\r\nand the next.", 2),
        ("Yes. ... !!! : No.", 2),
        ("Go on. " * 70, 70),
        ("What" + "?" * 99_000 + "x", 1),
    ],
    ids=range(7),
)
def test_sentences_end_where_a_reader_would_end_them(text, count):
    assert len(said(text)) == count


def test_a_run_on_sentence_is_cut_at_clauses_then_words_then_anywhere():
    assert said("one two, " * 4, most=22) == ["wˈɒn tˈuː, " * 2] * 2
    for text in ("many words " * 200, "ab" * 50):
        parts = said(text, most=50)
        assert len(parts) > 1
        assert max(map(len, parts)) <= 50
        assert "".join(parts).replace(" ", "") == said(text, most=10**6)[0].replace(" ", "")
    assert set(" ".join(said("words " * 100, most=50)).split()) == {"wˈɜːdz"}


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("--version", "version"),
        ("[[kpkpkpk]] [\u00ad[h@loU]]", "kpkpkpk (h@loU)"),
        ("<speak>one <audio>two", "speak one audio two"),
        ("one \x0150S two\0three\ud800", "one 50S two three"),
        ("\ufeffcafe\u0301 hy\u00adphen", "café hyphen"),
    ],
    ids=["option", "phonemes", "ssml", "controls", "invisible"],
)
def test_text_stays_text(text, plain):
    assert said(text) == said(plain)


def test_a_missing_espeak_says_how_to_install_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(jaxir.JaxirError, match="apt install espeak-ng"):
        jaxir.load_speaker()
