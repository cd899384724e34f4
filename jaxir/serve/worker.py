"""The one thread that steps the scheduler, and hands what it gives to the event loop."""

import asyncio
import logging
import queue
import threading
import traceback
from collections.abc import AsyncIterator, Callable, Sequence

from jaxir.engine.request import Request
from jaxir.engine.results import Chunk
from jaxir.engine.scheduler import Scheduler
from jaxir.engine.work import Work
from jaxir.serve.settings import HttpError

Update = list[tuple[int, Chunk]]
"""New chunks, each with the place of its request among the job's."""


def internal_error(error: BaseException) -> HttpError:
    """Logs where it arose, and not its message, which might quote a prompt."""
    where = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("jaxir").error("%s at\n%s", type(error).__name__, where)
    return HttpError(500, "internal_error", "the server failed; its log says where")


class Job:
    """The works of one HTTP request. Updates wait here for a slow reader, and the engine never does."""

    def __init__(self, works: Sequence[Work]) -> None:
        self.works = works
        self.requests = [work for work in works if isinstance(work, Request)]
        self._loop = asyncio.get_running_loop()
        self._updates: asyncio.Queue[Update | Exception | None] = asyncio.Queue()

    def cancel(self) -> None:
        for work in self.works:
            if not work.finished:
                work.fail(HttpError(499, "cancelled", "the client hung up"))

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
    def __init__(self, scheduler: Scheduler) -> None:
        self.ready = False
        self._scheduler = scheduler
        self._arrivals: queue.SimpleQueue[Job] = queue.SimpleQueue()

    def start(self, warm: Callable[[], None], on_failure: Callable[[Exception], None]) -> None:
        threading.Thread(target=self._run, args=(warm, on_failure), name="engine", daemon=True).start()

    def submit(self, job: Job) -> None:
        self._arrivals.put(job)

    def _run(self, warm: Callable[[], None], on_failure: Callable[[Exception], None]) -> None:
        try:
            warm()
        except Exception as error:
            on_failure(error)
            return
        self.ready, jobs = True, list[Job]()
        while True:
            while not self._arrivals.empty() or not (jobs or len(self._scheduler)):
                jobs.append(self._arrivals.get())
                self._scheduler.admit(jobs[-1].works)
            try:
                self._scheduler.step()
            except Exception as error:  # the device's state is rebuilt, so only what was running is lost
                self._scheduler.fail_started(internal_error(error))
            jobs = [job for job in jobs if not job.deliver()]
