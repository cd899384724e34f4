"""The requests that the engine has: those that wait, and those that have a slot."""

import heapq
from bisect import insort
from collections import deque
from collections.abc import Iterable
from itertools import count
from operator import attrgetter

from jaxir.engine.cache.manager import Cache
from jaxir.engine.request import Request
from jaxir.engine.speculation.speculator import Speculator

_ARRIVAL = attrgetter("arrival")


class Roster:
    """Both lists are in the order of arrival."""

    def __init__(self, cache: Cache, speculator: Speculator, slots: int) -> None:
        self.waiting: list[Request] = []
        self.running: list[Request] = []
        self._cache, self._speculator, self._slots = cache, speculator, slots
        self._free = list(range(slots))  # a heap: on a CPU, a slot takes memory once it is used
        self._added: deque[Request] = deque()
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self._added) + len(self.waiting) + len(self.running)

    def add(self, requests: Iterable[Request]) -> None:
        """The one method that any thread may call at any time."""
        self._added.extend(requests)

    def oldest(self, waiting: int) -> list[Request]:
        """All that run, among the first so many that wait."""
        return sorted(self.running + self.waiting[:waiting], key=_ARRIVAL)

    def start(self, request: Request) -> None:
        sequence = request.sequence
        self.waiting.remove(request)
        insort(self.running, request, key=_ARRIVAL)
        self._cache.attach(sequence, heapq.heappop(self._free))
        if request.cached_tokens is None:
            request.cached_tokens = 0 if sequence.is_session else sequence.computed

    def pause(self, request: Request) -> None:
        """What it has computed stays in the prefix cache for as long as there is room."""
        self._vacate(request)
        self._cache.release(request.sequence)
        insort(self.waiting, request, key=_ARRIVAL)

    def drop(self, request: Request) -> None:
        if request in self.running:
            self._vacate(request)
        else:
            self.waiting.remove(request)
        self._speculator.forget(request)
        request.sequence.inserts = ()  # a result may be kept long after its images and checkpoints
        if not request.sequence.is_session:
            request.sequence.checkpoints = {}
        notify, request.on_dropped = request.on_dropped, None  # which would keep a cycle alive
        if notify:
            notify()

    def tidy(self, waiting_too: bool = False) -> None:
        """Take in what was added, and drop what has finished, which otherwise waits for its turn."""
        while self._added:
            self.waiting.append(request := self._added.popleft())
            request.arrival = next(self._arrivals)
            request.sequence.inserts, request.inserts = request.inserts, ()
        for request in self.running + (self.waiting if waiting_too else []):
            if request.finished:
                self.drop(request)

    def reset(self) -> None:
        """The device's state is lost, with any batch in flight. Every sequence will run again."""
        self._cache.reset()
        self._speculator.reset()
        self.waiting, self.running = sorted({*self.running, *self.waiting}, key=_ARRIVAL), []
        self._free = list(range(self._slots))
        for request in self.waiting:
            request.in_flight = 0

    def _vacate(self, request: Request) -> None:
        sequence = request.sequence
        assert sequence.slot is not None
        self.running.remove(request)
        heapq.heappush(self._free, sequence.slot)
        self._cache.rewind(sequence, request.prefill_end)
        self._cache.detach(sequence)
        self._speculator.release(request)
