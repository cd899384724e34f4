"""Real vocabularies from the public test data, and tiny ones that need no file."""

from functools import cache

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from jaxir.convert.gguf_reader import read_gguf
from jaxir.text import Tokenizer
from tests.support.data import shared

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
SPECIALS = ["<unk>", "<|endoftext|>", "<|user|>", "<|assistant|>"]


@cache
def real_metadata(name):
    return read_gguf(shared(f"tokenizers/{name}.gguf")).metadata


@cache
def real(name):
    return Tokenizer(real_metadata(name))


def ggml(**keys):
    return {f"tokenizer.ggml.{name}": value for name, value in keys.items()}


def byte_pairs(extra=None, merges=("E N", "! Ċ"), **keys):
    """Metadata whose tokens are <s>, </s>, the `extra` ones by kind, every byte, and the merges' results."""
    ordinary = sorted(ByteLevel.alphabet()) + [merge.replace(" ", "") for merge in merges]
    kinds = {"<s>": CONTROL, "</s>": CONTROL, **(extra or {}), **dict.fromkeys(ordinary, NORMAL)}
    types = np.array(list(kinds.values()), np.int32)
    usual = {"model": "gpt2", "pre": "gpt-2", "bos_token_id": np.uint32(0), "eos_token_id": np.uint32(1)}
    return ggml(tokens=list(kinds), token_type=types, merges=list(merges), **usual | keys)


def sentence_pieces(**keys):
    pieces = ["▁", "a", "b", "ab", "▁a", "▁ab", "▁▁", "b▁"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    types = np.array([UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * len(pieces), np.int32)
    scores = -np.arange(len(tokens), dtype=np.float32)
    return ggml(model="llama", tokens=tokens, token_type=types, scores=scores, **keys)


def character_pairs(**keys):
    roles = {"bos_token_id": np.uint32(1), "eos_token_id": np.uint32(2)}
    return sentence_pieces(**roles, **keys) | ggml(model="gemma4", merges=["▁ a", "a b", "▁ ▁"])


def longest_match():
    pieces = [bytes([byte]) for byte in range(256)] + [b"\\n", b"\n\n", "é".encode(), b"ab", b"aba", b"ababa"]
    tokens = ["<s>", *(repr(piece)[2:-1] for piece in pieces)]
    return ggml(model="rwkv", tokens=tokens, bos_token_id=np.uint32(0), eos_token_id=np.uint32(0))


def id_pairs(merges=(), controls=()):
    """A "bpe" vocabulary, from merges given as pairs of earlier tokens' bytes."""
    tokens = [special.encode() for special in SPECIALS] + [bytes([byte]) for byte in range(256)]
    lines = []
    for left, right in merges:
        lines.append(f"{tokens.index(left)} {tokens.index(right)}")
        tokens.append(left + right)
    strings = [token.decode(errors="surrogateescape") for token in tokens] + list(controls)
    types = {"token_type": [NORMAL] * len(tokens) + [CONTROL] * len(controls)} if controls else {}
    return ggml(model="bpe", tokens=strings, merges=lines, **types)


def spell(tokenizer, ids):
    return [tokenizer.token_bytes(token).decode(errors="replace") for token in ids]
