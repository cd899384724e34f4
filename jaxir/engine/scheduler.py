"""Decides which rows of which sequences run next, and takes in what they gave. It never touches the device.

Requests are served in the order of their arrival. One that cannot start is passed over, and holds nobody up.
Once it fits beside those before it, later ones pause to make room, so none starves.
"""

import heapq
from bisect import insort
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from itertools import count
from operator import attrgetter
from typing import Any

from jaxir.engine.batch import Batch, Budget, Capacity, Decode, Outputs, Prefill
from jaxir.engine.cache.manager import Cache
from jaxir.engine.device.loop import MAX_PASSES
from jaxir.engine.inserts import chunk_end
from jaxir.engine.request import GenerateRequest, NonFiniteRowError, Request
from jaxir.engine.results import TokenLogprob
from jaxir.engine.speculation.speculator import Speculator
from jaxir.errors import NonFiniteError
from jaxir.ops.cache import PAGE
from jaxir.ops.sampling import Logprobs
from jaxir.schema import Grammar
from jaxir.trace.model import Model

_LOOKAHEAD = 1_024  # waiting requests that a step looks at
_WORTH_SHARING = 16  # rows, for which a request waits a step rather than run them beside another
# Between the updates of a stream, where passes are shorter. Each trip to the host costs, and more for many.
_STREAM_SECONDS, _MOST_STREAM_SECONDS = 0.08, 0.16

_ARRIVAL = attrgetter("arrival")


class _Choice:
    """What the requests that have been looked at take of the next batch."""

    def __init__(self, budget: Budget, running: list[Request]) -> None:
        self.budget = budget
        self.later = running[::-1]
        """The running requests that have yet to be looked at, the newest first."""
        self.prefills: list[Prefill] = []
        self.ready: dict[GenerateRequest, int] = {}
        """With the tokens that each has pages for."""
        self.grammars: set[Grammar | None] = {None}
        self.beginnings: set[Hashable] = set()
        self.growing = 0
        """How many will need more pages."""


