"""What a draft's rows, branches and levels cost on this device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxir.engine.device.proposals import Drafting
from jaxir.engine.speculation.drafters import host_tree

_LEAST = 0.04  # timing is noisy, and nothing is free
_MARGIN = 0.2  # against that noise, where the other choice is a plain pass that risks nothing
_SECONDS, _LEAST_ROUNDS, _MOST_ROUNDS = 0.6, 2, 7


class Costs(NamedTuple):
    """Times, as multiples of a plain pass over the same batch."""

    rows: tuple[float, ...]
    """Of a pass over chains of 1, 2, ... nodes."""
    branch: float
    level: float
    """Of one pass of the draft model."""

    @staticmethod
    def assumed(size: int, row: float = 0.11, has_model: bool = True) -> "Costs":
        """`row` is the cost of one for every sequence. The default is that of a lone sequence on a CPU."""
        first = 1.05 if has_model else 1 + _MARGIN
        return Costs((1.0, *(first + min(row, 1) * n for n in range(1, size))), 0.05, 0.15)

    def repaid_by(self, chance: float) -> bool:
        """Whether a chain of some length gains, if each of its tokens has this chance."""
        return bool((np.cumsum(chance ** np.arange(len(self.rows))) > self.rows).any())


def measure(real: Drafting, has_model: bool, seconds: Callable[[Drafting, int], float]) -> Costs:
    """Time a burst's own program on its own sequences, with made-up drafts.

    `seconds` runs no pass or one.
    """
    batch, size = real.given.tokens.shape

    def every(value: Any, dtype: type = np.int32) -> Any:
        return np.full(batch, value, dtype)

    def given(parents: Sequence[int]) -> Drafting:
        tree = jax.tree.map(lambda a: np.stack([a] * batch), host_tree(range(len(parents)), parents, size))
        off = every(False, bool)
        return real._replace(
            budget=every(size), by_model=off, by_ngram=off, grammar_trust=every(0, np.float32), given=tree
        )

    counts = sorted({1, 2, 4, size})
    cases = [given(range(-1, count - 1)) for count in counts]
    if has_model:
        three_deep = real.shape._replace(
            width=every(1), depth=every(3), nodes=every(3), priced=every(False, bool)
        )
        cases += [given([-1, 0, 0, 0]), cases[0]._replace(by_model=real.by_model, shape=three_deep)]
    seconds(cases[0], 1)  # which compiles
    trip = min(seconds(cases[0], 0) for _ in range(3))  # to the host, which a burst's passes share
    rounds: list[list[float]] = []
    while len(rounds) < _LEAST_ROUNDS or (len(rounds) < _MOST_ROUNDS and np.sum(rounds) < _SECONDS):
        rounds.append([max(seconds(case, 1) - trip, trip / 10) for case in cases])
    times = np.median(rounds, 0)
    times /= times[0]
    rows = np.maximum.accumulate(np.interp(np.arange(1, size + 1), counts, times[: len(counts)]))
    rows = 1 + np.cumsum([0, *np.maximum(np.diff(rows), _LEAST)])
    branch, level = (
        np.maximum((times[-2:] - rows[3]) / (2, 3), _LEAST).tolist() if has_model else (_LEAST, 0.0)
    )
    return Costs((1.0, *(rows[1:] + (0 if has_model else _MARGIN)).tolist()), branch, level)
