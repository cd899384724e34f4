"""The fixed text of a format, described once for the grammar, the reader and the prompt."""

import re
from dataclasses import dataclass

from jaxir.schema import Syntax, choice, regex, sequence

NAME = "\0"
"""Stands for the tool's name in the strings of a layout."""


@dataclass(frozen=True)
class Either:
    """Spellings that mean the same. The first is the one that a prompt shows."""

    options: tuple["Layout", ...]


@dataclass(frozen=True)
class Run:
    """From one to `most` characters of a class, such as a call's id. A prompt shows `example`."""

    characters: str
    most: int
    example: str = ""

    @property
    def pattern(self) -> str:
        return f"{self.characters}{{1,{self.most}}}"


Layout = str | Run | Either | tuple["Layout", ...]
"""A tuple is its parts in turn. Only a string can be spelt by a control token."""


def either(*options: Layout) -> Layout:
    distinct = tuple(dict.fromkeys(options))
    return distinct[0] if len(distinct) == 1 else Either(distinct)


GAP = either("", Run("[ \n]", 4))
"""The white space that may stand between the parts of a reply."""


def named(layout: Layout, name: str) -> Layout:
    if isinstance(layout, Either):
        return Either(tuple(named(each, name) for each in layout.options))
    if isinstance(layout, tuple):
        return tuple(named(each, name) for each in layout)
    return layout.replace(NAME, name) if isinstance(layout, str) else layout


def syntax_of(layout: Layout) -> Syntax | str:
    if isinstance(layout, Either):
        return choice(*map(syntax_of, layout.options))
    if isinstance(layout, tuple):
        return sequence(*map(syntax_of, layout))
    return layout if isinstance(layout, str) else regex(layout.pattern)


def spelt(layout: Layout) -> str:
    if isinstance(layout, Either):
        return spelt(layout.options[0])
    if isinstance(layout, tuple):
        return "".join(map(spelt, layout))
    return layout if isinstance(layout, str) else layout.example


def ends(layout: Layout, text: str, at: int = 0) -> set[int]:
    """Where a layout that starts at `at` can end. A place past the text says that more text might match."""
    if at > len(text):
        return {at}
    if isinstance(layout, str):
        return {at + len(layout)} if layout.startswith(text[at : at + len(layout)]) else set()
    if isinstance(layout, Run):
        last = at + len(found[0]) if (found := re.compile(layout.pattern).match(text, at)) else at
        return set(range(at + 1, last + 1 + (last == len(text) and last - at < layout.most)))
    if isinstance(layout, Either):
        return {end for option in layout.options for end in ends(option, text, at)}
    places = {at}
    for part in layout:
        places = {end for place in places for end in ends(part, text, place)}
    return places
