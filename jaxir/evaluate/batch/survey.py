"""Reads all of a job's input before any work, so that a file that cannot be read fails at once."""

import difflib
import hashlib
import sys
import warnings
from dataclasses import dataclass, field

from jaxir.errors import JaxirError, JaxirWarning
from jaxir.evaluate.batch.reading import Rows
from jaxir.evaluate.batch.rows import SETTINGS
from jaxir.evaluate.batch.settings import implausible, with_advice

_MOST_NAMES = 1_000


@dataclass
class Survey:
    digest: str = ""
    count: int = 0
    names: set[str] = field(default_factory=set)
    data: set[str] = field(default_factory=set)
    settings: dict[str, str] = field(default_factory=dict)
    """The heading of each field that some row takes as one."""
    doubt: str | None = None
    """The first sign that a table's column is data. Then its plausible values are no settings either."""


def survey(rows: Rows) -> Survey:
    found, digest = Survey(), hashlib.sha256()
    for row in rows:
        digest.update(row.canonical())
        found.count += 1
        found.data.update(row.data)
        found.settings |= {name: row.heading(name) for name in row.settings}
        if len(found.names) < _MOST_NAMES:
            found.names.update(map(row.heading, row.fields))
        if row.headings and not found.doubt and (problem := implausible(row)):
            found.doubt = f"{rows.name}, line {row.line}: {with_advice(row, problem)}"
    found.digest = digest.hexdigest()
    return found


def check(rows: Rows, found: Survey) -> None:
    if not found.count:
        raise JaxirError(f"{rows.name} has no rows")
    for name in sorted(rows.data - found.data):
        meant = "".join(f"; did you mean {each!r}?" for each in found.names if each.lower() == name.lower())
        raise JaxirError(f"--data {name}: {rows.name} has no such field{meant}")


def announce(found: Survey) -> None:
    """Says which fields steer the model, and which look as if they were meant to."""
    if found.settings:
        listed = ", ".join(found.settings.values())
        print(f"taken as settings: {listed} (--data NAME makes one plain data)", file=sys.stderr)
    for name in sorted(found.names - SETTINGS - {*found.settings.values()}):
        for meant in difflib.get_close_matches(name.lower(), SETTINGS, n=1, cutoff=0.87):
            message = f"the field {name!r} is only copied to the output; did you mean {meant!r}?"
            warnings.warn(message, JaxirWarning, stacklevel=1)
