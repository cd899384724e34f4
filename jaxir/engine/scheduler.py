"""Decides what the device does next. A lone generation is a batch of one."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from jaxir.engine.context import Context
from jaxir.engine.decoder import Decoder
from jaxir.engine.request import GenerateRequest, Request, ScoreRequest
from jaxir.engine.results import Chunk
from jaxir.engine.runner import MAX_LANES, ROW_BUCKETS, Runner, bucket
from jaxir.engine.speculation.speculator import Defaults, Speculator

# Rows of prefill that decoding waits for. A pass costs as much as ten or so, however few take part.
_PATIENCE, _STREAM_PATIENCE = MAX_LANES * ROW_BUCKETS[-1], 128


class Scheduler:
    """Request runs in the order of its arrival, as much at a time as lanes and pages allow.

    There is no thread of its own: whoever waits for a result steps the scheduler, for all.
    """

    def __init__(self, runner: Runner, drafts: Defaults) -> None:
        self.runner = runner
        self.decoder = Decoder(runner, Speculator(drafts, runner.model.backend))
        self._waiting: deque[Request] = deque()
        self._started: dict[Request, Context] = {}
        self._rows_since_decode = 0

    def __len__(self) -> int:
        return len(self._waiting) + len(self._started)

    def limit(self, lanes: int, grammar_rows: int) -> None:
        """Keep to a few programs: no more lanes than these, and grammar tables of one size.

        A request waits until its grammar fits beside the others'. It must fit alone.
        """
        self.runner.lanes = min(self.runner.lanes, lanes)
        self.decoder.grammar_rows = grammar_rows

    def admit(self, works: Iterable[Request]) -> None:
        self._waiting.extend(works)

    def step(self) -> None:
        """One chunk of one sequence's prefill, or one burst of decoding for all that are ready."""
        with self.runner.lock:
            self._drop_finished()
            if running := self._choose():
                self._advance(running)
            self._drop_finished()

    def cancel(self, works: Iterable[Request]) -> None:
        with self.runner.lock:
            for work in works:
                work.finished = True
            self._drop_finished()

    def fail_started(self, error: Exception) -> None:
        with self.runner.lock:
            for work in self._started:
                work.fail(error)
            self._drop_finished()

    def finish(self, works: Sequence[Request]) -> None:
        """Admit the works and run them to their ends. If one fails, the rest are cancelled."""
        self.admit(works)
        try:
            for work in works:
                while not work.finished:
                    self.step()
                if work.error:
                    raise work.error
        finally:
            self.cancel(works)

    def stream(self, request: GenerateRequest) -> Iterator[Chunk]:
        self.admit([request])
        try:
            while True:
                with self.runner.lock:
                    while not (request.chunks or request.finished):
                        self.step()
                    if not request.chunks:
                        break
                    chunk = request.chunks.popleft()
                yield chunk
            if request.error:
                raise request.error
        finally:
            request.finished = True  # no lock: the collector may close a generator at any moment

    def _drop_finished(self) -> None:
        for work in [each for each in self._started if each.finished]:
            if (context := self._started.pop(work)) is not work.prompt:
                self.runner.pages.release(context)
            self._dropped(work)

    def _dropped(self, work: Request) -> None:
        self.decoder.forget(work)
        notify, work.on_dropped = work.on_dropped, None  # which would keep a cycle alive
        if notify:
            notify()

    def _choose(self) -> dict[Request, Context]:
        """The oldest works that fit. One that no longer does may lose its pages, and resumes later."""
        while self._waiting and len(self._started) < self.runner.lanes and self._may_start(self._waiting[0]):
            if (work := self._waiting.popleft()).finished:
                self._dropped(work)
            else:
                self._started[work] = self._context_for(work)
        started = list(self._started.items())
        stops = {context: self._stop(work, context) for work, context in started}
        count = self.runner.pages.fitting(stops)
        while count < len(started) and self._recall(*started[count]):  # what it shares, it need not fit
            count = self.runner.pages.fitting(stops)
        return dict(started[:count])

    def _may_start(self, work: Request) -> bool:
        most = self.decoder.grammar_rows
        if not (most and isinstance(work, GenerateRequest) and work.options.schema) or work.finished:
            return True
        grammars = [
            each.options.schema for each in (work, *self._started) if isinstance(each, GenerateRequest)
        ]
        return self.runner.model.lexicon.vocabulary.rows([*grammars, None]) <= most

    def _context_for(self, work: Request) -> Context:
        if isinstance(work.prompt, Context):
            return work.prompt
        context = self.runner.context(shares=True)
        context.append(work.prompt)
        context.inserts, work.inserts = work.inserts, ()  # a result may be kept long after its images
        return context

    def _stop(self, work: Request, context: Context) -> int:
        """The position up to which it needs pages."""
        if isinstance(work, ScoreRequest):
            return work.longest
        assert isinstance(work, GenerateRequest)
        return context.length - 1 + self.decoder.reach(work, context)

    def _target(self, work: Request, context: Context) -> int:
        """The first position whose row it needs to see. Only the decode program samples, so a request
        leaves its newest id to that."""
        target = work.prepare(context) if isinstance(work, ScoreRequest) else context.length - 1
        context.settle_rope()
        context.rewind(target)
        return target

    def _recall(self, work: Request, context: Context) -> int:
        gained = self.runner.pages.recall(context, self._target(work, context))
        if isinstance(work, GenerateRequest) and context.length == work.prompt_length:
            work.cached_tokens = min(work.cached_tokens + gained, context.held)
        return gained

    def _advance(self, running: dict[Request, Context]) -> None:
        ready = {
            work: context
            for work, context in running.items()
            if isinstance(work, GenerateRequest) and self._target(work, context) == context.held
        }
        behind = next((work for work in running if work not in ready), None)
        patience = _STREAM_PATIENCE if any(request.streaming for request in ready) else _PATIENCE
        if not behind or (ready and self._rows_since_decode >= patience):
            self._rows_since_decode = 0
            self.decoder.decode(ready)
            return
        self._recall(behind, context := running[behind])
        self._rows_since_decode += bucket(min(context.length - context.held, ROW_BUCKETS[-1]), ROW_BUCKETS)
        if isinstance(behind, ScoreRequest):
            behind.advance(self.runner, context)
        elif context.held < context.length - 1:
            self.runner.prefill(context, context.length - 1)
