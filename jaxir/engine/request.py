"""What was asked, and how far it has come."""

import random
import sys
from collections import deque
from collections.abc import Callable, Iterable

import numpy as np
from jaxtyping import Float, Int

from jaxir.engine.batch import Wanted
from jaxir.engine.cache.sequence import Sequence
from jaxir.engine.device.loop import MAX_PASSES
from jaxir.engine.device.sampling import NO_LEGAL_TOKEN, NON_FINITE_LOGITS
from jaxir.engine.inserts import Insert
from jaxir.engine.options import Bias, Options
from jaxir.engine.output import Output
from jaxir.engine.results import Chunk, Completion, FinishReason, Score, TokenLogprob, Usage
from jaxir.engine.speculation.pace import Round
from jaxir.ops.sampling import Logprobs
from jaxir.schema import Grammar

_PASSES_WITH_STOPS = 4  # only the host sees a stop, so a burst may run this far past one


class NonFiniteRowError(Exception):
    """Its argument is the position whose logits were not finite."""


class Request:
    def __init__(self, prompt: list[int] | Sequence) -> None:
        self.prompt = prompt
        """Ids, or a session's sequence, which the request extends."""
        self.sequence = prompt if isinstance(prompt, Sequence) else Sequence(prompt)
        self.inserts: Iterable[Insert] = ()
        self.grammar: Grammar | None = None
        self.first_wanted = 0
        """The first position whose logits it has yet to see. The rows before may come from a cache."""
        self.returns_to: int | None = None
        """A position that it will rewind to."""
        self.longest = len(self.sequence.ids)
        """The most ids that its sequence will have."""
        self.clockless = False
        """Whether its batches must follow from the requests alone, as a job's do on every host."""
        self.finished = False
        """Anyone may set it, to cancel: the scheduler drops the request at its next step."""
        self.error: Exception | None = None
        """What ended this request alone, for whoever waits for it to raise."""
        self.on_dropped: Callable[[], None] | None = None
        """Called once the scheduler is done with it."""
        self.arrival = 0
        self.in_flight = 0
        """The batches that it is in, and whose outputs it has not had."""
        self.cached_tokens: int | None = None
        """Set when it first starts."""

    @property
    def prefill_end(self) -> int:
        return len(self.sequence.ids)

    def fail(self, error: Exception) -> None:
        self.error, self.finished = error, True

    def wanted(self, start: int, stop: int) -> Wanted | None:
        """What it needs of these rows."""
        return None

    def take(self, wanted: Wanted, result: Float[np.ndarray, "rows vocab"] | Logprobs) -> list[int] | None:
        """Accept that. It may give ids to put in place of those after `first_wanted`."""
        raise NotImplementedError


class LogitsRequest(Request):
    """Runs all that a sequence has not computed, and keeps the logits of its `last` so many ids."""

    def __init__(self, sequence: Sequence, last: int, vocab: int) -> None:
        super().__init__(sequence)
        self.first_wanted = self._first = len(sequence.ids) - last
        self.logits = np.empty((last, vocab), np.float32)

    def wanted(self, start: int, stop: int) -> Wanted | None:
        return Wanted(rows) if (rows := range(max(start, self.first_wanted), stop)) else None

    def take(self, wanted: Wanted, result: Float[np.ndarray, "rows vocab"] | Logprobs) -> None:
        rows = wanted.positions
        if not (finite := np.isfinite(result).all(1)).all():
            raise NonFiniteRowError(rows[finite.argmin()])
        self.logits[rows.start - self._first : rows.stop - self._first] = result
        self.first_wanted, self.finished = rows.stop, rows.stop == self.longest


class ScoreRequest(Request):
    """Scores continuations of one context, which is run once for all of them.

    A continuation's last token is never run, so those that differ only there share a run of rows.
    """

    def __init__(
        self, context: Iterable[int], continuations: list[list[int]], alternatives: int | None = None
    ) -> None:
        super().__init__(list(context))
        runs: dict[tuple[int, ...], list[int]] = {}
        for number, ids in enumerate(continuations):
            runs.setdefault(tuple(ids[:-1]), []).append(number)
        self._runs, self._continuations, self._alternatives = deque(runs.items()), continuations, alternatives
        self._logprobs = [np.zeros(len(ids)) for ids in continuations]
        self._greedy = [True] * len(continuations)
        self.token_logprobs: list[list[TokenLogprob]] = [[] for _ in continuations]
        """Filled if `alternatives` is given."""
        self.culprit = 0
        """Which continuation `error` is about."""
        self.first_wanted = self._fork = self.longest - 1
        self.returns_to = self._fork if len(runs) > 1 else None
        self.longest += max(map(len, runs))
        self.sequence.ids += self._runs[0][0]

    @property
    def scores(self) -> list[Score]:
        parts = zip(self._logprobs, self._greedy, self._continuations, strict=True)
        return [Score(float(each.sum()), greedy, ids, self._fork + 1) for each, greedy, ids in parts]

    def wanted(self, start: int, stop: int) -> Wanted | None:
        if not (rows := range(max(start, self.first_wanted), stop)):
            return None
        places = slice(rows.start - self._fork, rows.stop - self._fork)
        return Wanted(rows, [self._continuations[number][places] for number in self._runs[0][1]])

    def take(self, wanted: Wanted, result: Float[np.ndarray, "rows vocab"] | Logprobs) -> list[int] | None:
        rows = wanted.positions
        for index, (number, targets) in enumerate(zip(self._runs[0][1], wanted.targets or (), strict=True)):
            own = Logprobs(*(each[index * len(rows) : (index + 1) * len(rows)] for each in result))
            if not (finite := np.isfinite(own.chosen)).all():
                self.culprit = number
                raise NonFiniteRowError(rows[finite.argmin()])
            self._logprobs[number][rows.start - self._fork : rows.stop - self._fork] = own.chosen
            self._greedy[number] &= own.top_ids[:, 0].tolist() == targets
            if self._alternatives is not None:
                self.token_logprobs[number] += TokenLogprob.many(targets, own, self._alternatives)
        self.first_wanted = rows.stop
        if rows.stop < len(self.sequence.ids):
            return None
        self._runs.popleft()
        self.first_wanted, self.finished = self._fork, not self._runs
        return list(self._runs[0][0]) if self._runs else None


