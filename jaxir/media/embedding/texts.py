"""Checks what a caller gives, and turns each text into the ids that the model reads."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

from jaxir.checks import token_ids
from jaxir.convert.checkpoint import Metadata
from jaxir.convert.embedding_recipe import Recipe
from jaxir.errors import ContextError, JaxirError
from jaxir.text import Tokenizer
from jaxir.text.framing import Framing, framing_of
from jaxir.text.lengths import long_start
from jaxir.text.vocabulary import PREFIX, check_text

MAX_SIZE = 1_000_000
"""Of one text, in characters or ids."""

Text = str | Sequence[int]


class Tokens(NamedTuple):
    ids: list[int]
    truncated: bool


def checked_texts(texts: Any) -> list[Any]:
    """One text or several as a list, with all the checks that need no model."""
    items = texts.tolist() if hasattr(texts, "tolist") else texts
    if isinstance(items, bytes | Mapping) or not isinstance(items, Iterable):
        raise JaxirError(f"expected a text or a list of texts, not {type(texts).__name__}")
    items = [items] if isinstance(items, str) else list(items)
    if items and isinstance(items[0], Integral):
        items = [items]
    for index, item in enumerate(items):
        if isinstance(item, bytes) or not (isinstance(item, Sequence) or getattr(item, "ndim", 0) > 0):
            raise JaxirError(
                f"{_name(index, item)} must be a string or a list of ids, not {type(item).__name__}"
            )
        if len(item) > MAX_SIZE:
            unit = "characters" if isinstance(item, str) else "ids"
            raise JaxirError(
                f"{_name(index, item)} has {len(item):,} {unit}, past the limit of {MAX_SIZE:,}; split it"
            )
        if isinstance(item, str):
            check_text(item, f"text {index + 1:,}")
    return items


class Reader:
    """A model with no tokenizer still takes ids."""

    def __init__(self, metadata: Metadata, vocab: int, recipe: Recipe) -> None:
        self._metadata, self._vocab, self._recipe = metadata, vocab, recipe

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._metadata)

    @cached_property
    def framing(self) -> Framing:
        return framing_of(self.tokenizer) if PREFIX + "tokens" in self._metadata else Framing([], [])

    def read(self, index: int, text: Text, truncate: bool) -> Tokens:
        """Ids are taken as they are. A cut keeps the tokens that close a text, which pooling may read."""
        name, limit = _name(index, text), self._recipe.max_tokens
        start = long_start(self.tokenizer, text, limit) if isinstance(text, str) else None
        ids = token_ids(name, self._encode(start or text) if isinstance(text, str) else text, self._vocab)
        if not ids:
            raise JaxirError(f"{name} has no tokens, so this model has no vector for it")
        if len(ids) <= limit:
            return Tokens(ids, truncated=False)
        if not truncate:
            raise ContextError(
                f"{name} has {'over ' if start else ''}{len(ids):,} tokens, but the model takes {limit:,}; "
                "split it, or embed only its start with truncate=True (--truncate)"
            )
        closing = self.framing.closing
        closing = closing if len(closing) < limit and ids[len(ids) - len(closing) :] == closing else []
        return Tokens(ids[: limit - len(closing)] + closing, truncated=True)

    def _encode(self, text: str) -> list[int]:
        text = self._recipe.prompt + text
        ids = self.tokenizer.encode(text.lower() if self._recipe.lowercase else text)
        return [*self.framing.opening, *ids, *self.framing.closing]


def _name(index: int, text: object) -> str:
    """Texts count from 1, as the lines of a file do."""
    if not isinstance(text, str):
        return f"text {index + 1:,}"
    return f"text {index + 1:,} ({text[:30]!r}{'...' * (len(text) > 30)})"
