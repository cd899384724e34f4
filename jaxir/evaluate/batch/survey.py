"""Reads all of a job's input before any work, so that a file that cannot be read fails at once."""

import difflib
import hashlib
import sys
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field

from jaxir.errors import JaxirError, JaxirWarning
from jaxir.evaluate.batch.gold import Gold
from jaxir.evaluate.batch.reading import Rows
from jaxir.evaluate.batch.rows import SETTINGS
from jaxir.evaluate.batch.settings import implausible, with_advice
from jaxir.evaluate.batch.templates import Templates

_MOST_NAMES = 1_000
_ASKING = ("prompt", "messages", "context", "body", "image")


@dataclass
class Survey:
    digest: str = ""
    count: int = 0
    names: set[str] = field(default_factory=set)
    """Of the columns, as they are written. A file with very many has only some, and all that were wanted."""
    data: set[str] = field(default_factory=set)
    asks: bool = False
    """Whether some row may have an input for the model, without a template."""
    scores_choices: bool = False
    settings: dict[str, str] = field(default_factory=dict)
    """The heading of each field that some row takes as one."""
    doubt: str | None = None
    """The first sign that a table's column is data. Then its plausible values are no settings either."""


def survey(rows: Rows, wanted: Collection[str] = ()) -> Survey:
    found, digest = Survey(), hashlib.sha256()
    for row in rows:
        digest.update(row.canonical())
        found.count += 1
        found.data.update(row.data)
        found.settings |= {name: row.heading(name) for name in row.settings}
        names = {*row.fields, *row.data} if not row.headings else {*row.cells, *row.headings.values()}
        found.names |= names if len(found.names) < _MOST_NAMES else names.intersection(wanted)
        found.asks |= bool(row.problem) or not row.fields.keys().isdisjoint(_ASKING)
        found.scores_choices |= row.fields.get("choices") is not None
        if row.headings and not found.doubt and (problem := implausible(row)):
            found.doubt = f"{rows.name}, {row.place}: {with_advice(row, problem)}"
    found.digest = digest.hexdigest()
    return found


def check(rows: Rows, found: Survey, templates: Templates) -> None:
    """Refuse an input of which no row could run."""
    if not found.count:
        raise JaxirError(f"{rows.name} has no rows")
    rows.check_columns(found.names)
    if not (found.asks or templates.asks):
        raise JaxirError(
            f"no row of {rows.name} has a prompt, messages or a context; make them from its columns with "
            "--user or --prompt, as in --user '{{ question }}'"
        )


def announce(found: Survey, templates: Templates, gold: Gold | None) -> None:
    """Says which fields steer the model, and which look as if they were meant to."""
    if found.settings:
        listed = ", ".join(found.settings.values())
        print(f"taken as settings: {listed} (--data NAME makes one plain data)", file=sys.stderr)
    if found.scores_choices and templates and templates.choices is None:
        print("each row's choices are scored (--data choices has the model write instead)", file=sys.stderr)
    if gold and (used := [each for kind, each in gold.preferred.items() if gold.fits[kind, each]]):
        print(f"taken as a choice's {' or '.join(dict.fromkeys(used))}: {gold.column}", file=sys.stderr)
    templates.warn(found.names)
    for name in sorted(found.names - found.data - templates.columns - SETTINGS - {*found.settings.values()}):
        for meant in difflib.get_close_matches(name.lower(), SETTINGS, n=1, cutoff=0.87):
            message = f"the field {name!r} is only copied to the output; did you mean {meant!r}?"
            warnings.warn(message, JaxirWarning, stacklevel=1)
