"""Compares rendered texts without cutting a marker, such as `<|end|>`, or a word."""

import re
from itertools import takewhile

MARKER = re.compile(r"<[^<>\s\0-\2]{1,60}(?: [a-z_]+)?>|\[/?[A-Z][A-Z_ ]+\]")
_LEXEME = re.compile(rf"{MARKER.pattern}|\w+|.", re.DOTALL)


def lexemes(text: str) -> list[str]:
    return _LEXEME.findall(text)


def common_start(one: str, other: str) -> str:
    return "".join(_shared(lexemes(one), lexemes(other)))


def common_end(one: str, other: str) -> str:
    return "".join(_shared(lexemes(one)[::-1], lexemes(other)[::-1])[::-1])


def starts(text: str) -> list[str]:
    """Each beginning of a text that ends with a marker, shortest first."""
    return [text[: found.end()] for found in MARKER.finditer(text)]


def between(text: str, first: str, last: str) -> str | None:
    """What stands between `first` and the next `last`, if both are there."""
    inside, found, _ = text.partition(first)[2].partition(last)
    return inside if found else None


def _shared(one: list[str], other: list[str]) -> list[str]:
    return [each for each, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]
