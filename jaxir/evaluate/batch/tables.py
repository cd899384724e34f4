"""Rows as CSV, the way that spreadsheets save it."""

import ast
import csv
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, TextIO

from jaxir.engine.options import NUMBERS
from jaxir.errors import JaxirError
from jaxir.evaluate.batch.rows import DECODER, MAX_CHARACTERS, SETTINGS, SUBJECTS, Json

KNOWN = {"id", *SUBJECTS, *SETTINGS}
_TEXT = {"id", "prompt", "context", "continuation", "adapter"}
_TEXT_OR_JSON = {"stop": list, "tool_choice": dict}
_FRACTIONS = {name for name, number in NUMBERS.items() if not number.whole}
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+")
_GROUPED = re.compile(r"\d+\.\d{3}")  # "2.000" may be two, or two thousand
_QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")
_TEXTS = re.compile(rf"\[(?:\s*+(?:{_QUOTED.pattern}),?)++\s*\]")  # NumPy prints no commas
_NO_DELIMITER = "\x1f"  # in a lone column, a comma is only a comma


class Header(NamedTuple):
    names: list[str]
    """Those of the fields."""
    headings: list[str]
    delimiter: str
    spaced: bool
    """Whether a space follows each delimiter, and so is no part of the cell."""
    data: Collection[str]
    """The headings of the columns that stay text, whatever they are called."""


def read_header(line: str, file_name: str, data: Collection[str], subjects: Collection[str]) -> Header | None:
    """The line as a header, if it names a column that a row needs. Titles above a header do not."""
    fitting = (
        header
        for header in _as_headers(line, data)
        if any(field_name(each).lower() in subjects for each in header.headings)
    )
    if header := max(fitting, key=lambda each: len(each.names), default=None):
        check_distinct(list(filter(None, header.names)), file_name)
    return header


def likely_headings(lines: Iterable[str]) -> list[str]:
    """The cells of the first line that has the most, under any delimiter. A title fills only one."""
    found = (each.headings for line in lines for each in _as_headers(line, ()))
    return list(filter(None, max(found, key=lambda each: (len(each), any(each[1:])), default=[])))


def _as_headers(line: str, data: Collection[str]) -> Iterator[Header]:
    for delimiter in (_NO_DELIMITER, ",", ";", "\t", "|"):
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            headings = list(map(_heading, cells))
            names = [each if each in data else field_name(each) for each in headings]
            yield Header(names, headings, delimiter, line.count(f"{delimiter} ") == len(names) - 1 > 0, data)


def check_distinct(names: list[str], file_name: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise JaxirError(f"{file_name} has two columns named {name!r}")


def read_table(file: TextIO, header: Header, lines_above: int) -> Iterator[tuple[int, Json | str]]:
    for line, cells in _records(islice(file, lines_above + 1, None), header, lines_above + 2):
        if isinstance(cells, str):
            yield line, cells
        elif "".join(cells).strip() and not _repeats(header, cells):
            yield line, _fields(header, cells)


def _records(lines: Iterator[str], header: Header, line: int) -> Iterator[tuple[int, list[str] | str]]:
    """A quote that never closes spoils its own line only: those that it swallowed are read again."""
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while text := again.popleft() if again else next(lines, ""):
            taken.append(text)
            yield text

    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    while True:
        reader = csv.reader(feed(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield line, f"it is not valid CSV ({error}); quote the whole cell, and double each quote in it"
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
        line += len(taken)
        taken.clear()


def _repeats(header: Header, cells: list[str]) -> bool:
    """Joined files have a header each."""
    return len(cells) == len(header.names) > 1 and [*map(field_name, cells)] == [
        *map(field_name, header.headings)
    ]


def _heading(cell: str) -> str:
    return cell.lstrip("\ufeff").strip()


def field_name(cell: str) -> str:
    """A heading that means something to a job may be in any case, with spaces or hyphens."""
    heading = _heading(cell)
    return known if (known := re.sub(r"[ -]", "_", heading.lower())) in KNOWN else heading


def _fields(header: Header, cells: list[str]) -> Json | str:
    names = header.names
    if "".join(cells[len(names) :]).strip():
        return f"it has {len(cells)} cells under {len(names)} columns; quote a cell that holds the delimiter"
    fields: Json = {}
    for index, (name, cell) in enumerate(zip(names, cells + [""] * len(names), strict=False), 1):
        if name not in KNOWN or name in header.data:
            if name or cell:
                fields[name or f"column_{index}"] = cell
        elif cell if name in _TEXT or name in _TEXT_OR_JSON else cell.strip():
            fields[name] = cell_value(name, cell)
    if "context" in names and fields.keys().isdisjoint(("prompt", "messages")):
        fields.setdefault("context", "")
    return fields


def cell_value(name: str, cell: str) -> Any:
    """A cell that is not what its column needs stays text, for the check of that field to refuse."""
    if name in _TEXT:
        return cell
    text = cell.strip()
    if name in _FRACTIONS and _FRACTION.fullmatch(text):
        return float(text.replace(",", "."))
    if _GROUPED.fullmatch(text):
        return cell
    with suppress(ValueError, RecursionError):
        value = DECODER.decode(text.lower() if text.lower() in ("true", "false") else text)
        if isinstance(value, _TEXT_OR_JSON.get(name, object)):
            return value
    return cell


def spelled(cell: Any) -> Any:
    """The value that a text spells, as JSON or as pandas saves a list of texts. Any other cell as it is."""
    if not isinstance(cell, str):
        return cell
    if isinstance(value := cell_value("", cell), str) and _TEXTS.fullmatch(cell.strip()):
        with suppress(SyntaxError, ValueError):
            return list(map(ast.literal_eval, _QUOTED.findall(cell)))
    return cell if value is None or isinstance(value, str) else value
