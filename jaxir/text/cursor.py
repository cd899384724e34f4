"""Reads a text that is still arriving.

A reader is a generator, which yields whenever it needs more text. What it reads does not depend on the
pieces in which the text comes.
"""

import re
import sys
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeVar

from jaxir.text.layout import Layout, ends, spelt

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]


class MisreadError(Exception):
    """The text ended too soon, or is not what the reader expects."""


class Cursor:
    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.text = text
        """What has come and is not read yet."""
        self.ended = ended

    def advance(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def fill(self, count: int) -> Reading[str]:
        """The unread text, once it has `count` characters or has ended."""
        while len(self.text) < count and not self.ended:
            yield
        return self.text

    def which(self, layouts: Sequence[Layout], advance: bool = True) -> Reading[int | None]:
        """The index of the first layout with the longest match of what comes next, if any matches."""
        while True:
            found = [(end, -index) for index, each in enumerate(layouts) for end in ends(each, self.text)]
            whole = [each for each in found if each[0] <= len(self.text)]
            if self.ended or len(whole) == len(found):
                break
            yield
        if not whole:
            return None
        end, index = max(whole)
        self.advance(end * advance)
        return -index

    def sees(self, layout: Layout) -> Reading[bool]:
        return (yield from self.which([layout], advance=False)) is not None

    def skip(self, layout: Layout) -> Reading[bool]:
        return (yield from self.which([layout])) is not None

    def expect(self, layout: Layout) -> Reading[None]:
        if not (yield from self.skip(layout)):
            raise MisreadError(f"expected {spelt(layout)!r}")

    def take(self, pattern: re.Pattern[str]) -> Reading[str]:
        """A match that more text cannot lengthen."""
        while not self.ended and not ((found := pattern.match(self.text)) and found.end() < len(self.text)):
            yield
        if not (found := pattern.match(self.text)):
            raise MisreadError(f"expected {pattern.pattern}")
        return self.advance(found.end())

    def until(
        self, markers: tuple[str, ...], emit: Emit, trim: bool = False, kept: tuple[str, ...] = ()
    ) -> Reading[str | None]:
        """Pass on the text before the first marker, and give that marker, which stays unread.

        With `trim`, the white space before it is dropped, or stays unread before a marker in `kept`.
        Gives None if the text ends first.
        """
        pattern, starts, longest = _search(markers)
        while True:
            text = self.text
            tails = () if self.ended else range(max(len(text) - longest, 0), len(text))
            doubt = next((at for at in tails if text[at:] in starts), len(text))
            if (found := pattern.search(text)) and found.start() < doubt:
                before = text[: found.start()].rstrip() if trim else text[: found.start()]
                self.advance(len(before) if found[0] in kept else found.start())
                emit(before)
                return found[0]
            emit(self.advance(len(text[:doubt].rstrip()) if trim and markers and not self.ended else doubt))
            if self.ended:
                return None
            yield

    def look_for(self, marker: str, most: int | None = None) -> Reading[int]:
        """Where a marker starts, or -1 if the text or `most` characters pass without it. Nothing is read."""
        start, end = 0, sys.maxsize if most is None else most + len(marker)
        while (at := self.text.find(marker, start, end)) < 0 and not self.ended and len(self.text) < end:
            start = max(len(self.text) - len(marker), 0)
            yield
        return at


@lru_cache(maxsize=256)
def _search(markers: tuple[str, ...]) -> tuple[re.Pattern[str], frozenset[str], int]:
    """A pattern for the markers, their proper prefixes, and the length of the longest."""
    longest_first = sorted(markers, key=len, reverse=True)
    starts = frozenset(marker[:size] for marker in markers for size in range(1, len(marker)))
    return (
        re.compile("|".join(map(re.escape, longest_first)) or "(?!)"),
        starts,
        max(map(len, markers), default=0),
    )
