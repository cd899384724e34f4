"""Cuts a window's tokens into segments, and finds where the next window starts."""

from itertools import pairwise
from typing import NamedTuple


class Span(NamedTuple):
    start: int
    end: int
    """In ticks from the window's start."""
    tokens: list[int]


def cut(tokens: list[int], zero: int, ticks: int) -> tuple[list[Span], int]:
    """The whole segments, and the ticks that they account for. `zero` is the first timestamp's id.

    Two times in a row part segments. One left open was cut by the window's edge, and is heard again.
    """
    is_time = [token >= zero for token in tokens]
    edges = [place for place in range(1, len(tokens)) if is_time[place - 1] and is_time[place]]
    is_whole = is_time[-2:] == [False, True]
    if not edges and not is_whole:
        return [Span(tokens[0] - zero, ticks, tokens)], ticks
    ends = [*edges, len(tokens)] if is_whole else edges
    spans = [Span(tokens[a] - zero, tokens[b - 1] - zero, tokens[a:b]) for a, b in pairwise([0, *ends])]
    return spans, ticks if is_whole else spans[-1].end
