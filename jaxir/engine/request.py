"""What was asked, and how far it has come."""

import sys
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from jaxir.engine.burst import MAX_PASSES
from jaxir.engine.context import Context
from jaxir.engine.inserts import Insert
from jaxir.engine.options import Options
from jaxir.engine.output import Output
from jaxir.engine.results import Chunk, Completion, FinishReason, Score, TokenLogprob, Usage
from jaxir.engine.runner import Runner
from jaxir.engine.speculation.pace import Round
from jaxir.engine.steering import NO_LEGAL_TOKEN, NON_FINITE_LOGITS
from jaxir.ops.grammar import STATE_SIZE
from jaxir.ops.sampling import Logprobs

_PASSES_WITH_STOPS = 4  # only the host sees a stop, so a burst may run this far past one


class Request:
    def __init__(self, prompt: Sequence[int] | Context) -> None:
        self.prompt = prompt
        """Ids, or a session's sequence, which the work extends."""
        self.inserts: Sequence[Insert] = ()
        self.cached_tokens = 0
        self.finished = False
        """Anyone may set it, to cancel: the scheduler drops the work at its next step."""
        self.error: Exception | None = None
        """What ended this work alone, for whoever waits for it to raise."""
        self.on_dropped: Callable[[], None] | None = None
        """Called once the scheduler is done with it."""

    def fail(self, error: Exception) -> None:
        self.error, self.finished = error, True


class GenerateRequest(Request):
    def __init__(
        self, prompt: Sequence[int] | Context, options: Options, output: Output, ctx: int, streaming: bool
    ) -> None:
        super().__init__(prompt)
        self.prompt_length = self.length = prompt.length if isinstance(prompt, Context) else len(prompt)
        self.unseeded = options.seed is None
        self.options = options.seeded()
        self.output = output
        self.streaming = streaming
        self.grammar_state = np.zeros(STATE_SIZE, np.int32)
        self.chunks: deque[Chunk] = deque()
        self.rounds: list[Round] | None = None
        """Set it to a list to keep a record of the passes."""
        self._passes = self._drafted = self._accepted = 0
        self._longest = ctx if options.max_tokens is None else min(ctx, self.length + options.max_tokens)
        if self.length == self._longest or not self.may_pass:
            self._queue([], [], "length")

    @property
    def completion(self) -> Completion:
        return Completion.of(self.chunks)

    @property
    def too_short(self) -> bool:
        return self.length - self.prompt_length < self.options.min_tokens

    @property
    def may_pass(self) -> int:
        """How many passes the device may make before the host has to see their tokens."""
        most = _PASSES_WITH_STOPS if self.options.stop else MAX_PASSES
        return most if self.options.max_passes is None else min(most, self.options.max_passes - self._passes)

    @property
    def may_draft(self) -> int:
        return sys.maxsize if self.options.max_drafted is None else self.options.max_drafted - self._drafted

    def room(self, context: Context) -> int:
        """How many tokens the device may draw before the host has to see them.

        Past a LongRoPE switch, the sequence has to be run again.
        """
        stops = [self._longest, *(at + 1 for at in context.plan.rope_switches)]
        stops.append(self.prompt_length + self.options.min_tokens)
        limits = [stop - self.length for stop in stops if stop > self.length]
        return min(*limits, MAX_PASSES if self.output.forced else sys.maxsize, self.output.room)

    def accept(self, rounds: Sequence[Round], scores: list[TokenLogprob]) -> None:
        """Queue a chunk for each token that belongs to the result, which `length` then counts."""
        remaining_scores = iter(scores)
        for each in rounds:
            if self.finished:
                return
            self._passes += 1
            self._drafted += len(each.tokens) - 1
            if self.rounds is not None:
                self.rounds.append(each)
            for index, token in enumerate(each.emitted, 1):
                if token == NON_FINITE_LOGITS:
                    return
                if token == NO_LEGAL_TOKEN:
                    self._queue([], [], "error")
                    return
                self._accepted += index > 1
                score = next(remaining_scores, None)
                score = TokenLogprob(token, 0.0, {}) if self.output.forced or not score else score
                self.length += self.output.push([token])
                last = self.length == self._longest or (index == len(each.emitted) and not self.may_pass)
                self._queue([token], [score], "stop" if self.output.stopped else "length" if last else None)
                if self.finished:
                    return

    def _queue(self, tokens: list[int], scores: list[TokenLogprob], reason: FinishReason | None) -> None:
        sizes = self.prompt_length, self.length - self.prompt_length, self.cached_tokens
        usage = Usage(*sizes, self._passes, self._drafted, self._accepted) if reason else None
        wanted = None if self.options.logprobs is None else scores
        self.chunks.append(self.output.chunk(tokens, wanted, reason, usage))
        self.finished |= reason is not None


class ScoreRequest(Request):
    """A continuation's last token is never run, so those that differ only there share all their rows."""

    def __init__(
        self, context: Sequence[int], continuations: Sequence[list[int]], alternatives: int | None = None
    ) -> None:
        super().__init__(context)
        self._start = len(context)
        self._continuations = continuations
        self._runs: dict[tuple[int, ...], list[int]] = {}
        for number, ids in enumerate(continuations):
            self._runs.setdefault(tuple(ids[:-1]), []).append(number)
        self._logprobs = [np.zeros(len(ids)) for ids in continuations]
        self._greedy = [np.zeros(len(ids), bool) for ids in continuations]
        self._alternatives = alternatives
        self.token_logprobs: list[list[TokenLogprob]] = [[] for _ in continuations]
        """Filled if `alternatives` is given."""
        self.culprit = 0
        """Which continuation `error` is about."""
        self._next_row = self._start - 1
        self.longest = self._start + max(map(len, self._runs))
        """The most ids that its sequence will have."""

    @property
    def scores(self) -> list[Score]:
        parts = zip(self._logprobs, self._greedy, self._continuations, strict=True)
        return [Score(float(each.sum()), bool(greedy.all()), ids, self._start) for each, greedy, ids in parts]

    def prepare(self, context: Context) -> int:
        """Give the sequence the present run's ids. Says from which position on rows are needed."""
        if context.length == self._start:
            context.append(next(iter(self._runs)))
        return self._next_row

    def advance(self, runner: Runner, context: Context) -> None:
        """Run one chunk of the prepared sequence."""
        run, numbers = next(iter(self._runs.items()))
        fork, start = self._start - 1, context.held
        # A recurrence can come back to the fork only if a chunk ended there.
        pauses = start < fork and len(self._runs) > 1 and context.has_private
        hidden = runner.prefill(context, fork if pauses else context.length)
        if rows := range(max(start, self._next_row), context.held):
            places = slice(rows.start - fork, rows.stop - fork)
            targets = np.array([self._continuations[number][places] for number in numbers], np.int32)
            scored = runner.score(hidden, np.tile(rows, len(numbers)) - start, targets.ravel())
            for index, number in enumerate(numbers):
                own = Logprobs(*(each[index * len(rows) : (index + 1) * len(rows)] for each in scored))
                if not (finite := np.isfinite(own.chosen)).all():
                    self.culprit = number
                    self.fail(runner.non_finite(rows[finite.argmin()]))
                    return
                self._logprobs[number][places] = own.chosen
                self._greedy[number][places] = own.top_ids[:, 0] == targets[index]
                if self._alternatives is not None:
                    self.token_logprobs[number] += TokenLogprob.many(
                        targets[index].tolist(), own, self._alternatives
                    )
            self._next_row = context.held
        if context.held == context.length:
            del self._runs[run]
            self.finished, self._next_row = not self._runs, fork
            if self._runs:
                context.truncate(self._start)
