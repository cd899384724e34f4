"""Scores continuations of one context, which is run once for all of them."""

from collections.abc import Sequence

import numpy as np

from jaxir.engine.context import Context
from jaxir.engine.results import Score, TokenLogprob
from jaxir.engine.runner import Runner
from jaxir.engine.work import Work
from jaxir.ops.sampling import Logprobs


class Scoring(Work):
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
