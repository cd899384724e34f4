"""What bounds the compilation of a grammar, and how a refusal finds the keyword to blame."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from jaxir.errors import SchemaError

MAX_SECONDS = 5
MAX_STATES = 1 << 17
MAX_LEXEME_STATES = 20_000
MAX_ALTERNATIVES = 2048
MAX_KEY_PAIRS = 500_000
MAX_MEMBERS = 1024
"""A larger `maxItems` or `maxProperties` is enforced as this one."""

_deadline = ContextVar("deadline", default=float("inf"))


class UnenforceableError(Exception):
    """A refusal that does not know its place in the schema yet."""


@contextmanager
def blame(place: str) -> Iterator[None]:
    """Turn a refusal into a `SchemaError` that names `place`."""
    try:
        yield
    except UnenforceableError as error:
        raise SchemaError(f"{place}: {error}") from None
    except RecursionError:
        raise SchemaError(f"{place}: it is nested too deeply") from None


@contextmanager
def compiling() -> Iterator[None]:
    """Start the clock, and pause the collector: it would spend more time on the states than we do."""
    if collecting := gc.isenabled():
        gc.disable()
    token = _deadline.set(time.monotonic() + MAX_SECONDS)
    try:
        yield
    finally:
        _deadline.reset(token)
        if collecting:
            gc.enable()


def check_time() -> None:
    if time.monotonic() > _deadline.get():
        raise UnenforceableError(f"it takes more than {MAX_SECONDS} seconds to compile")


def check_size(size: int, limit: int, things: str) -> None:
    if size > limit:
        raise UnenforceableError(f"it needs more than {limit:,} {things}")
    check_time()
