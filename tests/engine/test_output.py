"""From tokens to text and stops, with no model."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxir.engine.options import Options
from jaxir.engine.output import Output
from jaxir.text import TextStream, Tokenizer
from tests.text.vocabularies import byte_pairs, sentence_pieces

BPE = Tokenizer(byte_pairs(pre="qwen2"))
PIECES = Tokenizer(sentence_pieces())


def stream(tokenizer, ids, **keywords):
    """The text after each token that is taken and at the end, and the reason for that."""
    model = SimpleNamespace(plan=SimpleNamespace(vocab=len(tokenizer)))
    output, pieces = Output(Options.parse(keywords, model), (), TextStream(tokenizer)), []
    for token in ids:
        output.push([token])
        pieces.append(output.chunk([token], None).text)
        if output.stopped:
            break
    last = output.chunk([], None, "length")
    return [*pieces, last.text], last.finish_reason


@pytest.mark.parametrize(
    ("text", "stop", "pieces", "reason"),
    [
        ("aENDb", "END", ["a", "", "", ""], "stop"),
        ("a!\nb", "\n", ["a", "!", ""], "stop"),
        ("ENxEN", "END", ["", "ENx", "", "EN"], "length"),
    ],
    ids=["over two tokens", "inside a token", "a false start"],
)
def test_a_stop_string(text, stop, pieces, reason):
    assert stream(BPE, BPE.encode(text), stop=stop) == (pieces, reason)


@pytest.mark.parametrize("tokenizer", [BPE, PIECES], ids=["gpt2", "llama"])
@settings(max_examples=300)
@given(data=st.data(), stops=st.lists(st.text("ab é", min_size=1, max_size=3), max_size=3))
def test_streamed_text_equals_unstreamed_text(tokenizer, data, stops):
    ids = data.draw(st.lists(st.sampled_from(tokenizer.encode("ab  a é</s>b ", special=True)), max_size=20))
    pieces, reason = stream(tokenizer, ids, stop=stops)
    used = len(pieces) - 1
    text = tokenizer.decode(ids[:used], special=False)
    cuts = [text.index(stop) for stop in stops if stop in text]
    assert "".join(pieces) == text[: min(cuts, default=len(text))]
    assert (reason == "stop") == bool(cuts)
    assert not any(stop in tokenizer.decode(ids[: used - 1], special=False) for stop in stops)
