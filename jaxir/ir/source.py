"""Text, bytes or a mapping in; plain JSON values out."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from jaxir.errors import JaxirError
from jaxir.files import decode_text
from jaxir.ir.errors import RuleError, show
from jaxir.ir.limits import MAX_NESTING, MAX_SIZE

Source = str | bytes | Mapping[str, Any]

_TOO_LARGE = f"the document is larger than the limit of {MAX_SIZE:,} bytes"
_TOO_DEEP = f"the document is nested past the limit of {MAX_NESTING} levels"


class _Object(dict[str, Any]):
    """A JSON object that remembers which member names its text repeats."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        names = Counter(name for name, _ in pairs) if len(self) < len(pairs) else {}
        self.repeated = [name for name, count in names.items() if count > 1]


def read_json(source: Source, *, duplicates: bool = False) -> Any:
    """A private copy of the JSON value. With `duplicates`, the last of two equal member names stands."""
    try:
        parsed = json.loads(
            _text(source),
            object_pairs_hook=_Object,
            parse_float=_finite,
            parse_int=_integer,
            parse_constant=_constant,
        )
    except RecursionError:
        raise JaxirError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise RuleError("1", "document", f"not JSON at {place}: {error.msg}") from None
    return _plain(parsed, (), duplicates)


def without_prose(value: Any) -> Any:
    """Drop the members whose names start with `_`, at any depth."""
    if isinstance(value, dict):
        return {name: without_prose(member) for name, member in value.items() if not name.startswith("_")}
    return [without_prose(item) for item in value] if isinstance(value, list) else value


def _text(source: Source) -> str:
    if not isinstance(source, str | bytes):
        return "".join(_dump(source))
    if len(source) > MAX_SIZE:
        raise JaxirError(_TOO_LARGE)
    try:
        return decode_text(source.encode() if isinstance(source, str) else source, "the document")
    except (JaxirError, UnicodeEncodeError):
        raise RuleError("1", "document", "the text is neither UTF-8 nor UTF-16") from None


def _dump(source: Mapping[str, Any]) -> Iterator[str]:
    """In pieces, so that a mapping whose parts are shared many times over stops at the size limit."""
    size = 0
    try:
        for piece in json.JSONEncoder(separators=(",", ":"), default=_builtin).iterencode(source):
            if (size := size + len(piece)) > MAX_SIZE:
                raise JaxirError(_TOO_LARGE)
            yield piece
    except (TypeError, ValueError) as error:
        raise RuleError("1", "document", f"not JSON: {error}") from None


def _builtin(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays
        return value.tolist()
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise JaxirError(f"the number {text[:40]} in the document is past the limit of a 64-bit float")
    return number


def _integer(text: str) -> int:
    _finite(text)
    return int(text)


def _constant(text: str) -> NoReturn:
    raise RuleError("1", "document", f"not JSON: it holds {text}")


def _plain(value: Any, path: tuple[str | int, ...], duplicates: bool) -> Any:
    if not isinstance(value, _Object | list):
        return value
    if len(path) == MAX_NESTING:
        raise JaxirError(_TOO_DEEP)
    if isinstance(value, list):
        return [_plain(item, (*path, n), duplicates) for n, item in enumerate(value)]
    if value.repeated and not duplicates:
        where = "".join(f"[{step}]" if isinstance(step, int) else f".{show(step)[1:-1]}" for step in path)
        raise RuleError("35", where.lstrip(".") or "document", f"{show(value.repeated[0])} appears twice")
    return {name: _plain(member, (*path, name), duplicates) for name, member in value.items()}
