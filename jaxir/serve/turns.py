"""Keeps the host's share of a request, such as parsing and tokenising, from holding up cheaper requests.

Threads share Python's lock, so each that is busy slows the event loop and the engine. Here they take
turns instead: at each `pace`, a thread waits while another is ahead of it.
"""

import asyncio
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import TypeVar

from jaxir.pacing import PACER, pace
from jaxir.serve.replies import hung_up

T = TypeVar("T")

_FIRST_STEPS = 2**11
_LAST_LEVEL = 10  # from about a second's work, tasks run one after another, which bounds their memory


@dataclass(eq=False)
class _Task:
    is_abandoned: Callable[[], bool]
    steps: int = 0
    woken: threading.Event = field(default_factory=threading.Event)

    @property
    def level(self) -> int:
        return min((self.steps // _FIRST_STEPS).bit_length(), _LAST_LEVEL)


_task = ContextVar[_Task]("task")


class Turns:
    """A task's level rises whenever its work doubles. The lowest goes first; level 0 never waits."""

    def __init__(self, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, "aside")
        self._lock, self._tickets = threading.Lock(), itertools.count()
        self._line: dict[_Task, tuple[int, int]] = {}
        self._first: _Task | None = None

    async def run(self, function: Callable[[], T], steps: int, is_abandoned: Callable[[], bool]) -> T:
        """On a thread of its own. Once it is abandoned, it stops at its next `pace`."""

        def work() -> T:
            _task.set(task := _Task(is_abandoned))
            PACER.set(self._pace)
            self._place(task)
            try:
                pace(steps)
                return function()
            finally:
                self._place(task, leaves=True)

        return await asyncio.get_running_loop().run_in_executor(self._threads, copy_context().run, work)

    @contextmanager
    def away(self, lock: threading.Lock) -> Iterator[None]:
        """Let the others by while this task waits for a lock, and then for another process."""
        self._place(task := _task.get(), leaves=True)
        try:
            with lock:
                if task.is_abandoned():
                    raise hung_up()
                yield
        finally:
            self._place(task)
        pace(0)

    def _pace(self, steps: int) -> None:
        task = _task.get()
        task.steps += steps
        if task.level != self._line[task][0]:
            self._place(task)
        while task.level and self._first is not task:
            task.woken.wait()
            task.woken.clear()
        if task.is_abandoned():
            raise hung_up()

    def _place(self, task: _Task, leaves: bool = False) -> None:
        with self._lock:
            self._line[task] = task.level, next(self._tickets)
            if leaves:
                del self._line[task]
            self._first = min(self._line, key=self._line.__getitem__, default=None)
            if self._first:
                self._first.woken.set()
