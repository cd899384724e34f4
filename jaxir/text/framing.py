"""The tokens that a tokenizer puts around a whole text, such as BERT's [CLS] and [SEP]."""

from typing import NamedTuple

import numpy as np

from jaxir.errors import JaxirError
from jaxir.text.tokenizer import Tokenizer

FRAMING_KEY = "jaxir.framing_token_ids"
"""The ids, with `TEXT` in the text's place. It is written where GGUF's own keys cannot say the same."""
TEXT = -1

_BERT_SEPARATOR = 102


class Framing(NamedTuple):
    opening: list[int]
    closing: list[int]


def framing_of(tokenizer: Tokenizer) -> Framing:
    vocabulary = tokenizer._vocabulary
    if (stated := vocabulary._metadata.get(FRAMING_KEY)) is not None:
        ids = stated.tolist() if isinstance(stated, np.ndarray) else []
        if [token for token in ids if not vocabulary.has(token)] != [TEXT]:
            raise JaxirError(f"{FRAMING_KEY} must be an array of token ids, with {TEXT} once for the text")
        return Framing(ids[: ids.index(TEXT)], ids[ids.index(TEXT) + 1 :])
    if vocabulary.model == "bert":  # whatever its flags say, as in llama.cpp
        separators = vocabulary.token_id("seperator"), vocabulary.token_id("eos"), _BERT_SEPARATOR
        first, last = tokenizer.bos_id, next(filter(vocabulary.has, separators), None)
    else:
        first = tokenizer.bos_id if tokenizer.adds_bos else None
        last = vocabulary.token_id("eos") if vocabulary.flag("add_eos_token", default=False) else None
    return Framing([] if first is None else [first], [] if last is None else [last])
