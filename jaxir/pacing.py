"""Lets a server hold costly preparation back, so that cheap requests pass it. It never changes a result."""

from collections.abc import Callable
from contextvars import ContextVar

PACER: ContextVar[Callable[[int], None] | None] = ContextVar("pacer", default=None)


def pace(steps: int) -> None:
    """Announce work, in steps of about a microsecond. This may wait for other threads, so hold no lock."""
    if pacer := PACER.get():
        pacer(steps)
