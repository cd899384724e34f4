"""Lets a server hold costly preparation back, so that cheap requests pass it. It never changes a result."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

PACER: ContextVar[Callable[[int], None] | None] = ContextVar("pacer", default=None)


def pace(steps: int) -> None:
    """Announce work, in steps of about a microsecond. This may wait for other threads, so hold no lock."""
    if pacer := PACER.get():
        pacer(steps)


class cached_property(functools.cached_property[T]):  # noqa: N801
    """For a property that may call `pace`. Python 3.11's own holds one lock for all of a class's objects."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        super().__init__(compute)
        self.lock = nullcontext()
