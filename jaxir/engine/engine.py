"""All that the API, jobs and the server see of the engine.

There is no thread that drives it: whoever waits for a result steps it, for all.
"""

import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from jaxir.engine import peers
from jaxir.engine.batch import Batch, Capacity, Outputs
from jaxir.engine.cache import snapshot
from jaxir.engine.cache.manager import Cache, CacheSize
from jaxir.engine.cache.sequence import Sequence
from jaxir.engine.cache.snapshot import Contents, Snapshot
from jaxir.engine.device.zeros import are_lazy
from jaxir.engine.inserts import set_salt
from jaxir.engine.options import Options
from jaxir.engine.request import GenerateRequest, LogitsRequest, Request
from jaxir.engine.results import Chunk
from jaxir.engine.runner import Runner
from jaxir.engine.scheduler import Scheduler
from jaxir.engine.speculation.drafters import RequestDraft
from jaxir.engine.speculation.policy import AUTO, Policy
from jaxir.engine.speculation.speculator import Speculator
from jaxir.engine.store import Store
from jaxir.engine.warmup import Warmup
from jaxir.errors import ContextError, JaxirError, NonFiniteError
from jaxir.host import check_not_forked
from jaxir.ops.mesh import spans_processes
from jaxir.progress import track
from jaxir.trace.model import Model
from jaxir.trace.tiles import needs_tiles


class Loaded(NamedTuple):
    model: Model
    size: CacheSize


class Stats(NamedTuple):
    requests: int
    """Waiting or running."""
    pages: int
    pages_in_use: int
    """Held by sequences; the rest are free or cached."""
    pages_cached: int


