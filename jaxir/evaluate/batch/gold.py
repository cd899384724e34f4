"""Grades answers against a column of right ones."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from jaxir.checks import shown
from jaxir.errors import JaxirError
from jaxir.evaluate.batch.rows import DECODER, Numeral, Row, Struct
from jaxir.evaluate.batch.tables import spelled
from jaxir.evaluate.batch.templates import as_choices

_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
_WHOLE = re.compile(r"(\d{1,9})(\.0*)?")
_LETTER = re.compile(r"([A-Za-z])[.)]?|\(([A-Za-z])\)")
_NOT_JSON = object()

INDEX, NUMBER, LETTER, TEXT = "index from 0", "number from 1", "letter", "text"
_READINGS = {"numbers": (INDEX, TEXT, NUMBER), "digits": (TEXT, INDEX, NUMBER), "words": (TEXT, LETTER)}
"""How each kind of gold may name a choice. Of readings that fit as many rows, the earlier wins."""


@dataclass(frozen=True)
class Gold:
    column: str
    fits: Counter[tuple[str, str]] = field(default_factory=Counter)
    """For each kind of gold and each reading, the rows in which that names a choice."""

    def of(self, row: Row) -> Any:
        """None if the row has no gold."""
        value = row.cells.get(self.column)
        is_empty = value == "" and bool(row.headings or choices_of(row))
        return None if is_empty else value

    def learn(self, rows: Iterable[Row]) -> None:
        """One row cannot show whether 1 is the first choice, the second, or the text "1". A column can."""
        for row in rows:
            if choices := choices_of(row):
                for gold in _listed(self.of(row)):
                    kind = _kind(gold, row)
                    self.fits.update((kind, each) for each in _READINGS[kind] if _named(gold, choices, each))

    def readings(self, kind: str) -> list[str]:
        """In the order in which they are tried. A column counts from 0 or from 1, never both."""
        ranked = sorted(_READINGS[kind], key=lambda reading: -self.fits[kind, reading])
        worse = [each for each in ranked if each in (INDEX, NUMBER)][1:]
        return [each for each in ranked if each not in worse]

    @property
    def preferred(self) -> dict[str, str]:
        """The first reading of each kind."""
        return {kind: self.readings(kind)[0] for kind in _READINGS}

    def choices(self, row: Row, choices: Sequence[Any]) -> set[int] | None:
        """The indices of the right choices, or None if the row has no gold."""
        if not (golds := _listed(self.of(row))):
            return None
        right: set[int] = set()
        for gold in golds:
            readings = self.readings(_kind(gold, row))
            if not (named := next(filter(None, (_named(gold, choices, each) for each in readings)), None)):
                raise JaxirError(
                    f"its gold {shown(gold)} is not the {' or '.join(readings)} of any of its "
                    f"{len(choices)} choices"
                )
            right |= {index for index, each in enumerate(choices) if each in [choices[n] for n in named]}
        return right

    def grade(self, row: Row, replies: Sequence[str], as_json: bool) -> bool | list[bool] | None:
        """Whether the reply is right, or with several whether each is. `as_json` is for a schema's."""
        if (gold := self.of(row)) is None:
            return None
        marks = [self._chosen(row, reply.strip(), as_json) for reply in replies]
        same = _same_value if as_json else _same_text
        golds = [gold, spelled(gold)] if row.form == "csv" else [gold]  # whose cells have no types
        found = [
            any(same(each, reply.strip()) for each in golds) if mark is None else mark
            for mark, reply in zip(marks, replies, strict=True)
        ]
        return found if len(found) > 1 else found[0]

    def _chosen(self, row: Row, reply: str, as_json: bool) -> bool | None:
        """Whether a reply is the letter or the text of a right choice. None if it or the gold names none."""
        if not (choices := choices_of(row)):
            return None
        said = value if as_json and isinstance(value := _parsed(reply), str) else reply
        by_text = self.readings(_kind(self.of(row), row))[0] == TEXT
        for reading in (TEXT, LETTER) if by_text else (LETTER, TEXT):
            with suppress(JaxirError):
                if (named := _named(said, choices, reading)) and (right := self.choices(row, choices)):
                    return named[0] in right
        return None


def choices_of(row: Row) -> list[Any]:
    """Those that are scored, or else those that are only data."""
    choices = as_choices(row.fields.get("choices") or row.data.get("choices"))
    return choices if isinstance(choices, list) else []


def _listed(gold: Any) -> list[Any]:
    return [each for each in (gold if isinstance(gold, list) else [gold]) if each is not None]


def _kind(gold: Any, row: Row) -> str:
    if _whole(gold) is None:
        return "words"
    return "digits" if type(gold) is str and row.form != "csv" else "numbers"


def _whole(gold: Any) -> int | None:
    """Data frames write 1 as 1.0 in a column with gaps."""
    return int(match[1]) if (match := _WHOLE.fullmatch(str(gold).strip())) else None


def _named(gold: Any, choices: Sequence[Any], reading: str) -> list[int]:
    """The indices of the choices that a gold names, under one reading."""
    if reading == TEXT:
        truth = value if isinstance(value := spelled(gold), bool) else gold
        texts = {index: each.strip() for index, each in enumerate(choices) if isinstance(each, str)}
        same = [index for index, text in texts.items() if _same_text(gold, text)]
        return same or [index for index, text in texts.items() if _same_text(truth, text)]
    if reading == LETTER:
        match = _LETTER.fullmatch(str(gold).strip())
        index = ord((match[1] or match[2]).upper()) - ord("A") if match else -1
    else:
        index = (_whole(gold) or 0) - (reading == NUMBER)
    return [index] if 0 <= index < len(choices) else []


def _same_text(gold: Any, reply: str) -> bool:
    """A gold that is not text may be spelled in any way. A list holds answers that are all right."""
    if type(gold) is str:
        return gold.strip() == reply
    if isinstance(gold, bool):
        return _TRUTHS.get(reply.lower()) is gold
    if isinstance(gold, list) and any(_same_text(each, reply) for each in _listed(gold)):
        return True
    return _equal(gold, _parsed(reply))


def _same_value(gold: Any, reply: str) -> bool:
    """A gold that is text may hold JSON. A reply to a pattern or to a list of choices is plain text."""
    if (value := _parsed(reply)) is _NOT_JSON:
        return _same_text(gold, reply)
    if _equal(gold, value):
        return True
    if type(gold) is not str:
        return False
    return _equal(_parsed(gold.strip()), value) or _equal(spelled(gold), value)


def _parsed(text: str) -> Any:
    try:
        return DECODER.decode(text)
    except (ValueError, RecursionError):
        return _NOT_JSON


def _equal(gold: Any, value: Any) -> bool:
    """As JSON values: 1 is 1.0 but not true, and the order of keys does not count."""
    if isinstance(gold, dict) and isinstance(value, dict):
        gaps = {name for name, each in gold.items() if each is None} if isinstance(gold, Struct) else set()
        has_all = gold.keys() - gaps <= value.keys() <= gold.keys()
        return has_all and all(_equal(gold[name], each) for name, each in value.items())
    if isinstance(gold, list) and isinstance(value, list):
        return len(gold) == len(value) and all(map(_equal, gold, value))
    if isinstance(gold, Numeral) and not isinstance(value, str):
        gold = json.loads(gold)
    return isinstance(gold, bool) == isinstance(value, bool) and gold == value
