"""Rows as JSON: one on each line, or spread over many as in an array."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from jaxir.errors import JaxirError
from jaxir.evaluate.batch.rows import DECODER, MAX_CHARACTERS, Json
from jaxir.files import MAX_DEPTH

_CHUNK = 2**16
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")


def read_lines(file: TextIO) -> Iterator[tuple[int, Json | str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS), ""), 1):
        if len(line) == MAX_CHARACTERS and not line.endswith("\n"):
            while (rest := file.readline(_CHUNK)) and not rest.endswith("\n"):
                pass
            yield number, f"it has more than {MAX_CHARACTERS:,} characters"
        elif text := line.lstrip("\ufeff").strip().removesuffix(","):  # joined files have a mark each
            try:
                yield number, _fields(DECODER.decode(text))
            except (ValueError, RecursionError) as error:
                column = f" (column {error.colno})" if isinstance(error, json.JSONDecodeError) else ""
                yield number, _describe(error) + column


def read_values(file: TextIO, name: str) -> Iterator[tuple[int, Json | str]]:
    """An array, or indented objects. Past a syntax error there is no telling where the next row starts."""
    text, at, line, in_array = "", 0, 1, False

    def read_more() -> bool:
        nonlocal text, at
        if len(text) - at > MAX_CHARACTERS or not (more := file.read(max(_CHUNK, len(text) - at))):
            return False
        text, at = text[at:] + more, 0
        return True

    while at < len(text) or read_more():
        if (gap := _BETWEEN_ROWS.match(text, at)) and gap.end() > at:
            end = gap.end()
        elif text[at] == ("]" if in_array else "["):
            end, in_array = at + 1, not in_array
        else:
            try:
                value, end = DECODER.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                if read_more():
                    continue
                line += text.count("\n", at, getattr(error, "pos", at))
                raise JaxirError(f"{name}, line {line}: {_describe(error)}") from None
            if len(text) - end < 3 and read_more():  # a number may go on, even after "1e+"
                continue
            yield line, _fields(value)
        line, at = line + text.count("\n", at, end), end
    if in_array:
        raise JaxirError(f"{name} is cut short: its array has no closing bracket")


def _fields(value: Any) -> Json | str:
    return value if isinstance(value, dict) else 'a row must be a JSON object, such as {"prompt": "Hello"}'


def _describe(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"it is nested more than {MAX_DEPTH} deep"
    return f"it is not valid JSON: {str(getattr(error, 'msg', error)).removesuffix(' at')}"
