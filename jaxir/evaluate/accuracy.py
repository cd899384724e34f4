"""Accuracies, and differences between them, with 95% intervals."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Marks = Float[np.ndarray, " questions"]
"""From 0 to 1 for each question, and NaN for one that was not graded."""

_Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    questions: int


def accuracy(correct: float, count: int) -> Estimate:
    """With Wilson's interval. That is wider than need be where questions earn shares of a mark."""
    share, pull = correct / count, _Z**2 / count
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Estimate(share, max(centre - half, 0.0), min(centre + half, 1.0), count)


def paired_difference(marks: Marks, reference: Marks) -> Estimate | None:
    """The mean gain over the reference, on the questions that both have marks for. None if there are none.

    The interval is Bonett and Price's: Wald's, with one more question won and one more lost. So it does not
    shrink to a point when the two agree on every question.
    """
    gains = marks - reference
    if not len(gains := gains[~np.isnan(gains)]):
        return None
    padded = np.append(gains, [1, -1])
    centre, half = float(padded.mean()), _Z * math.sqrt(padded.var() / len(padded))
    return Estimate(float(gains.mean()), max(centre - half, -1.0), min(centre + half, 1.0), len(gains))
