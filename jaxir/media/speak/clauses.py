"""Splits text into clauses where espeak-ng would, whose output does not say what ended each."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

_QUOTES_AND_BRACKETS = "(){}<>\"'`\u00ab\u00bb\u2018-\u201f\u2039\u203a\u300a\u300b"
_END = re.compile(
    rf"((?<![?!])[?!]+|\.+|[,:;\u2013\u2014\u060c\u061b\u061f\u06d4])(?=[\s{_QUOTES_AND_BRACKETS}]|\Z)"
    r"|\.{3,}|[\u2026\u00a1\u00bf\u3001\uff0c\uff1a\uff1b\u3002\uff01\uff1f\u0964]|\n\n"
)
_MARKS = {
    **dict.fromkeys(".\u06d4", (".", True)),
    **dict.fromkeys("?\u061f", ("?", True)),
    "!": ("!", True),
    **dict.fromkeys(",\u060c", (", ", False)),
    ":": (": ", False),
    **dict.fromkeys(";\u2013\u2014\u061b", ("; ", False)),
    **dict.fromkeys("\n\u3002\uff01\uff1f\u0964", ("", True)),
}
"""What Piper writes among the phonemes for each, and whether it ends the sentence. Others leave nothing."""

_ABBREVIATION = re.compile(
    r"\b(Mrs?|Ms|Messrs|Mme|Mlle|Dr|Prof|Rev|Hon|Gen|Col|Capt|Lt|Sgt|Sen|Rep|Gov|St|Mt|Sra?|Jr|vs|cf|approx"
    r"|e\.g|i\.e|z\.B|Ph\.D|[A-HJ-Z]|[A-Z]\.I)\Z"
)
_BEFORE_A_NUMBER = re.compile(
    r"\b(Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec|Nos?|Nr|[Ff]igs?|[Ee]q|[Vv]ol|[Cc]h|[Ss]ec|pp?|ca?)\Z"
)


class Clause(NamedTuple):
    text: str
    mark: str
    ends_sentence: bool


def clauses(text: str) -> Iterator[Clause]:
    text, start = _plain(text), 0
    for found in _END.finditer(text):
        end, mark = found.end(), "\u2026" if found[0].startswith("...") else found[0][0]
        if mark != "." or _is_full_stop(text[max(end - 10, 0) : end - 1], text[end : end + 2]):
            yield Clause(text[start:end], *_MARKS.get(mark, ("", False)))
            start = end
    yield Clause(text[start:], "", True)


def _is_full_stop(before: str, after: str) -> bool:
    if not (following := after.lstrip()[:1]):
        return True
    if _ABBREVIATION.search(before) or (following.isdigit() and _BEFORE_A_NUMBER.search(before)):
        return False
    return not (after[0] == " " and following.islower())


def _plain(text: str) -> str:
    """With one kind of space and of line end, and without what espeak-ng would take for a command."""
    lines = ("".join(map(_plain_character, line)) for line in unicodedata.normalize("NFC", text).splitlines())
    return re.sub(r"\n{3,}", "\n\n", "\n".join(" ".join(line.split()) for line in lines))


def _plain_character(character: str) -> str:
    category = unicodedata.category(character)
    if category in ("Cc", "Cs", "Co"):
        return " "
    if category == "Cf" and character not in "\u200c\u200d":  # the joiners are part of some spellings
        return ""
    return {"[": "(", "]": ")"}.get(character, character)
