"""A text that is far too long is refused by its start."""

import pytest

import jaxir
from jaxir.errors import ContextError
from jaxir.text import Tokenizer
from jaxir.text.lengths import long_start
from tests.support import models

LONG = "so many words " * 100_000


@pytest.fixture(scope="module")
def llm(tiny_file):
    return jaxir.load(tiny_file)


@pytest.mark.parametrize(
    "call",
    [
        lambda llm: llm.generate(LONG),
        lambda llm: llm.chat([{"role": "user", "content": LONG}]),
        lambda llm: llm.chat([{"role": "user", "content": LONG[:10_000]}] * 100),
        lambda llm: llm.score([(LONG, "a")]),
        lambda llm: llm.score([("a", LONG)]),
    ],
)
def test_little_of_it_is_tokenised(llm, call, monkeypatch):
    codec, seen = llm.tokenizer._codec, []
    monkeypatch.setattr(codec, "encode", lambda text, real=codec.encode: seen.append(text) or real(text))
    with pytest.raises(ContextError, match=f"the context holds {llm.ctx:,} tokens"):
        call(llm)
    assert 0 < sum(map(len, seen)) < 20_000


def test_too_many_ids_are_refused_unread(llm):
    with pytest.raises(ContextError, match="the prompt has 100,001 tokens"):
        llm.generate([1] * 100_000 + ["never reached"])


def test_too_many_messages_are_refused_unread(llm):
    with pytest.raises(ContextError, match="there are 100,001 messages"):
        llm.chat([{"role": "user", "content": "a"}] * 100_000 + ["never reached"])


def test_a_text_that_just_fits_is_never_refused_for_its_cuts():
    tokenizer = Tokenizer(models.byte_vocabulary())
    for text in ("<|endoftext|>" * 20_000, "é" * 40_000):
        count = len(tokenizer.encode(text, special=True))
        assert long_start(tokenizer, text, count, special=True) is None
        assert len(tokenizer.encode(long_start(tokenizer, text, count // 2, special=True))) > count // 2
