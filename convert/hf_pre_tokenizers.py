"""Finds the GGUF name of a byte-level pre-tokenizer in tokenizer.json.

One way to cut text has many spellings there, so they are compared by what they do to awkward text.
"""

import json
import random
from dataclasses import replace
from functools import cache
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers

from jaxir.errors import JaxirError
from jaxir.text.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from jaxir.text.word_patterns import DIGIT, NUMBER

_FRAGMENTS = [
    *"aZé'sT _/-.,!?()[]<>$+=^~|`#\"\\\t\r\n05",
    *("  ", "    ", "\n\n", "'s", "'LL", "'re", "word", "Word", "WORD", "12", "345", "6789"),
    *"\u00a0\u3000\u0301\u093e\u200c\u200d½²\u0663ǅʰяЯ东の한ก\u0915\u10d0、。“…€🦙\x00",
]
# Where a published tokenizer takes one more step, or a finer one, than its row. Its merges hide that.
_PUBLISHED = {
    "deepseek-llm": (*PRE_TOKENIZERS["deepseek-llm"].patterns, DIGIT),
    "falcon": (*PRE_TOKENIZERS["falcon"].patterns[:2], NUMBER, "[0-9]{3}"),
}
_BETTER_KNOWN = {"inkling2": "gpt-4o"}  # the name that other readers expect


def pre_tokenizer_name(stage: dict[str, Any], whole_words: bool) -> str:
    """The first name that cuts text alike, preferring one with the same `whole_words`."""
    rows: dict[PreTokenizer, str] = {}
    for name, row in PRE_TOKENIZERS.items():
        if row.byte_level and not row.rewrites:
            rows.setdefault(row, name)
    rows |= {replace(PRE_TOKENIZERS[name], patterns=patterns): name for name, patterns in _PUBLISHED.items()}
    try:
        empty = {"type": "BPE", "vocab": {}, "merges": []}
        theirs = Tokenizer.from_str(
            json.dumps({"model": empty, "pre_tokenizer": _complete(stage)})
        ).pre_tokenizer
    except Exception as error:  # the library raises nothing narrower
        raise JaxirError(f"its pre-tokenizer is malformed: {error}") from None
    for text in _probes():
        words = _cut(theirs, text)
        if not (
            rows := {row: name for row, name in rows.items() if _ours(row).pre_tokenize_str(text) == words}
        ):
            raise JaxirError(f"no known pre-tokenizer cuts text as this one does: {stage!s:.600}")
    name = rows[min(rows, key=lambda row: row.whole_words != whole_words)]
    return _BETTER_KNOWN.get(name, name)


def _cut(stage: pre_tokenizers.PreTokenizer, text: str) -> Any:
    try:
        return stage.pre_tokenize_str(text)
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # how Rust gives up on a pattern; it cannot be imported
            raise
        raise JaxirError(f"its pre-tokenizer fails on a short text: {error}") from None


def _complete(stage: dict[str, Any]) -> dict[str, Any]:
    """With the members that older files leave out."""
    if stage["type"] == "Sequence":
        return stage | {"pretokenizers": list(map(_complete, stage["pretokenizers"]))}
    return (
        {"trim_offsets": True, "add_prefix_space": False} | stage if stage["type"] == "ByteLevel" else stage
    )


@cache
def _ours(row: PreTokenizer) -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Sequence(row.byte_steps())


@cache
def _probes() -> list[str]:
    rng = random.Random(0)
    return ["".join(rng.choices(_FRAGMENTS, k=12)) for _ in range(1000)]
