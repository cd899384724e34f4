import pytest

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


def test_control_tokens_give_no_text():
    assert chunks(TextStream(BPE), BPE.encode("a</s>b", special=True)) == ["a", "", "b", ""]


@pytest.mark.parametrize(("prompt", "text"), [("", "ab"), ("<s>", "ab"), ("a</s>", "ab"), ("<s>a", " ab")])
def test_the_prompt_decides_the_leading_space(prompt, text):
    stream = TextStream(PIECES, after=PIECES.encode(prompt, special=True))
    assert "".join(chunks(stream, PIECES.encode("ab"))) == text
