"""A row of a job's input, and the names of the fields that mean something."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxir.api.chat import ChatKeywords
from jaxir.engine.options import Keywords

Json = dict[str, Any]
Form = Literal["json", "csv", "parquet"]

MAX_CHARACTERS = 2**25

SUBJECTS = ("prompt", "messages", "context", "continuation", "choices")
"""These say what kind of row it is."""
SAMPLING = frozenset(Keywords.__annotations__) - {"draft"}
CHAT = frozenset(ChatKeywords.__annotations__) - frozenset(Keywords.__annotations__)
SETTINGS = SAMPLING | CHAT | {"n"}


class Numeral(str):
    """A decimal number, as text so that it keeps its digits."""


class Struct(dict[str, Any]):
    """An object from Parquet, where a member that it lacks is null."""


@dataclass(frozen=True)
class Row:
    number: int
    """Its line in a file with no header and no blank lines, from 1."""
    line: int
    """Where it starts in the file as it is."""
    fields: Json = field(default_factory=dict)
    problem: str | None = None
    """Why it could not be read."""
    data: Json = field(default_factory=dict)
    """The fields that the user marked as data. They are only copied, whatever their names."""
    headings: Mapping[str, str] = field(default_factory=dict)
    """In a table, the heading of each field's column, as it is written."""
    form: Form = "json"

    @property
    def place(self) -> str:
        """Where a user finds it."""
        return f"{'row' if self.form == 'parquet' else 'line'} {self.line}"

    @property
    def cells(self) -> Json:
        """All its values, by their headings."""
        return {self.heading(name): value for name, value in self.fields.items()} | self.data

    @property
    def is_openai(self) -> bool:
        return "body" in self.fields and self.fields.keys().isdisjoint(SUBJECTS)

    @property
    def id(self) -> Any:
        names = ("custom_id", "id") if self.is_openai else ("id",)
        return next((self.fields[name] for name in names if self.fields.get(name) is not None), self.number)

    def heading(self, name: str) -> str:
        return self.headings.get(name, name)

    @property
    def settings(self) -> list[str]:
        """The fields that say how it is run."""
        scores = self.fields.get("choices") is not None or self.fields.get("continuation") is not None
        read = () if self.is_openai else ("template", "adapter") if scores else SETTINGS
        return [name for name, value in self.fields.items() if name in read and value is not None]

    def canonical(self) -> bytes:
        """The same however the file was saved."""
        return json.dumps([self.number, self.fields, self.problem is None, *self.data.items()]).encode()


def _finite_or_text(literal: str) -> float | str:
    return value if math.isfinite(value := float(literal)) else literal


# Data frames write a missing value as NaN, and their text may hold a raw tab.
DECODER = json.JSONDecoder(
    strict=False,
    parse_float=_finite_or_text,
    parse_constant=lambda literal: None if literal == "NaN" else literal,
)
