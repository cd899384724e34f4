"""The merge loop of byte-pair encoding, in O(n log n)."""

import heapq
from collections.abc import Callable, Iterable
from typing import TypeVar

Symbol = TypeVar("Symbol", str, int)


def merge(
    word: Iterable[Symbol], rule: Callable[[Symbol, Symbol], tuple[float, Symbol] | None]
) -> list[Symbol]:
    """Join neighbours for as long as any can be: the lowest rank first, then the leftmost.

    `rule` gives the rank of a pair and what it becomes, or None.
    """
    symbols = dict(enumerate(word))  # by the index where each starts
    length = len(symbols)
    ends = list(range(1, length + 1))
    previous = list(range(-1, length))
    candidates: list[tuple[float, int, int, Symbol]] = []

    def consider(left: int, right: int) -> None:
        if left >= 0 and right < length and (found := rule(symbols[left], symbols[right])):
            heapq.heappush(candidates, (found[0], left, ends[right], found[1]))

    for right in range(1, length):
        consider(right - 1, right)
    while candidates:
        _, left, end, joined = heapq.heappop(candidates)
        right = ends[left]
        if left not in symbols or right >= end or ends[right] != end:
            continue  # one of the two has since been joined to another
        del symbols[right]
        symbols[left], ends[left], previous[end] = joined, end, left
        consider(previous[left], left)
        consider(left, end)
    return list(symbols.values())
