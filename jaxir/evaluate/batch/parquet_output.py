"""Writes a finished job's answers as Parquet, a row group at a time."""

import json
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from jaxir.evaluate.batch.copies import copied_names
from jaxir.evaluate.batch.output import read_answers
from jaxir.evaluate.batch.parquet_rows import BATCH_BYTES, BATCH_ROWS, record_batches
from jaxir.evaluate.batch.reading import Rows
from jaxir.evaluate.batch.rows import Json
from jaxir.files import replacing, whole_lines

Types = dict[str, pa.DataType | None]
"""None is for a column that no type holds exactly. Its values other than text are written as JSON."""

_UNFIT = (pa.ArrowException, OverflowError, TypeError, UnicodeError)
_LONGEST_TYPE = 1_000  # characters, past which objects are too varied for one struct
_MOST_CONTAINERS = 32  # in a type, since readers limit its depth


def write_parquet(answers: Path, target: Path, rows: Rows, graded: bool) -> None:
    """Write the JSON Lines in `answers`, one for each of the rows, to `target`.

    Columns that were copied from a Parquet input are taken from there, and so keep their types.
    """
    always = {"error": pa.string()} | ({"correct": pa.bool_()} if graded else {})
    copies = _copies(rows, always)
    kinds = _column_types(answers, copies, always)
    parts = _beside_input(answers, rows) if copies else ((group, None) for group in _groups(answers))

    def column(name: str, group: list[Json], source: pa.RecordBatch) -> pa.Array:
        if name in copies:
            return source.column(copies[name])
        values = [answer.get(name) for answer in group]
        return pa.array(values if kinds[name] else map(_as_text, values), kinds[name] or pa.string())

    names = list(map(_as_text, kinds))
    batches = (pa.record_batch([column(name, *part) for name in kinds], names) for part in parts)
    first = next(batches)
    with replacing(target) as path, pq.ParquetWriter(path, first.schema) as writer:
        writer.write_batch(first)
        for batch in batches:
            writer.write_batch(batch)


def _copies(rows: Rows, taken: Collection[str]) -> dict[str, str]:
    """The heading in a Parquet input of each column that an answer may have from it."""
    if (first := next(iter(rows))).form != "parquet" or first.is_openai:
        return {}
    copied = [heading for name, heading in first.headings.items() if name != "id" or name in first.data]
    copies = dict(zip(copied_names(copied, taken), copied, strict=True))
    if "id" in first.fields:  # a row without one goes by its number
        batches = record_batches(rows.path, rows.name)
        if not any(
            batch.column(first.heading("id")).is_null(nan_is_null=True).true_count for batch in batches
        ):
            copies["id"] = first.heading("id")
    return copies


def _column_types(answers: Path, copies: Mapping[str, str], always: Types) -> Types:
    """One pass widens each column's type to all its values. Another checks that they fit it unchanged."""
    kinds: Types = {}
    for group in _groups(answers):
        for name in dict.fromkeys(name for answer in group for name in answer):
            kind = None if name in copies else kinds.get(name, pa.null())
            kinds[name] = kind and _widened(kind, [answer.get(name) for answer in group])
    for group in _groups(answers):
        for name, kind in kinds.items():
            kinds[name] = kind if kind and _holds(kind, [answer.get(name) for answer in group]) else None
    return kinds | {name: kind for name, kind in always.items() if kinds.get(name, pa.null()) == pa.null()}


def _widened(kind: pa.DataType, values: list[Any]) -> pa.DataType | None:
    try:
        schemas = [pa.schema([("", each)]) for each in (kind, pa.array(values).type)]
        kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except _UNFIT:
        return None
    spelled = str(kind)
    too_varied = len(spelled) > _LONGEST_TYPE or spelled.count("<") > _MOST_CONTAINERS
    return None if too_varied or "struct<>" in spelled else kind  # Parquet has no empty struct


def _holds(kind: pa.DataType, values: list[Any]) -> bool:
    try:
        return pa.array(values, kind).to_pylist() == values
    except _UNFIT:
        return False


def _as_text(value: Any) -> str | None:
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()


def _groups(answers: Path) -> Iterator[list[Json]]:
    group, size = list[Json](), 0
    for line in whole_lines(answers):
        if len(group) == BATCH_ROWS or size > BATCH_BYTES:
            yield group
            group, size = [], 0
        group.append(json.loads(line))
        size += len(line)
    yield group


def _beside_input(answers: Path, rows: Rows) -> Iterator[tuple[list[Json], pa.RecordBatch]]:
    remaining = read_answers(answers)
    return ((list(islice(remaining, len(batch))), batch) for batch in record_batches(rows.path, rows.name))
