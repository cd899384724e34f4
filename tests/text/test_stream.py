import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxir.errors import JaxirError
from jaxir.text import TextStream, Tokenizer
from tests.text.vocabularies import byte_pairs, sentence_pieces

BPE = Tokenizer(byte_pairs(pre="qwen2"))
PIECES = Tokenizer(sentence_pieces())


def chunks(stream, ids):
    return [*map(stream.push, ids), stream.flush()]


def test_a_split_character_is_streamed_whole():
    assert chunks(TextStream(BPE), BPE.encode("é🦙")) == ["", "é", "", "", "", "🦙", ""]


def test_an_unfinished_character_is_replaced_at_the_end():
    assert chunks(TextStream(BPE), BPE.encode("é")[:1]) == ["", "\ufffd"]


def test_a_stop_string_over_two_tokens():
    stream = TextStream(BPE, ["END"])
    assert chunks(stream, BPE.encode("aENDb")) == ["a", "", "", "", ""]
    assert stream.stopped


def test_a_stop_string_inside_a_token():
    assert chunks(TextStream(BPE, ["\n"]), BPE.encode("a!\nb")) == ["a", "!", "", ""]


def test_a_false_start_is_released():
    stream = TextStream(BPE, ["END"])
    assert chunks(stream, BPE.encode("ENxEN")) == ["", "ENx", "", "EN"]
    assert not stream.stopped


def test_control_tokens_give_no_text():
    assert chunks(TextStream(BPE), BPE.encode("a</s>b", special=True)) == ["a", "", "b", ""]


@pytest.mark.parametrize(("prompt", "text"), [("", "ab"), ("<s>", "ab"), ("a</s>", "ab"), ("<s>a", " ab")])
def test_the_prompt_decides_the_leading_space(prompt, text):
    stream = TextStream(PIECES, after=PIECES.encode(prompt, special=True))
    assert "".join(chunks(stream, PIECES.encode("ab"))) == text


@pytest.mark.parametrize("tokenizer", [BPE, PIECES], ids=["gpt2", "llama"])
@settings(derandomize=True, deadline=None, max_examples=300)
@given(data=st.data(), stops=st.lists(st.text("ab é", min_size=1, max_size=3), max_size=3))
def test_streamed_text_equals_unstreamed_text(tokenizer, data, stops):
    ids = data.draw(st.lists(st.sampled_from(tokenizer.encode("ab  a é</s>b ", special=True)), max_size=20))
    stream, streamed, used = TextStream(tokenizer, stops), "", 0
    while used < len(ids) and not stream.stopped:
        streamed += stream.push(ids[used])
        used += 1
    streamed += stream.flush()
    text = tokenizer.decode(ids[:used], special=False)
    cuts = [text.index(stop) for stop in stops if stop in text]
    assert streamed == text[: min(cuts, default=len(text))]
    assert stream.stopped == bool(cuts)
    assert not any(stop in tokenizer.decode(ids[: used - 1], special=False) for stop in stops)


@pytest.mark.parametrize("stop", ["", 3, "\ud800"])
def test_bad_stop_strings(stop):
    with pytest.raises(JaxirError, match="stop string"):
        TextStream(BPE, [stop])