class GenerateRequest(Request):
    """Only decoding samples, so prefill leaves the newest id to that."""

    def __init__(
        self,
        prompt: list[int] | Sequence,
        options: Options,
        output: Output,
        ctx: int,
        streaming: bool,
        entropy: random.Random | None = None,
    ) -> None:
        super().__init__(prompt)
        self.prompt_length = len(self.sequence.ids)
        self.first_wanted = self.prompt_length - 1
        self.longest = (
            ctx if options.max_tokens is None else min(ctx, self.prompt_length + options.max_tokens)
        )
        self.unseeded = options.seed is None
        self.options, self.grammar = options.seeded(entropy or random.SystemRandom()), options.schema
        self.output = output
        self.streaming = streaming
        self.grammar_state: Int[np.ndarray, " grammar_state"] | None = None
        self.chunks: deque[Chunk] = deque()
        """One for each token of a stream, and otherwise one in all."""
        self.rounds: list[Round] | None = None
        """Set it to a list to keep a record of the passes that speculate."""
        self._early_bias = options.bias.shunning(output.end_ids) if options.min_tokens else options.bias
        self._passes = self._drafted = self._accepted = 0
        self._shown = self.prompt_length
        self._scores: list[TokenLogprob] = []
        if self.prompt_length == self.longest or not self.may_pass:
            self._queue("length")

    @property
    def completion(self) -> Completion:
        return Completion.of(self.chunks)

    @property
    def prefill_end(self) -> int:
        return self.first_wanted

    @property
    def may_pass(self) -> int:
        """How many passes the device may make before the host has to see their tokens."""
        most = _PASSES_WITH_STOPS if self.options.stop else MAX_PASSES
        return most if self.options.max_passes is None else min(most, self.options.max_passes - self._passes)

    @property
    def may_draft(self) -> int:
        return sys.maxsize if self.options.max_drafted is None else self.options.max_drafted - self._drafted

    @property
    def predictable(self) -> bool:
        """Whether no token can change how the later ones are drawn."""
        return self.options.max_passes is None and not self.output.forced and self.output.room == sys.maxsize

    def room(self, length: int) -> int:
        """How many tokens the device may draw after so many ids, before the host has to see them."""
        early = self.prompt_length + self.options.min_tokens
        stop = early if length < early < self.longest else self.longest
        room = min(stop - length, self.output.room)
        return min(room, MAX_PASSES) if self.output.forced else room

    def bias(self, length: int) -> Bias:
        return (
            self._early_bias if length < self.prompt_length + self.options.min_tokens else self.options.bias
        )

    def accept(self, tokens: list[int], scores: list[TokenLogprob], rounds: list[Round] | None) -> None:
        """Add the tokens that belong to the result. Without `rounds`, each took a pass."""
        ids, fault = self.sequence.ids, tokens[-1] if tokens[-1] < 0 else 0
        drawn, taken = tokens[:-1] if fault else tokens, 0
        if scores and (forced := drawn[: len(self.output.forced)]):
            scores = [TokenLogprob(token, 0.0, {}) for token in forced] + scores[len(forced) :]
        while taken < len(drawn) and not self.output.stopped:
            if taken:
                self._queue()
            count = self.output.push(drawn[taken : taken + 1] if self.streaming else drawn)
            ids += drawn[taken : taken + count]
            self._scores += scores[taken : taken + count]
            taken += count
        self.first_wanted = len(ids) - 1
        self._count(taken, rounds)
        if self.output.stopped:
            self._queue("stop")
        elif not fault and (len(ids) == self.longest or not self.may_pass):
            self._queue("length")
        elif self.streaming and taken:
            self._queue()
        if fault == NO_LEGAL_TOKEN and not self.finished:
            self._queue("error")
        if fault == NON_FINITE_LOGITS and not self.finished:
            raise NonFiniteRowError(self.first_wanted)

    def _count(self, taken: int, rounds: list[Round] | None) -> None:
        if rounds is None:
            self._passes += taken
        for each in rounds or ():
            if taken > 0:
                self._passes += 1
                self._drafted += len(each.tokens) - 1
                self._accepted += min(len(each.emitted), taken) - 1
                if self.rounds is not None:
                    self.rounds.append(each)
            taken -= len(each.emitted)

    def _queue(self, reason: FinishReason | None = None) -> None:
        ids, usage = self.sequence.ids, None
        if reason:
            sizes = self.prompt_length, len(ids) - self.prompt_length, self.cached_tokens or 0
            usage = Usage(*sizes, self._passes, self._drafted, self._accepted)
        scores = None if self.options.logprobs is None else self._scores
        self.chunks.append(self.output.chunk(ids[self._shown :], scores, reason, usage))
        self._shown, self._scores = len(ids), []
        self.finished |= reason is not None
