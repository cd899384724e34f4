"""Published chat templates, replies read without a model, and a model that writes what a test dictates."""

import json
from collections import Counter
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple
from unittest import mock

import gguf
import numpy as np

import jaxir
from jaxir.text import ChatTemplate, Tokenizer
from jaxir.text.reply_reader import ReplyReader
from tests.support import models
from tests.support.data import SHARED, shared

TEMPLATES = sorted(path.stem for path in (SHARED / "templates").glob("*.jinja"))
METADATA = models.byte_vocabulary()
TOKENIZER = Tokenizer(METADATA)
_COPIES = 40
_COPIED = [ord("\n"), *range(32, 127)]


def published(name):
    return shared(f"templates/{name}.jinja").read_text()


@cache
def template(source):
    return ChatTemplate(METADATA | {"tokenizer.chat_template": source}, TOKENIZER)


def prompt(chat, messages, **variables):
    return TOKENIZER.decode(chat.encode(messages, **variables))


def calls_in(tool_calls):
    return [[each["function"]["name"], json.loads(each["function"]["arguments"])] for each in tool_calls]


class Read(NamedTuple):
    reasoning: str
    text: str
    calls: list


def assert_deltas_add_up(deltas, tool_calls):
    assert [each.index for each in deltas] == sorted(each.index for each in deltas)
    for index, call in enumerate(tool_calls):
        own = [each for each in deltas if each.index == index]
        assert {(each.id, each.name) for each in own} == {(call["id"], call["function"]["name"])}
        assert "".join(each.arguments for each in own) == call["function"]["arguments"]


def read(form, reply):
    """What a reply holds, which must be the same whole and a character at a time."""
    results = []
    for parts in ([reply], reply):
        reader = ReplyReader(form, str)
        reasoning, text, deltas = zip(*map(reader.push, parts), reader.push("", final=True), strict=True)
        assert_deltas_add_up([each for some in deltas for each in some], reader.tool_calls)
        results.append(Read("".join(reasoning), "".join(text), calls_in(reader.tool_calls)))
    assert results[0] == results[1]
    return results[0]


class Puppet:
    """A model with many tokens for each byte. With a falling bias on those of a text, and a penalty on using
    one twice, it writes that text unless a mask forbids it."""

    def __init__(self, folder):
        keys, tensors = models.llama(layers=1, width=32)
        tokens = keys["tokenizer.ggml.tokens"]
        self._metadata = keys | {
            "llama.context_length": np.uint32(8192),
            "tokenizer.ggml.tokens": tokens + [tokens[byte] for byte in _COPIED] * _COPIES,
            "tokenizer.ggml.token_type": keys["tokenizer.ggml.token_type"] + [1] * len(_COPIED) * _COPIES,
        }
        rows = len(self._metadata["tokenizer.ggml.tokens"])
        tensors |= {
            name: np.resize(tensors[name], (rows, 32)) for name in ("token_embd.weight", "output.weight")
        }
        storages = {name: gguf.GGMLQuantizationType.Q8_0 for name, each in tensors.items() if each.ndim == 2}
        self.llm = jaxir.load(models.write(folder / "puppet.gguf", self._metadata, tensors, storages))
        self._template = cache(
            lambda source: ChatTemplate(
                self._metadata | {"tokenizer.chat_template": source}, self.llm.tokenizer
            )
        )

    @contextmanager
    def using(self, source):
        """Another template, without compiling the model again."""
        assert self.llm.can_chat
        with mock.patch.object(self.llm.model.lexicon, "template", self._template(source)):
            yield self.llm

    def tokens(self, text):
        used, tokens = Counter(), []
        for byte in text.encode():
            tokens.append(models.VOCAB + used[byte] * len(_COPIED) + _COPIED.index(byte))
            used[byte] += 1
        return [*tokens, models.END]

    def chat(self, source, messages, writes, **keywords):
        """`llm.chat`, checked to be the same when streamed. Gives the result and the chunks."""
        tokens = self.tokens(writes)
        bias = {token: 50.0 * (len(tokens) - n) for n, token in enumerate(tokens)}
        keywords = {"logit_bias": bias, "presence_penalty": 1e5, "max_tokens": len(tokens) + 40} | keywords
        with self.using(source) as llm:
            out, chunks = llm.chat(messages, **keywords), list(llm.chat(messages, stream=True, **keywords))
        assert jaxir.Completion.of(chunks) == out
        assert not any(chunk.tool_calls for chunk in chunks[:-1])
        assert_deltas_add_up([each for chunk in chunks for each in chunk.call_deltas], out.tool_calls)
        return out, chunks
