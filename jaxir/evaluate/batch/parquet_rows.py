"""Rows from a Parquet file, a few at a time, with their cells as JSON values."""

import base64
import math
import re
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import types

from jaxir.errors import JaxirError
from jaxir.evaluate.batch import tables
from jaxir.evaluate.batch.rows import Json, Numeral, Struct

BATCH_ROWS, BATCH_BYTES = 1_024, 2**23
_BUFFER_BYTES = 2**20  # without which a row group is read whole
_IDLE_ZEROS = re.compile(r"\.0+(?!\d)")
_MEANT = {*tables.KNOWN, "image"} - {"id"}
_TEXTS = (pa.string(), pa.large_string(), pa.string_view())


def read_parquet(path: Path, name: str, data: Collection[str]) -> tuple[Iterator[Json], dict[str, str]]:
    """Each row's fields, and the heading of each field. Columns named in `data` keep their names."""
    with _opened(path, name) as file:
        headings = file.schema_arrow.names
    names = [each if each in data else tables.field_name(each) for each in headings]
    tables.check_distinct(names, name)

    def rows() -> Iterator[Json]:
        for batch in record_batches(path, name):
            columns = [
                [_field(field, cell) for cell in cells] if field not in data and field in _MEANT else cells
                for field, cells in zip(names, map(_values, batch.columns), strict=True)
            ]
            yield from (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))

    return rows(), dict(zip(names, headings, strict=True))


def record_batches(path: Path, name: str) -> Iterator[pa.RecordBatch]:
    """Small ones, however large the row groups are. None spans two, whose dictionaries may differ."""
    with _opened(path, name) as file:
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            size = min(1 + BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1), BATCH_ROWS)
            yield from file.iter_batches(size, [index], use_threads=False)


@contextmanager
def _opened(path: Path, name: str) -> Iterator[pq.ParquetFile]:
    try:
        with path.open("rb") as raw, pq.ParquetFile(raw, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise JaxirError(f"cannot read {name} as Parquet; it may be cut short or damaged: {error}") from None


def _field(name: str, cell: Any) -> Any:
    """A cell of a column that means something to a job. Text is read as in CSV."""
    if name == "image":
        return _image(cell)
    return tables.cell_value(name, cell) if isinstance(cell, str) else _without_gaps(cell)


def _image(cell: Any) -> Any:
    """Hugging Face's datasets keep an image as its `bytes` or its `path`."""
    if isinstance(cell, list):
        return list(map(_image, cell))
    is_stored = isinstance(cell, Struct) and cell.keys() == {"bytes", "path"}
    return cell["bytes"] or cell["path"] if is_stored else cell


def _without_gaps(value: Any) -> Any:
    if isinstance(value, Struct):
        return {name: _without_gaps(each) for name, each in value.items() if each is not None}
    return list(map(_without_gaps, value)) if isinstance(value, list) else value


def _values(array: pa.Array) -> list[Any]:
    kind = array.type
    if types.is_dictionary(kind):
        return _values(array.dictionary_decode())
    if isinstance(kind, pa.BaseExtensionType) and kind != pa.uuid():
        return _values(array.storage)
    if types.is_struct(kind):
        names, members = [each.name for each in kind], zip(*map(_values, array.flatten()), strict=True)
        present = zip(array.is_valid().to_pylist(), members, strict=True)
        return [Struct(zip(names, each, strict=True)) if valid else None for valid, each in present]
    if types.is_map(kind):
        entries = _values(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
        pairs = (None if each is None else map(dict.values, each) for each in entries)
        return [each and {str(key): value for key, value in each} for each in pairs]
    if types.is_nested(kind):
        items, lengths = iter(_values(array.flatten())), pc.list_value_length(array).to_pylist()
        return [None if length is None else list(islice(items, length)) for length in lengths]
    return _scalars(array)


def _scalars(array: pa.Array) -> list[Any]:
    kind = array.type
    if types.is_floating(kind):  # by their shortest spelling, or 0.1 in f32 would be 0.10000000149
        return [_finite(float(str(each))) for each in array.to_numpy(zero_copy_only=False)]
    if types.is_duration(kind):
        return [
            None if each is None else f"{each} {kind.unit}" for each in array.cast(pa.int64()).to_pylist()
        ]
    if types.is_temporal(kind):  # Python's own types have no nanoseconds, and fewer years
        texts = array.cast(pa.string()).to_pylist()
        return [each and _IDLE_ZEROS.sub("", each).replace(" ", "T", 1) for each in texts]
    if kind in _TEXTS:  # a bad byte spoils one row
        encoded = array.cast(pa.large_binary()).to_pylist()
        return [None if each is None else each.decode(errors="surrogateescape") for each in encoded]
    if types.is_decimal(kind):
        return [None if each is None else Numeral(format(each, "f")) for each in array.to_pylist()]
    return [_text(each) if isinstance(each, bytes | uuid.UUID) else each for each in array.to_pylist()]


def _finite(number: float) -> float | str | None:
    """As a row of JSON has it: NaN is a missing value, and an infinity is text."""
    if math.isnan(number):
        return None
    return number if math.isfinite(number) else "-" * (number < 0) + "Infinity"


def _text(value: bytes | uuid.UUID) -> str:
    """Some writers store text as bytes. Other bytes become a data URL."""
    try:
        return value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeDecodeError as error:
        return f"data:application/octet-stream;base64,{base64.b64encode(error.object).decode()}"
