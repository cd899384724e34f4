"""Decides which rows run next, and takes in what they gave. It never touches the device."""

from collections.abc import Callable, Iterable
from typing import Any

from jaxir.engine.batch import Batch, Budget, Capacity, Decode, Outputs, Prefill
from jaxir.engine.cache.manager import Cache
from jaxir.engine.choice import Choice, Grammars
from jaxir.engine.device.loop import MAX_PASSES
from jaxir.engine.request import GenerateRequest, NonFiniteRowError, Request
from jaxir.engine.results import TokenLogprob
from jaxir.engine.roster import Roster
from jaxir.engine.speculation.speculator import Speculator
from jaxir.errors import NonFiniteError
from jaxir.ops.sampling import Logprobs
from jaxir.trace.model import Model

# Between the updates of a stream, where passes are shorter. Each trip to the host costs, and more for many.
_STREAM_SECONDS, _MOST_STREAM_SECONDS = 0.08, 0.16


class Scheduler:
    def __init__(self, model: Model, cache: Cache, speculator: Speculator, capacity: Capacity) -> None:
        self.model, self.cache, self.speculator, self.capacity = model, cache, speculator, capacity
        self.roster = Roster(cache, speculator, capacity.sequences)
        self.grammar_rows: int | None = None
        """If set, the running requests' grammars must fit tables of this size. Each must fit alone."""
        self._pass_seconds = _STREAM_SECONDS
        self._streams_left_out = False

    def schedule(self) -> Batch:
        """The next batch, which it takes to have run from now on. It is empty if nothing can run yet."""
        self.roster.tidy()
        choice = Choice(self.roster, self.cache, self.speculator, self.capacity, self._grammars_fit)
        if choice.prefills and not (self._streams_left_out and choice.ready):
            batch = self._ragged(choice.prefills, list(choice.ready), choice.riders)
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
        self.roster.tidy()

    def _grammars_fit(self, grammars: Grammars) -> bool:
        most = self.grammar_rows
        return not most or self.model.lexicon.vocabulary.rows([*grammars, None]) <= most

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
