"""Turns a value into JSON text as it arrives, from JSON, from Python's literals, or from Gemma's notation."""

import json
import re
from collections.abc import Sequence
from typing import Any

from jaxir.text.cursor import Cursor, Emit, MisreadError, Reading

_WORD = re.compile(r"[\w.+-]+")
_BARE_KEY = re.compile(r"[^:]+")
_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|[^xU])")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_ESCAPES = {"'": "'", "a": "\a", "v": "\v", "0": "\0"}


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_value(cursor: Cursor, emit: Emit, quote: str = "", odd_keys: Sequence[str] = ()) -> Reading[None]:
    """Read one value, which the grammar has checked. Strings between `quote` have no escapes.

    A bare key ends at the first colon, unless it is one of `odd_keys`.
    """
    opened: list[str] = []
    last = ""
    while True:
        if not (first := (yield from cursor.fill(1))[:1]):
            raise MisreadError("the value is cut short")
        at_key = opened[-1:] == ["{"] and last in "{,"
        if (
            at_key
            and (index := (yield from cursor.which([f"{each}:" for each in odd_keys], False))) is not None
        ):
            emit(dumps(cursor.advance(len(odd_keys[index]))))
            first = '"'
        elif quote and (yield from cursor.skip(quote)):
            yield from read_text(cursor, emit, quote)
        elif first in "\"'":
            yield from _read_string(cursor, emit, cursor.advance(1))
        elif first.isspace():
            emit(cursor.advance(1))
            continue
        elif first in "{}[],:":
            emit(cursor.advance(1))
            opened = [*opened, first] if first in "{[" else opened[:-1] if first in "}]" else opened
        elif at_key:
            emit(dumps((yield from cursor.take(_BARE_KEY))))
        else:
            word = yield from cursor.take(_WORD)
            emit(_CONSTANTS.get(word, word))
        if not opened:
            return
        last = first


def read_text(cursor: Cursor, emit: Emit, closer: str) -> Reading[None]:
    """Read a string that is written as it is, and its closer."""
    emit('"')
    yield from cursor.until((closer,), lambda piece: emit(dumps(piece)[1:-1]))
    yield from cursor.expect(closer)
    emit('"')


def as_json(text: str) -> str | None:
    """The JSON of a text that is one whole value."""
    cursor, pieces = Cursor(text, ended=True), list[str]()
    try:
        next(read_value(cursor, pieces.append), None)
        json.loads("".join(pieces), parse_constant=int)  # which refuses NaN
    except (MisreadError, ValueError, RecursionError):
        return None
    return None if cursor.text else "".join(pieces)


def _read_string(cursor: Cursor, emit: Emit, quote: str) -> Reading[None]:
    emit('"')
    while (yield from cursor.until((quote, "\\"), lambda piece: emit(dumps(piece)[1:-1]))) == "\\":
        escape = yield from cursor.take(_ESCAPE)
        if escape[1] in '"\\/bfnrtu':
            emit(escape)
        else:
            meant = chr(int(escape[2:], 16)) if escape[1] in "xU" else _PYTHON_ESCAPES.get(escape[1], escape)
            emit(json.dumps(meant)[1:-1])
    yield from cursor.expect(quote)
    emit('"')
