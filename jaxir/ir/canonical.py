"""A document's canonical form and its digest (section 3.10)."""

import hashlib
import math
from typing import Any

import rfc8785

from jaxir.errors import JaxirError
from jaxir.ir.errors import show
from jaxir.ir.source import Source, read_json, without_prose


def digest(source: Source) -> str:
    """The SHA-256 of the canonical form, as 64 hex digits. The document need not be valid."""
    return hashlib.sha256(canonical(source)).hexdigest()


def canonical(source: Source, *, prose: bool = False) -> bytes:
    """The RFC 8785 serialisation of a JSON text, without its `_` members unless `prose` keeps them."""
    value = _interoperable(read_json(source))
    return rfc8785.dumps(value if prose else without_prose(value))


def _interoperable(value: Any) -> Any:
    """Hold a value to I-JSON, and make its integers floats, since `rfc8785` stops one short of 2^53."""
    match value:
        case dict():
            return {_interoperable(name): _interoperable(member) for name, member in value.items()}
        case list():
            return [_interoperable(item) for item in value]
        case str() if any("\ud800" <= character <= "\udfff" for character in value):
            raise JaxirError(f"the document has no digest: {show(value)} is not well-formed Unicode")
        case float() if value == 0 and math.copysign(1, value) < 0:
            raise JaxirError("the document has no digest: it holds a negative zero")
        case int() if not isinstance(value, bool):
            if abs(value) > 2**53:
                raise JaxirError(f"the document has no digest: the integer {show(value)} is beyond 2^53")
            return float(value)
    return value
