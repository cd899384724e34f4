"""All that the API, jobs and the server see of the engine."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxir.engine.request import GenerateRequest, Request
from jaxir.engine.results import Chunk
from jaxir.engine.runner import Runner
from jaxir.engine.scheduler import Scheduler
from jaxir.engine.speculation.speculator import Defaults


class Stats(NamedTuple):
    requests: int
    """Waiting or running."""
    pages: int
    pages_in_use: int
    """Held by sequences; the rest are free or cached."""
    pages_cached: int


class Engine:
    def __init__(self, runner: Runner, drafts: Defaults) -> None:
        self.model, self.ctx = runner.model, runner.ctx
        self.runner = runner
        self.scheduler = Scheduler(runner, drafts)

    @property
    def stats(self) -> Stats:
        pages = self.runner.pages
        return Stats(len(self.scheduler), pages.capacity, pages.capacity - pages.free, pages.cached)

    def check_fits(self, length: int, what: str, room: int = 0) -> None:
        self.runner.check_fits(length, what, room)

    def limit(self, sequences: int, grammar_rows: int) -> None:
        self.scheduler.limit(sequences, grammar_rows)

    def add(self, requests: Iterable[Request]) -> None:
        self.scheduler.admit(requests)

    def abort(self, requests: Sequence[Request], error: Exception | None = None) -> None:
        with self.runner.lock:
            for request in requests:
                if error and not request.finished:
                    request.fail(error)
            self.scheduler.cancel(requests)

    def abort_running(self, error: Exception) -> None:
        self.scheduler.fail_started(error)

    def step(self) -> None:
        self.scheduler.step()

    def run(self, requests: Sequence[Request]) -> None:
        self.scheduler.finish(requests)

    def stream(self, request: GenerateRequest) -> Iterator[Chunk]:
        return self.scheduler.stream(request)
