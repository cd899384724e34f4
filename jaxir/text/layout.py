"""The fixed text of a format, described once for the grammar, the parser and the prompt."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache

from jaxir.schema import Syntax, choice, regex, sequence


@dataclass(frozen=True)
class Either:
    """Spellings that mean the same. The first is the one that a prompt shows."""

    options: tuple["Layout", ...]


Layout = str | re.Pattern[str] | Either | tuple["Layout", ...]
"""A tuple is its parts in turn. Only a string can be spelt by a control token."""


def either(*options: Layout) -> Either:
    return Either(options)


def syntax_of(layout: Layout) -> Syntax | str:
    if isinstance(layout, Either):
        return choice(*map(syntax_of, layout.options))
    if isinstance(layout, tuple):
        return sequence(*map(syntax_of, layout))
    return layout if isinstance(layout, str) else regex(layout)


def spelt(layout: Layout) -> str:
    if isinstance(layout, Either):
        return spelt(layout.options[0])
    if isinstance(layout, tuple):
        return "".join(map(spelt, layout))
    return layout if isinstance(layout, str) else ""


@lru_cache(maxsize=1024)
def _pattern_of(layout: Layout) -> re.Pattern[str]:
    if isinstance(layout, Either):
        return re.compile(f"(?:{'|'.join(_pattern_of(each).pattern for each in layout.options)})")
    if isinstance(layout, tuple):
        return re.compile("".join(_pattern_of(each).pattern for each in layout))
    return re.compile(re.escape(layout)) if isinstance(layout, str) else layout


class Cursor:
    """Reads a text from its start, and raises `ValueError` where it ends too soon."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def skip(self, expected: Layout) -> bool:
        if found := _pattern_of(expected).match(self._text, self._at):
            self._at = found.end()
        return bool(found)

    def take(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (found := pattern.match(self._text, self._at)):
            raise ValueError(f"expected {pattern.pattern}")
        self._at = found.end()
        return found

    def up_to(self, marker: Layout) -> str:
        if not (found := _pattern_of(marker).search(self._text, self._at)):
            raise ValueError(f"expected {spelt(marker)}")
        start, self._at = self._at, found.end()
        return self._text[start : found.start()]

    def json(self) -> str:
        start, (_, self._at) = self._at, json.JSONDecoder().raw_decode(self._text, self._at)
        return self._text[start : self._at]
