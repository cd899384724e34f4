"""Checks on what callers pass. They run before any work, since JAX would clamp a bad index silently."""

import math
import reprlib
import sys
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float32

from jaxir.errors import JaxirError


def check_integer(name: str, value: Any, least: int, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not _within(int(value), least, most):
        span = f"of {least:,} or more" if most == math.inf else f"from {least:,} to {most:,}"
        raise JaxirError(f"{name} must be an integer {span}, not {shown(value)}")


def check_number(name: str, value: Any, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not _within(value, least, most):
        raise JaxirError(f"{name} must be a number from {least:g} to {most:g}, not {shown(value)}")


def _within(value: Any, least: float, most: float) -> bool:
    number = value.item() if isinstance(value, np.generic) else value
    return least <= number <= most and not sys.float_info.max < abs(number) < math.inf


def as_flag(name: str, value: Any) -> bool:
    """Never by Python's truth, under which "false" is true. None is false, and 0 and 1 pass."""
    if value is not None and not (isinstance(value, Real | np.bool_) and value in (0, 1)):
        raise JaxirError(f"{name} must be true or false, not {shown(value)}")
    return bool(value)


def shown(value: Any) -> str:
    """A bad value, short enough for a message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to spell it
        return "a number with thousands of digits"


def check_seed(seed: Any) -> None:
    if seed is not None:
        check_integer("seed", seed, -(2**63), 2**64 - 1)


def generator(seed: Any) -> np.random.Generator:
    check_seed(seed)
    return np.random.default_rng(None if seed is None else int(seed) % 2**64)


def float_rows(name: str, rows: Any, width: int) -> Float32[np.ndarray, "rows width"]:
    """A copy, which the caller cannot change while it waits to be run."""
    if not is_floats(rows) or np.ndim(rows) != 2 or not len(rows) or rows.shape[1] != width:
        raise JaxirError(f"{name} must be floats of the shape [rows, {width}], not {list(np.shape(rows))}")
    if not np.isfinite(vectors := np.array(rows, np.float32, order="C")).all():
        raise JaxirError(f"{name} must be finite")
    return vectors


def is_floats(value: Any) -> bool:
    return isinstance(value, np.ndarray | jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)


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
