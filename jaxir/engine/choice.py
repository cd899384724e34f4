"""Chooses the requests of one batch, and reserves their pages.

Requests are served in the order of their arrival. One that cannot start is passed over, and holds nobody up.
Once it fits beside those before it, later ones pause to make room, so none starves.
"""

from collections.abc import Callable, Hashable

from jaxir.engine.batch import Budget, Capacity, Prefill
from jaxir.engine.cache.manager import Cache
from jaxir.engine.inserts import chunk_end
from jaxir.engine.request import GenerateRequest, Request
from jaxir.engine.roster import Roster
from jaxir.engine.speculation.speculator import Speculator
from jaxir.ops.cache import PAGE
from jaxir.schema import Grammar

_LOOKAHEAD = 1_024  # waiting requests that a step looks at
_WORTH_SHARING = 16  # rows, for which a request waits a step rather than run them beside another

Grammars = set[Grammar | None]


class Choice:
    def __init__(
        self,
        roster: Roster,
        cache: Cache,
        speculator: Speculator,
        capacity: Capacity,
        fit: Callable[[Grammars], bool],
    ) -> None:
        """`fit` says whether some grammars can run together."""
        self.prefills: list[Prefill] = []
        self.ready: dict[GenerateRequest, int] = {}
        """Those that can decode, with the tokens that each has pages for."""
        self.riders = min(
            sum(each.sequence.computed >= each.prefill_end for each in roster.running), capacity.riders
        )
        """How many of them the prefills leave a row for."""
        self._roster, self._cache, self._speculator, self._fit = roster, cache, speculator, fit
        self._most_running, self._budget = capacity.sequences, Budget(capacity, self.riders)
        self._later = roster.running[::-1]  # than the request that is being considered
        self._grammars: Grammars = set()
        self._beginnings: set[Hashable] = set()
        self._growing = 0  # how many of the chosen will need more pages
        for request in roster.oldest(_LOOKAHEAD):
            if self._later and self._later[-1] is request:
                self._later.pop()
            if request.finished:
                roster.drop(request)
            elif self._may_run(request):
                self._consider(request)
            if request.sequence.slot is not None and request.grammar:
                self._grammars.add(request.grammar)

    def _may_run(self, request: Request) -> bool:
        started, grammar = request.sequence.slot is not None, request.grammar
        full = not self._budget.rows or len(self._roster.running) >= self._most_running
        if not started and (full or request.in_flight):
            return False
        if (
            not grammar
            or not self._grammars
            or grammar in self._grammars
            or self._fit({*self._grammars, grammar})
        ):
            return True
        if started:
            self._roster.pause(request)
        return False

    def _consider(self, request: Request) -> None:
        sequence, cache = request.sequence, self._cache
        if not request.in_flight:
            cache.settle(sequence, request.first_wanted)
        hit = None if sequence.computed else cache.find(sequence, request.first_wanted)
        start, beginning = hit.position if hit else sequence.computed, None
        if start + _WORTH_SHARING <= request.prefill_end and not sequence.is_session:
            beginning = sequence.scope, start, sequence.keys(start, start + _WORTH_SHARING)
            if (
                sequence.slot is None
                and start + _WORTH_SHARING <= request.first_wanted
                and beginning in self._beginnings
            ):
                return
        if hit:
            cache.resume(sequence, hit)
        if (stop := self._stop(request)) > start and self._reserve(request, stop):
            self._beginnings.add(beginning)
            self._take(request, stop)
        elif sequence.slot is None and not sequence.is_session:
            cache.release(sequence)
        if start >= request.longest and not request.in_flight:  # it wanted only to catch up
            request.finished = True

    def _stop(self, request: Request) -> int:
        """How far it would run. A checkpoint needs a chunk's end, and a LongRoPE switch a new start."""
        sequence, plan = request.sequence, self._cache.plan
        if (start := sequence.computed) < request.prefill_end:
            pauses = (sequence.fork, request.returns_to or 0) if plan.has_state else ()
            stop = min(request.prefill_end, start + self._budget.rows, *(at for at in pauses if at > start))
            return chunk_end(sequence.inserts, range(start, stop))
        if not isinstance(request, GenerateRequest):
            return start
        stop = start + min(request.room(start + 1), self._speculator.most_tokens(request))
        return min([stop, *(at for at in plan.rope_switches if at > start)])

    def _reserve(self, request: Request, stop: int) -> bool:
        """A request starts only with pages for its whole prompt, and leaves one for each that still grows."""
        sequence, cache = request.sequence, self._cache
        needs = sequence, stop, len(sequence.ids), self._growing if sequence.slot is None else 0
        if cache.reserve(*needs):
            return True
        if not self._later or not cache.would_fit(*needs, [each.sequence for each in self._later]):
            return False
        while not cache.reserve(*needs):
            self._roster.pause(self._later.pop(0))
        return True

    def _take(self, request: Request, stop: int) -> None:
        sequence, start = request.sequence, request.sequence.computed
        if sequence.slot is None:
            self._roster.start(request)
        assert sequence.slot is not None
        self._growing += (request.longest - 1) // PAGE > max(stop, len(sequence.ids)) // PAGE
        if isinstance(request, GenerateRequest) and start >= request.prefill_end:
            self.ready[request] = stop - start
        else:
            wanted = request.wanted(start, stop)
            self.prefills.append(
                Prefill(request, sequence.slot, start, stop, len(sequence.ids), sequence.inserts, wanted)
            )
            self._budget.spend(stop - start)
