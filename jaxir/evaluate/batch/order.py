"""Runs rows that begin alike together, so that what they share is computed once while it is cached."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from jaxir.engine.cache.prefixes import shared_length
from jaxir.evaluate.batch.rows import Row

WINDOW_ROWS, WINDOW_CHARACTERS = 4_096, 2**26
_WORTH_MOVING = 64  # characters that rows share, beyond what they share with the rows around them


def by_prefix(rows: Iterable[Row]) -> Iterator[Row]:
    """The rows, reordered within windows. It depends on their text alone, so all hosts agree on it."""
    for window in _windows(rows):
        yield from map(window.__getitem__, grouped([_opening(row) for row in window]))


def grouped(texts: Sequence[str]) -> list[int]:
    """The texts' indices, with those that share a long prefix together, and otherwise in their own order.

    In sorted order each group is a span. A span is cut where neighbours share little more than all of it
    does, and the parts follow each other by their earliest text.
    """
    ranked = sorted(range(len(texts)), key=texts.__getitem__)
    shared = [shared_length(texts[a], texts[b]) for a, b in pairwise(ranked)]
    order, spans = [], [(0, len(texts))]
    while spans:
        start, stop = spans.pop()
        if stop - start < 2:
            order += ranked[start:stop]
            continue
        enough = min(shared[start : stop - 1]) + _WORTH_MOVING
        cuts = [at for at in range(start + 1, stop) if shared[at - 1] < enough]
        spans += sorted(pairwise([start, *cuts, stop]), key=lambda span: -min(ranked[span[0] : span[1]]))
    return order


def _windows(rows: Iterable[Row]) -> Iterator[list[Row]]:
    window, size = list[Row](), 0
    for row in rows:
        window.append(row)
        size += len(row.canonical())
        if len(window) == WINDOW_ROWS or size > WINDOW_CHARACTERS:
            yield window
            window, size = [], 0
    yield window


def _opening(row: Row) -> str:
    """A text that two rows have in common about as far as the model's input."""
    fields = body if row.is_openai and isinstance(body := row.fields["body"], dict) else row.fields
    scope = [
        fields.get(name) for name in ("adapter", "model" if row.is_openai else "image", "template", "tools")
    ]
    messages = fields.get("messages")
    turns = [each for each in messages if isinstance(each, dict)] if isinstance(messages, list) else []
    parts = [*scope, *(each.get(key) for each in turns for key in ("role", "content"))]
    return "\n".join(_text(each) for each in (*parts, fields.get("prompt"), fields.get("context")) if each)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)
