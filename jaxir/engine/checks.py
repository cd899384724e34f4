"""Checks on what callers pass. They run before any work, since JAX would clamp a bad index silently."""

import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from jaxir.errors import JaxirError


def check_integer(name: str, value: Any, least: int, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        span = f"of {least:,} or more" if most == math.inf else f"from {least:,} to {most:,}"
        raise JaxirError(f"{name} must be an integer {span}, not {value!r}")


def check_number(name: str, value: Any, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        raise JaxirError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}")


def token_ids(name: str, ids: Any, count: int) -> list[int]:
    """A list, set or array of ids below `count`, as a list."""
    values = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise JaxirError(f"{name} must be a sequence of token ids, not {type(ids).__name__}")
    values = list(values)
    for value in values:
        if type(value) is not int or not 0 <= value < count:
            check_integer(f"each token id in {name}", value, 0, count - 1)
    return list(map(int, values))
