"""Reads a regular expression in Python's syntax or ECMAScript's, and its classes of characters.

The two differ on digits, words, spaces and line ends. A text must match in both, so a class holds what both
put in it; or, where `negative` says that a match counts against the text, what either does.
"""

import re
import sys
import warnings
from collections.abc import Callable
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

from jaxir.schema.limits import UnenforceableError, spend

Ranges = list[tuple[int, int]]

_parser = import_module("re._parser")
ENDLESS = _parser.MAXREPEAT
CLASSES = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
"""The operations that read one character."""

_LINE_ENDS = [(10, 10), (13, 13), (0x2028, 0x2029)]
_SPACES = "\xa0\u1680\u2028\u2029\u202f\u205f\u3000"
_ASCII = {
    "DIGIT": [(48, 57)],
    "WORD": [(48, 57), (65, 90), (95, 95), (97, 122)],
    "SPACE": [(9, 13), (32, 32)],
}
_NARROWEST = _ASCII | {"SPACE": [*_ASCII["SPACE"], (0x2000, 0x200A), *((ord(s), ord(s)) for s in _SPACES)]}
_WIDEST = {"DIGIT": r"\d+", "WORD": r"\w+", "SPACE": r"[\s\ufeff]+"}
_PIECE = re.compile(
    r"\\[pP](\{[\w=^&. -]{1,64}\}|[A-Z])|\\u\{[0-9a-fA-F]{1,8}\}|\\c[a-zA-Z]|\\k<\w{1,64}>|\\.|\(\?<(?=\w)|.",
    re.DOTALL,
)
_CLASS_ESCAPE = re.compile(r"\\[dDsSwWpP]")


def parse(pattern: str, flags: int = 0) -> Any:
    """The tree that Python's own parser makes."""
    spend(4 * len(pattern))
    try:
        with warnings.catch_warnings(action="ignore"):
            return _parser.parse(_as_python(pattern), flags)
    except (re.error, OverflowError, ValueError) as error:
        raise UnenforceableError(f"cannot read the regular expression {pattern!r:.200}: {error}") from None


def _as_python(pattern: str) -> str:
    pieces = [found[0] for found in _PIECE.finditer(pattern)]
    written: list[str] = []
    opened = None
    for index, piece in enumerate(pieces):
        inside, text = opened is not None, piece
        if piece == "[" and not inside:
            opened = index
        elif piece == "]" and opened is not None:
            start = pieces[opened + 1 : min(index, opened + 3)]
            if start == ["^"] and "]" not in pieces[index + 1 : index + 2]:
                written[-1], opened = r"\s\S", None  # ECMAScript's [^]
            elif start not in ([], ["^"]):
                opened = None
        elif piece == "-" and inside and any(map(_CLASS_ESCAPE.match, pieces[index - 1 : index + 2])):
            text = r"\-"
        elif piece[:2] in (r"\p", r"\P") and piece[2:]:
            spend(10 * len(ranges := _property(piece)))
            text = _members(ranges) if inside else f"[{_members(ranges)}]"
        elif piece.startswith(r"\u{"):
            text = rf"\U{piece[3:-1]:0>8}"
        elif piece.startswith(r"\c") and piece[2:]:
            text = rf"\x{ord(piece[2]) % 32:02x}"
        elif piece.startswith(r"\k<"):
            text = f"(?P={piece[3:-1]})"
        elif not inside:
            text = {"(?<": "(?P<", r"\z": r"\Z"}.get(piece, piece)
        written.append(text)
    return "".join(written)


def _members(ranges: Ranges) -> str:
    return "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in ranges)


def _property(escape: str) -> Ranges:
    spend(20_000)
    return _scan_property(escape)


@lru_cache(256)
def _scan_property(escape: str) -> Ranges:
    import regex

    try:
        return [
            (found.start(), found.end() - 1) for found in regex.finditer(f"{escape}+", _every_character())
        ]
    except regex.error:
        raise ValueError(f"{escape} is not a property of Unicode") from None


@cache
def _every_character() -> str:
    return "".join(map(chr, range(sys.maxunicode + 1)))


def look_around(anchor: str, flags: int, negative: bool) -> Any:
    """The tree that an anchor stands for. None for the start of the text."""
    lines = flags & re.MULTILINE
    source = {
        "AT_BEGINNING": r"(?<![^\n])" if lines else None,
        "AT_BEGINNING_STRING": None,
        "AT_END": r"(?![^\n])" if lines else r"(?=\n?\Z)" if negative else r"\Z",
        "AT_END_STRING": "(?!(?s:.))",
        "AT_BOUNDARY": r"(?<=\w)(?!\w)|(?<!\w)(?=\w)",
        "AT_NON_BOUNDARY": r"(?<=\w)(?=\w)|(?<!\w)(?!\w)",
    }[anchor]
    return source and _snippet(source)


@cache
def _snippet(source: str) -> Any:
    return _parser.parse(f"(?-i:{source})")


def characters(name: str, argument: Any, flags: int, negative: bool) -> Ranges:
    """What one of `CLASSES` reads."""
    if name == "ANY":
        return others([] if flags & re.DOTALL else _LINE_ENDS[: 1 if negative else None])
    if name != "IN":
        outside = others(_folded([(argument, argument)], flags))
        return outside if name == "NOT_LITERAL" else others(outside)
    negated = argument[0][0].name == "NEGATE"
    members = [(kind.name, value) for kind, value in argument[negated:]]
    listed = _folded([(v, v) if kind == "LITERAL" else v for kind, v in members if kind != "CATEGORY"], flags)
    categories = [value.name for kind, value in members if kind == "CATEGORY"]
    dialects: list[Callable[[str], Ranges]] = [_NARROWEST.__getitem__, _widest]
    collected = []
    for dialect in [_ASCII.__getitem__] if flags & re.ASCII or not categories else dialects:
        ranges = listed.copy()
        for category in categories:
            spans = dialect(category.rpartition("_")[2])
            ranges += others(spans) if "NOT" in category else spans
        collected += ranges if negated != negative else others(ranges)
    return others(others(collected)) if negative else others(collected)


@cache
def _widest(category: str) -> Ranges:
    assigned = "".join(map(chr, range(0x40000)))  # the planes above hold no letter, digit or space
    return [(found.start(), found.end() - 1) for found in re.finditer(_WIDEST[category], assigned)]


def _folded(ranges: Ranges, flags: int) -> Ranges:
    """With the other cases of its letters, if the flags ask for them."""
    if not (flags & re.IGNORECASE and ranges):
        return ranges
    spend(200 + 10 * len(ranges) + sum(min(high, 0xFFFF) - min(low, 0xFFFF) for low, high in ranges) // 4)
    found = re.findall(f"[{_members(ranges)}]", _cased(), flags & (re.IGNORECASE | re.ASCII))
    return ranges + [(ord(letter), ord(letter)) for letter in found]


@cache
def _cased() -> str:
    return "".join(c for c in map(chr, range(0x20000)) if c.lower() != c or c.upper() != c)


def others(ranges: Ranges) -> Ranges:
    """The characters outside these ranges."""
    spend(1 + len(ranges) // 2)
    gaps, free = [], 0
    for low, high in sorted([*ranges, (0xD800, 0xDFFF), (0x110000, 0x110000)]):
        if low > free:
            gaps.append((free, low - 1))
        free = max(free, high + 1)
    return gaps
