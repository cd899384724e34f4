"""Streams the rows of a file, and tells its format from its content."""

import difflib
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from jaxir.errors import JaxirError
from jaxir.evaluate.batch import json_rows, tables
from jaxir.evaluate.batch.rows import SUBJECTS, Form, Json, Row
from jaxir.extras import from_extra
from jaxir.files import MAX_DEPTH, open_text, too_deep

Entries = Iterator[tuple[int, Json | str]]
Needs = Sequence[tuple[str, str]]
"""Pairs of an option and a column that it names."""

_PARQUET = re.compile(rb"PAR1[\x00-\x08\x0e-\x1f]")  # where a header such as PAR1,PAR2 has text
_HEAD_CHARACTERS, _HEAD_LINES = 2**20, 100
_LISTED_NAMES = 20
_OBJECT = re.compile(r"\s*\{")
_SPREAD_OUT = re.compile(r"\s*(\[\s*[{\]]|[\[{]\s*$)")
_UNDECODED = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Rows:
    """Each iteration reads the file again, so that memory does not grow with it."""

    path: Path
    name: str
    data: frozenset[str] = frozenset()
    """The fields that are only to be copied."""
    subjects: tuple[str, ...] = SUBJECTS
    needs: Needs = ()
    """A table's header has one of these columns, or one of the `subjects`."""

    def __iter__(self) -> Iterator[Row]:
        if starts_as_parquet(self.path):
            from_extra("pyarrow", "parquet")
            from jaxir.evaluate.batch.parquet_rows import read_parquet

            records, headings = read_parquet(self.path, self.name, self.data)
            yield from self._rows(enumerate(records, 1), headings, "parquet")
            return
        with open_text(self.path, self.name, "surrogateescape") as file:  # a bad byte spoils one row
            entries, headings = self._entries(file)
            yield from self._rows(entries, headings, "csv" if headings else "json")

    def _rows(self, entries: Entries, headings: dict[str, str], form: Form) -> Iterator[Row]:
        for number, (line, read) in enumerate(entries, 1):
            if isinstance(read, str):
                yield Row(number, line, problem=read)
            elif too_deep(read):
                yield Row(number, line, problem=f"it is nested more than {MAX_DEPTH} deep", form=form)
            else:
                undecoded = _UNDECODED.search(json.dumps(read, ensure_ascii=False))
                problem = "it is not valid Unicode; save the file as UTF-8" if undecoded else None
                data = {name: read.pop(name) for name in list(read) if headings.get(name, name) in self.data}
                yield Row(number, line, read, problem, data, headings, form)

    def _entries(self, file: TextIO) -> tuple[Entries, dict[str, str]]:
        """Each row's line, with its fields or with what is wrong with it; and a table's headings."""
        head = file.read(_HEAD_CHARACTERS).split("\n")
        file.seek(0)
        filled = [(index, line) for index, line in enumerate(head) if line.strip()][:_HEAD_LINES]
        subjects = {*self.subjects, *(tables.field_name(name).lower() for _, name in self.needs)}
        for index, line in filled:
            if index == filled[0][0] and _SPREAD_OUT.match(line):
                return json_rows.read_values(file, self.name), {}
            if _OBJECT.match(line):
                return json_rows.read_lines(file), {}
            if header := tables.read_header(line, self.name, self.data, subjects):
                headings = dict(zip(header.names, header.headings, strict=True))
                return tables.read_table(file, header, index), headings
        if not filled:
            return iter(()), {}
        if "\0" not in head[0]:
            if self.path.suffix.lower() == ".jsonl":
                return json_rows.read_lines(file), {}
            self.check_columns(tables.likely_headings(line for _, line in filled))
        raise JaxirError(
            f"{self.name} is not Parquet, JSON Lines, a JSON array of objects, or CSV whose header has one "
            f"of the columns {', '.join(self.subjects)}"
        )

    def check_columns(self, names: Collection[str]) -> None:
        """Refuse an input with these columns if it lacks one that an option names."""
        for option, name in self.needs:
            if name not in names:
                raise JaxirError(f"{option}: {self.name} has no column {name!r}{_instead(name, names)}")


def _instead(name: str, names: Collection[str]) -> str:
    lowered = {each.lower(): each for each in names}
    for close in difflib.get_close_matches(name.lower(), lowered, n=1):
        return f"; did you mean {lowered[close]!r}?"
    listed = list(map(repr, sorted(names)))
    return f"; it has {', '.join(listed[:_LISTED_NAMES]) or 'none'}{', ...' * (len(listed) > _LISTED_NAMES)}"


def starts_as_parquet(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:  # which reading it as text reports
        return bool(_PARQUET.match(file.read(5)))
    return False


@contextmanager
def open_rows(
    path: Path, data: Iterable[str] = (), subjects: tuple[str, ...] = SUBJECTS, needs: Needs = ()
) -> Iterator[Rows]:
    """A pipe, or `-` for standard input, can be read only once, and so is copied to a file first."""
    if str(path) != "-" and not path.is_fifo():
        yield Rows(path, str(path), frozenset(data), subjects, needs)
        return
    with tempfile.NamedTemporaryFile() as copy:
        with path.open("rb") if path.is_fifo() else nullcontext(sys.stdin.buffer) as source:
            shutil.copyfileobj(source, copy)
        copy.flush()
        yield Rows(Path(copy.name), "the input", frozenset(data), subjects, needs)