class Engine:
    def __init__(
        self, target: Loaded, capacity: Capacity, draft: Loaded | RequestDraft = None, policy: Policy = AUTO
    ) -> None:
        """`draft` and `policy` are for the requests that name none."""
        self.model, self.ctx = target.model, target.size.ctx
        self.entropy = peers.common_entropy(self.model.backend.mesh)
        """For whatever a request leaves to chance."""
        if spans_processes(self.model.backend.mesh):
            set_salt(self.entropy.randbytes(16))
        self.draft = draft if isinstance(draft, Loaded) else None
        models = [target, *filter(None, [self.draft])]
        capacity = capacity._replace(tiled=any(needs_tiles(each.model) for each in models))
        drafter = Cache(draft.model.plan, draft.size) if isinstance(draft, Loaded) else draft
        speculator = Speculator(self.model, drafter, policy, capacity.row_cost)
        self._cache = Cache(self.model.plan, target.size)
        self._scheduler = Scheduler(self.model, self._cache, speculator, capacity)
        self._roster = self._scheduler.roster
        self._runner = Runner([Store(*each, capacity.sequences) for each in models], capacity)
        # A GPU's loops block the thread that launched them, so the host can work meanwhile only on another.
        self._launcher = ThreadPoolExecutor(1, "jaxir-runner") if capacity.overlaps else None
        self._in_flight: deque[tuple[Batch, Future[Outputs]]] = deque()
        self._lock = threading.RLock()
        self._given = capacity, draft, policy

    @property
    def max_sequences(self) -> int:
        return self._scheduler.capacity.sequences

    @property
    def has_free_twins(self) -> bool:
        """Whether the pool of a `twin` takes no memory until it is written."""
        return are_lazy(self.model.backend.mesh)

    @property
    def stats(self) -> Stats:
        pools = list(self._cache.pools.values())
        return Stats(
            requests=len(self._roster),
            pages=sum(each.capacity for each in pools),
            pages_in_use=sum(len(each.users) for each in pools),
            pages_cached=sum(len(each.cached) for each in pools),
        )

    def limit(self, sequences: int, grammar_rows: int | None) -> None:
        """Keep to a few programs: no more sequences at once than these, and grammar tables of one size."""
        self._scheduler.capacity = self._scheduler.capacity._replace(
            sequences=min(sequences, self.max_sequences)
        )
        self._scheduler.grammar_rows = grammar_rows

    def check_fits(self, length: int, what: str, room: int = 0) -> None:
        """Refuse a sequence that, with `room` more tokens, is longer than the context."""
        if length + room <= self.ctx:
            return
        message = f"{what} has {length:,} tokens, but the context holds {self.ctx:,}"
        if room:
            message += ", which must include at least one new token"
        if self.ctx < self.model.plan.ctx:
            message += f". The model allows {self.model.plan.ctx:,}: load it with a larger ctx or cache_bytes"
        raise ContextError(message)

    def add(self, requests: Iterable[Request]) -> None:
        """It takes no lock, so that a thread can join a batch while another steps."""
        self._roster.add(requests)

    def abort(self, requests: Iterable[Request], error: Exception | None = None) -> None:
        """Stop those that have not finished, and free their pages."""
        with self._locked():
            for request in requests:
                request.error, request.finished = request.error if request.finished else error, True
            self._roster.tidy(waiting_too=True)

    def abort_started(self, error: Exception) -> None:
        """After a step has raised: those that may have caused it."""
        with self._locked():
            self.abort([each for each in self._roster.waiting if each.cached_tokens is not None], error)

    def step(self) -> None:
        """Schedule a batch, execute it, and update its requests.

        Where the device works apart from the host, the update comes a step later, once it has the next batch.
        """
        with self._on_device():
            batch = self._scheduler.schedule()
            if batch.drafts and batch.drafts.untimed:
                self._measure(batch)
            if self._launcher:
                self._in_flight.append((batch, self._launcher.submit(self._runner.execute, batch)))
                self._collect(leave=int(batch.predictable))
            else:
                self._scheduler.update(batch, self._runner.execute(batch))
            if not len(self._roster):
                self._settle()

    def run(self, requests: Collection[Request]) -> None:
        """Add the requests and step until they have ended. If one fails, the rest are aborted."""
        check_not_forked()
        self.add(requests)
        try:
            for request in requests:
                while not request.finished:
                    self.step()
                if request.error:
                    raise request.error
        finally:
            self.abort(requests)

    def stream(self, request: GenerateRequest) -> Iterator[Chunk]:
        self.add([request])
        try:
            while True:
                with self._locked():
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

    def warm(self, options: Options, sequences: int, schemas: bool, inserts: bool) -> None:
        """Compile every program for batches of up to so many sequences with these options' drafter."""
        with self._on_device():
            self._collect()
            warmup = Warmup(self._scheduler, options, sequences, schemas)
            self._runner.warm(list(warmup.riders()), [warmup.embedding()] if inserts else [])
            bursts = warmup.bursts()
        for requests in track(bursts, "Compiling", len(bursts)):
            with suppress(NonFiniteError):  # which says nothing about other prompts
                self.run(requests)

    def twin(self) -> "Engine":
        """An empty engine with the same weights and programs, which it can warm while this one works."""
        capacity, draft, policy = self._given
        twin = Engine(Loaded(self.model, self._cache.size), capacity, self.draft or draft, policy)
        twin.limit(self.max_sequences, self._scheduler.grammar_rows)
        return twin

    def session(self, evicts: bool) -> Sequence:
        """An empty sequence that keeps its pages between the requests that extend it."""
        return self._cache.session(evicts)

    def truncate(self, session: Sequence, length: int) -> None:
        with self._locked():
            self._cache.truncate(session, length)

    def inspect(self, session: Sequence, pages: bool = False) -> Contents:
        """What the device holds of a session, once it has run all its ids. `pages` copies those too."""
        with self._locked():
            self.run([LogitsRequest(session, 0, self.model.plan.vocab)])
            with self._settled() as store:
                return snapshot.contents(self._cache, session, store, pages)

    def restore(self, session: Sequence, saved: Snapshot) -> None:
        with self._settled() as store:
            snapshot.revive(self._cache, session, saved, store)

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Keeps others from stepping. Refused while any request is unfinished."""
        with self._locked():
            self._roster.tidy(waiting_too=True)
            if count := len(self._roster):
                raise JaxirError(f"requests are unfinished ({count:,}): let them end, or cancel them, first")
            self._collect()
            yield

    def replace(self, model: Model) -> None:
        """While idle, take other weights for the same plan. All that was cached is dropped."""
        self._roster.reset()
        self._runner.stores[0].replace(model)
        if self.draft:
            self.draft = self.draft._replace(model=_sharing(self.draft.model, self.model, model))
            self._runner.stores[1].replace(self.draft.model)
        self.model = self._runner.model = self._scheduler.model = self._scheduler.speculator.model = model

    def _collect(self, leave: int = 0) -> None:
        while len(self._in_flight) > leave:
            batch, outputs = self._in_flight[0]
            self._scheduler.update(batch, outputs.result())
            self._in_flight.popleft()

    def _settle(self) -> None:
        """Leave nothing in flight, and no change to the target's slots for a later request to apply."""
        self._collect()
        self._runner.apply([self._cache.take_changes()])

    def _measure(self, batch: Batch) -> None:
        assert batch.drafts
        self._collect()
        self._runner.apply(batch.changes)
        batch.changes = []
        sequences, size = batch.drafts.drafting.given.tokens.shape
        key = sequences, size, batch.drafts.computed is not None
        self._scheduler.speculator.costs[key] = self._runner.measure(batch)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        check_not_forked()
        with self._lock:
            yield

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """After a failure or an interrupt the device's state may be gone, so every sequence runs again."""
        with self._locked():
            try:
                yield
            except BaseException:
                self._roster.reset()
                wait([outputs for _, outputs in self._in_flight])
                self._in_flight.clear()
                self._runner.clear()
                raise

    @contextmanager
    def _settled(self) -> Iterator[Store]:
        """The target's store, once the engine has settled."""
        with self._on_device():
            self._settle()
            yield self._runner.stores[0]


def _sharing(draft: Model, old: Model, new: Model) -> Model:
    """The draft model with the new target's matrices in place of those that it shared with the old."""
    shared = [name for name, stack in draft.matrices.items() if stack is old.matrices.get(name)]
    return replace(draft, matrices=draft.matrices | {name: new.matrices[name] for name in shared})
