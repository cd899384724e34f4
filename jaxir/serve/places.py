"""The queue: a request needs a place in it before any work is done."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from fastapi import Request

from jaxir.serve.settings import HttpError
from jaxir.serve.turns import Turns

T = TypeVar("T")


class Places:
    """Counts the sequences that are being prepared, wait or run. Used only on the event loop."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.taken = 0
        self.ready = False
        self.turns = Turns(capacity)

    @contextmanager
    def take(self, count: int, needs_model: bool = True) -> Iterator[None]:
        if needs_model and not self.ready:
            raise HttpError(503, "warming_up", "the model is still being compiled")
        if self.taken and self.taken + count > self.capacity:
            raise HttpError(
                429, "queue_full", f"the server is busy with {self.taken} sequences; try again soon"
            )
        self.taken += count
        try:
            yield
        finally:
            self.taken -= count

    async def aside(self, request: Request, function: Callable[[], T]) -> T:
        """Run it off the event loop, for a request that has a place. A large body starts further back."""
        watcher = asyncio.ensure_future(request.receive())  # after the body, only a hang-up can come
        try:
            return await self.turns.run(function, request.state.size // 8, watcher.done)
        finally:
            watcher.cancel()