class Scheduler:
    def __init__(self, model: Model, cache: Cache, speculator: Speculator, capacity: Capacity) -> None:
        self.model, self.cache, self.speculator, self.capacity = model, cache, speculator, capacity
        self.grammar_rows: int | None = None
        """If set, the running requests' grammars must fit tables of this size. Each must fit alone."""
        self.waiting: list[Request] = []
        self.running: list[Request] = []
        """Those that have a slot. Both lists are in the order of arrival."""
        self._added: deque[Request] = deque()
        self._arrivals = count()
        self._slots = list(range(capacity.sequences))  # a heap: on a CPU, a slot takes memory once it is used
        self._pass_seconds = _STREAM_SECONDS
        self._streams_left_out = False

    def __len__(self) -> int:
        return len(self._added) + len(self.waiting) + len(self.running)

    def add(self, requests: Iterable[Request]) -> None:
        """The one method that any thread may call at any time."""
        self._added.extend(requests)

    def schedule(self) -> Batch:
        """The next batch, which it takes to have run from now on. It is empty if nothing can run yet."""
        self.drop_finished()
        decoding = sum(each.sequence.computed >= each.prefill_end for each in self.running)
        riders = min(decoding, self.capacity.riders)
        choice = _Choice(Budget(self.capacity, riders), self.running)
        for request in sorted(self.running + self.waiting[:_LOOKAHEAD], key=_ARRIVAL):
            if choice.later and choice.later[-1] is request:
                choice.later.pop()
            self._consider(request, choice)
        if choice.prefills and not (self._streams_left_out and choice.ready):
            batch = self._ragged(choice.prefills, list(choice.ready), riders)
        else:
            batch = self._burst(choice.ready)
        for prefill in batch.prefills:
            request, returns_to = prefill.request, prefill.request.returns_to
            self.cache.advance_prompt(
                request.sequence, prefill.stop, returns_to is None or prefill.stop <= returns_to
            )
            request.in_flight += 1
        for decode in batch.decodes:
            self.cache.advance(decode.request.sequence, decode.stop)
            decode.request.in_flight += 1
        batch.changes = [cache.take_changes() for cache in (self.cache, self.speculator.cache) if cache]
        batch.grammar_rows = self.grammar_rows
        batch.predictable = bool(batch.prefills or batch.decodes) and all(
            map(self._predictable, batch.decodes)
        )
        return batch

    def update(self, batch: Batch, outputs: Outputs) -> None:
        """Call it for each batch, in order. One more may have been scheduled since."""
        for index, prefill in enumerate(batch.prefills):
            self._deliver(prefill.request, self._take_rows, prefill, outputs.wanted[index])
        for index, decode in enumerate(batch.decodes):
            self._deliver(decode.request, self._take_tokens, decode, batch, outputs, index)
        self.drop_finished()

    def drop_finished(self, waiting_too: bool = False) -> None:
        """Those that wait are otherwise dropped when their turn comes."""
        while self._added:
            self.waiting.append(request := self._added.popleft())
            request.arrival = next(self._arrivals)
            request.sequence.inserts, request.inserts = request.inserts, ()
        for request in self.running + (self.waiting if waiting_too else []):
            if request.finished:
                self._drop(request)

    def reset(self) -> None:
        """The device's state is lost, with any batch in flight. Every sequence will run again."""
        self.cache.reset()
        self.speculator.reset()
        self.waiting, self.running = sorted({*self.running, *self.waiting}, key=_ARRIVAL), []
        self._slots = list(range(self.capacity.sequences))
        for request in self.waiting:
            request.in_flight = 0

    def _consider(self, request: Request, choice: _Choice) -> None:
        """Give a request its part of the batch, if there is room."""
        sequence, cache = request.sequence, self.cache
        started = sequence.slot is not None
        if request.finished:
            return self._drop(request)
        if not started and (request.in_flight or not choice.budget.rows or not self._has_slot()):
            return None
        if not self._grammar_fits(request, choice):
            return self._pause(request) if started else None
        if not request.in_flight:
            cache.settle(sequence, request.first_wanted)
        hit = None if sequence.computed else cache.find(sequence, request.first_wanted)
        start = hit.position if hit else sequence.computed
        beginning = None
        if start < request.prefill_end and not sequence.is_session:
            beginning = sequence.scope, start, sequence.keys(start, start + _WORTH_SHARING)
            if (
                not started
                and start + _WORTH_SHARING <= request.first_wanted
                and beginning in choice.beginnings
            ):
                return None
        if hit:
            cache.resume(sequence, hit)
        stop = self._stop(request, choice.budget)
        if stop > start and self._reserve(request, stop, choice):
            self._place(request, stop, choice)
            choice.beginnings.add(beginning)
        elif not (started or sequence.is_session):
            cache.release(sequence)
        if sequence.slot is not None:
            choice.grammars.add(request.grammar)
        if start >= request.longest and not request.in_flight:  # it wanted only to catch up
            request.finished = True
        return None

    def _has_slot(self) -> bool:
        return len(self.running) < self.capacity.sequences

    def _grammar_fits(self, request: Request, choice: _Choice) -> bool:
        if not self.grammar_rows or request.grammar in choice.grammars or len(choice.grammars) == 1:
            return True
        return self.model.lexicon.vocabulary.rows([*choice.grammars, request.grammar]) <= self.grammar_rows

    def _stop(self, request: Request, budget: Budget) -> int:
        """How far it would run. A checkpoint needs a chunk's end, and a LongRoPE switch a new start."""
        sequence, plan = request.sequence, self.model.plan
        if (start := sequence.computed) < request.prefill_end:
            pauses = (sequence.fork, request.returns_to or 0) if plan.has_state else ()
            stop = min(request.prefill_end, start + budget.rows, *(at for at in pauses if at > start))
            return chunk_end(sequence.inserts, range(start, stop))
        if not isinstance(request, GenerateRequest):
            return start
        stop = start + min(request.room(start + 1), self.speculator.most_tokens(request))
        return min([stop, *(at for at in plan.rope_switches if at > start)])

    def _reserve(self, request: Request, stop: int, choice: _Choice) -> bool:
        """A request starts only with pages for its whole prompt, and leaves one for each that still grows."""
        sequence = request.sequence
        needs = sequence, stop, len(sequence.ids), choice.growing if sequence.slot is None else 0
        if self.cache.reserve(*needs):
            return True
        if not choice.later or not self.cache.would_fit(*needs, [each.sequence for each in choice.later]):
            return False
        while not self.cache.reserve(*needs):
            self._pause(choice.later.pop(0))
        return True

    def _place(self, request: Request, stop: int, choice: _Choice) -> None:
        sequence, start = request.sequence, request.sequence.computed
        if (slot := sequence.slot) is None:
            self.waiting.remove(request)
            insort(self.running, request, key=_ARRIVAL)
            self.cache.attach(sequence, slot := heapq.heappop(self._slots))
            if request.cached_tokens is None:
                request.cached_tokens = 0 if sequence.is_session else start
        choice.growing += (request.longest - 1) // PAGE > max(stop, len(sequence.ids)) // PAGE
        if isinstance(request, GenerateRequest) and start >= request.prefill_end:
            choice.ready[request] = stop - start
            return
        wanted = request.wanted(start, stop)
        choice.prefills.append(
            Prefill(request, slot, start, stop, len(sequence.ids), sequence.inserts, wanted)
        )
        choice.budget.spend(stop - start)

    def _ragged(self, prefills: list[Prefill], ready: list[GenerateRequest], riders: int) -> Batch:
        self._streams_left_out = any(each.streaming for each in ready[riders:])
        return Batch(prefills, [_decode(request, 1, 1) for request in ready[:riders]])

    def _burst(self, ready: dict[GenerateRequest, int]) -> Batch:
        self._streams_left_out = False
        passes = min(self._stream_passes(ready), self.speculator.most_passes(ready))
        blind = any(each.sequence.computed > each.first_wanted for each in ready)
        if self.speculator.size(ready) > 1 and not blind:
            if behind := self.speculator.catch_up(ready, Budget(self.capacity)):
                return Batch(draft_prefills=behind)
            decodes = [_decode(each, tokens, min(each.may_pass, passes)) for each, tokens in ready.items()]
            return Batch(decodes=decodes, drafts=self.speculator.plan(decodes))
        counts = {each: min(tokens, each.may_pass, passes) for each, tokens in ready.items()}
        return Batch(decodes=[_decode(each, tokens, tokens) for each, tokens in counts.items()])

    def _stream_passes(self, ready: Iterable[GenerateRequest]) -> int:
        """Only here does the clock decide, and no job streams."""
        if not (streams := [request for request in ready if request.streaming]):
            return MAX_PASSES
        if any(request.sequence.computed < request.prompt_length for request in streams):
            return 1
        seconds = min(_STREAM_SECONDS * len(streams) ** 0.5, _MOST_STREAM_SECONDS)
        return max(round(seconds / (1 + self.capacity.overlaps) / self._pass_seconds), 1)

    def _predictable(self, decode: Decode) -> bool:
        switches = decode.stop in self.model.plan.rope_switches
        return decode.request.predictable and not switches and not self.speculator.drafts_for(decode.request)

    def _deliver(self, request: Request, take: Callable[..., None], *results: Any) -> None:
        request.in_flight -= 1
        try:
            if not request.finished:
                take(*results)
        except NonFiniteRowError as row:
            request.fail(_non_finite(self.model, *row.args))

    def _take_tokens(self, decode: Decode, batch: Batch, outputs: Outputs, index: int) -> None:
        request, sequence, tokens = decode.request, decode.request.sequence, outputs.tokens[index]
        if decode.start != request.first_wanted:  # it was blind, and the batch before it came short
            return
        if (ran := decode.start + len(tokens)) < decode.stop:
            sequence.computed = min(sequence.computed, ran)
        if not tokens:
            return
        scores, rounds = [], self.speculator.rounds(request, batch, outputs, index)
        if outputs.scores and (alternatives := request.options.logprobs) is not None:
            scores = TokenLogprob.many(tokens, Logprobs(*(a[index] for a in outputs.scores)), alternatives)
        if request.grammar and outputs.grammar is not None:
            request.grammar_state = outputs.grammar[index]
        if request.streaming and not batch.prefills:
            self._pass_seconds = outputs.seconds / len(rounds or tokens)
        request.accept(tokens, scores, rounds)
        sequence.sent = len(sequence.ids)

    def _take_rows(self, prefill: Prefill, result: Any) -> None:
        request = prefill.request
        if prefill.wanted and (ids := request.take(prefill.wanted, result)) is not None:
            self.cache.truncate(request.sequence, request.first_wanted + 1)
            request.sequence.ids += ids

    def _vacate(self, request: Request) -> None:
        """What it has computed stays in the prefix cache for as long as there is room."""
        sequence = request.sequence
        assert sequence.slot is not None
        self.running.remove(request)
        heapq.heappush(self._slots, sequence.slot)
        self.cache.rewind(sequence, request.prefill_end)
        self.cache.detach(sequence)
        self.speculator.release(request)

    def _pause(self, request: Request) -> None:
        self._vacate(request)
        self.cache.release(request.sequence)
        insort(self.waiting, request, key=_ARRIVAL)

    def _drop(self, request: Request) -> None:
        if request in self.running:
            self._vacate(request)
        else:
            self.waiting.remove(request)
        self.speculator.forget(request)
        request.sequence.inserts = ()  # a result may be kept long after its images
        if not request.sequence.is_session:
            request.sequence.checkpoints = {}
        notify, request.on_dropped = request.on_dropped, None  # which would keep a cycle alive
        if notify:
            notify()


def _decode(request: GenerateRequest, tokens: int, passes: int) -> Decode:
    sequence, start = request.sequence, request.sequence.computed
    assert sequence.slot is not None
    return Decode(
        request=request,
        slot=sequence.slot,
        start=start,
        stop=start + tokens,
        passes=passes,
        blind=start > request.first_wanted,
        bias=request.bias(start + 1),
        forced=request.output.forced[:MAX_PASSES],
        grammar=request.grammar_state,
        inserts=sequence.inserts,
    )


def _non_finite(model: Model, position: int) -> NonFiniteError:
    """For the logits that follow the token at this position."""
    message = f"the model gave non-finite logits (NaN or infinity) at position {position:,}: "
    message += "its weights may be damaged"
    if model.plan.pools and (format := model.kv_format) not in ("f32", "bf16"):
        message += f", or its keys or values too large for the {format} cache; try kv_format bf16"
    return NonFiniteError(message)
