"""Everything about a model's tokens, each part built when it is first needed."""

import hashlib
import json
import warnings
from collections.abc import Mapping
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxir.errors import JaxirError, JaxirWarning
from jaxir.schema import Vocabulary
from jaxir.text.chat import ChatTemplate
from jaxir.text.state_tokens import StateTokens
from jaxir.text.tokenizer import Tokenizer
from jaxir.text.vocabulary import PREFIX, SUPPRESSED_KEY
from jaxir.text.vocabulary import Vocabulary as TokenList

REPLACED_KEY = "jaxir.replaced_conversions"


class Lexicon:
    """Part of a model's static data, so two are equal when their files describe the same tokens."""

    def __init__(self, metadata: Mapping[str, Any], size: int, path: Path | None = None) -> None:
        self.path = path
        """The file or folder that it was read from."""
        self._metadata = metadata
        self._size = size

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Lexicon) and self._identity == other._identity)

    def __hash__(self) -> int:
        return self._size

    @cached_property
    def _identity(self) -> bytes:
        keys = sorted(key for key in self._metadata if "token" in key or "chat_template" in key)
        values = [v.tobytes() if isinstance(v := self._metadata[key], np.ndarray) else v for key in keys]
        return hashlib.sha256(ascii([self._size, keys, values]).encode()).digest()

    @cached_property
    def replaced(self) -> list[tuple[dict[str, Any], bytes]]:
        """The document and the identity that each earlier conversion of the same weights had."""
        try:
            records = [json.loads(record) for record in self._metadata.get(REPLACED_KEY, ())]
            return [(dict(record["document"]), bytes.fromhex(record["lexicon"])) for record in records]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise JaxirError(f"the model's {REPLACED_KEY} is damaged") from None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._metadata)

    @cached_property
    def usable_tokenizer(self) -> Tokenizer | None:
        """A model whose tokenizer is absent or unsupported still runs on ids."""
        try:
            return self.tokenizer
        except JaxirError as error:
            if f"{PREFIX}model" in self._metadata:
                warnings.warn(f"results have no text: {error}", JaxirWarning, stacklevel=1)
            return None

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._metadata, self.tokenizer)

    @cached_property
    def state_tokens(self) -> StateTokens:
        return StateTokens(self._metadata, self.tokenizer)

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The file tells these even if its tokenizer is not supported."""
        try:
            return TokenList(self._metadata).end_ids()
        except JaxirError:
            return frozenset()

    @cached_property
    def padding_ids(self) -> list[int]:
        """The rows of the output that are not tokens."""
        try:
            vocabulary = TokenList(self._metadata)
            unused, count = vocabulary.padding_ids(), len(vocabulary.tokens)
        except JaxirError:  # the model still runs on ids
            return []
        return [*(token for token in unused if token < self._size), *range(count, self._size)]

    @cached_property
    def suppressed_ids(self) -> list[int]:
        """All that is never sampled: the padding, and the tokens that the file rules out."""
        listed = self._metadata.get(SUPPRESSED_KEY, [])
        if not isinstance(listed, list | np.ndarray) or not all(isinstance(n, Integral) for n in listed):
            raise JaxirError(f"{SUPPRESSED_KEY} must be an array of token ids")
        return [*self.padding_ids, *(int(token) for token in listed if 0 <= token < self._size)]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The tokens as grammars see them, on the device."""
        tokenizer = self.tokenizer
        texts = [tokenizer.token_bytes(token) for token in range(len(tokenizer))]
        with jax.ensure_compile_time_eval():  # the first to ask may be tracing
            return Vocabulary(texts, tokenizer._vocabulary.control_ids, self.template.end_ids, self._size)
