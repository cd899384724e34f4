"""What bounds the compilation of a grammar, and how a refusal finds the keyword to blame."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ParamSpec, TypeVar

from jaxir.errors import SchemaError
from jaxir.pacing import pace

P = ParamSpec("P")
T = TypeVar("T")

MAX_STEPS = 20_000_000
MAX_PATTERN_STEPS = 2_000_000
MAX_STATES = 1 << 17
MAX_LEXEME_STATES = 20_000
MAX_ALTERNATIVES = 2048
MAX_KEYS = 1240
"""The keys of one value that the stack keeps track of."""
MAX_MEMBERS = 1024
"""A larger `maxItems` or `maxProperties` is enforced as this one."""
_STEPS_A_PACE = 1000


@dataclass(slots=True)
class _Work:
    allowance: float
    ration: float = math.inf
    steps: int = 0
    paced: int = 0
    checked: bool = False
    results: dict[Any, Any] = field(default_factory=dict)


_work = ContextVar[_Work]("work")


class UnenforceableError(Exception):
    """A refusal that does not know its place in the schema yet."""


class SizeError(UnenforceableError):
    """Something is too large for the masks. They may still hold to less, and leave the rest to the check."""


class AllowanceError(Exception):
    """The work is within the limits so far, but is more than the caller would do here."""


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
def compiling(allowance: float = math.inf) -> Iterator[None]:
    """Start the count, and pause the collector: it would spend more time on the states than we do."""
    if collecting := gc.isenabled():
        gc.disable()
    token = _work.set(_Work(allowance))
    try:
        yield
    finally:
        _work.reset(token)
        if collecting:
            gc.enable()


@contextmanager
def rationed(steps: int) -> Iterator[None]:
    """What takes more than these steps is too large, and leaves the others to the rest of the schema."""
    work = _work.get()
    work.ration = work.steps + steps
    try:
        yield
    finally:
        work.ration = math.inf


def spend(steps: int) -> None:
    """Count work. A step is about a microsecond's worth."""
    work = _work.get()
    work.steps += steps
    if work.steps > MAX_STEPS:
        raise UnenforceableError(f"it takes more than {MAX_STEPS:,} steps to compile")
    if work.steps > work.allowance:
        raise AllowanceError
    if work.steps > work.ration:
        raise SizeError("it takes too many steps to compile")
    if work.steps >= work.paced + _STEPS_A_PACE:
        pace(work.steps - work.paced)
        work.paced = work.steps


def steps_of_a_retry() -> int:
    """What a simpler compilation may take, if this one has run out of steps. Otherwise 0."""
    return MAX_STEPS // 4 if _work.get().steps > MAX_STEPS else 0


def check_size(size: int, limit: int, things: str) -> None:
    if size > limit:
        raise SizeError(f"it needs more than {limit:,} {things}")


def leave_to_check() -> None:
    """Note that the masks will allow some invalid values, so that a finished one must be checked."""
    _work.get().checked = True


def needs_check() -> bool:
    return _work.get().checked


def once(function: Callable[P, T]) -> Callable[P, T]:
    """Remember results until this compilation ends."""

    def recall(*arguments: P.args, **keywords: P.kwargs) -> T:
        results, key = _work.get().results, (function, *arguments, *keywords.items())
        if (result := results.get(key)) is None:
            try:
                result = results[key] = function(*arguments, **keywords)
            except SizeError as error:
                result = results[key] = error
        if isinstance(result, SizeError):
            raise result.with_traceback(None)
        return result

    return recall


def shared(function: Callable[P, T]) -> Callable[P, T]:
    """Remember results for later compilations too. Each counts what a result cost, as if it had made it,
    so that whether a schema is refused does not depend on those before it."""

    @lru_cache(256)
    def priced(*arguments: Any, **keywords: Any) -> tuple[T | SizeError, int]:
        work = _work.get()
        steps, results, work.results = work.steps, work.results, {}
        try:
            return function(*arguments, **keywords), work.steps - steps
        except SizeError as error:
            return SizeError(*error.args), work.steps - steps
        finally:
            work.paced -= work.steps - steps
            work.steps, work.results = steps, results

    def charged(*arguments: Any, **keywords: Any) -> T:
        result, steps = priced(*arguments, **keywords)
        _work.get().paced += steps  # they take no time now
        spend(steps)
        if isinstance(result, SizeError):
            raise SizeError(*result.args)
        return result

    return once(charged)
