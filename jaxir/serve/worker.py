"""The one thread that steps the engine, and hands what it gives to the event loop."""

import asyncio
import queue
from collections.abc import AsyncIterator, Sequence
from typing import NoReturn

from jaxir.engine.engine import Engine
from jaxir.engine.request import GenerateRequest, Request
from jaxir.engine.results import Chunk
from jaxir.serve.replies import hung_up, internal_error

Update = list[tuple[int, Chunk]]
"""New chunks, each with the place of its request among the job's."""


class Job:
    """The works of one HTTP request. Updates wait here for a slow reader, and the engine never does."""

    def __init__(self, works: Sequence[Request]) -> None:
        self.works = works
        self.requests = [work for work in works if isinstance(work, GenerateRequest)]
        self._loop = asyncio.get_running_loop()
        self._updates: asyncio.Queue[Update | Exception | None] = asyncio.Queue()

    def cancel(self) -> None:
        for work in self.works:
            if not work.finished:
                work.fail(hung_up())

    async def updates(self) -> AsyncIterator[Update]:
        while (update := await self._updates.get()) is not None:
            if isinstance(update, Exception):
                raise update
            yield update

    def deliver(self) -> bool:
        """On the worker's thread, between steps. Says whether the job is over."""
        over = all(work.finished for work in self.works)
        error = next((work.error for work in self.works if work.error), None)
        update = [
            (index, request.chunks.popleft())
            for index, request in enumerate(self.requests)
            if request.streaming or over
            for _ in range(len(request.chunks))
        ]
        messages: list[Update | Exception | None] = [update] if update else []
        if error:
            self.cancel()
        if error or over:
            messages.append(error)
        for message in messages:
            self._loop.call_soon_threadsafe(self._updates.put_nowait, message)
        return bool(error or over)


class Worker:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._arrivals: queue.SimpleQueue[Job] = queue.SimpleQueue()

    def submit(self, job: Job) -> None:
        self._arrivals.put(job)

    def run(self) -> NoReturn:
        jobs = list[Job]()
        while True:
            while not self._arrivals.empty() or not (jobs or self._engine.stats.requests):
                jobs.append(self._arrivals.get())
                self._engine.add(jobs[-1].works)
            try:
                self._engine.step()
            except Exception as error:  # the device's state is rebuilt, so only what was running is lost
                self._engine.abort_started(internal_error(error))
            jobs = [job for job in jobs if not job.deliver()]
