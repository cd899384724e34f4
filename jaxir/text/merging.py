"""The merge loop of byte-pair encoding, in O(n log n).

It serves where the BPE of `tokenizers` does not. That names a merge by its spelling, which two ids of a "bpe"
vocabulary may share. For SentencePiece's vocabularies and Gemma 4's it needs a table of all merges by id,
which takes at least three times as long to build as our codecs do: over a second more at each start of Gemma.
"""

import heapq
from collections.abc import Callable, Iterable
from functools import cache
from typing import TypeVar

Symbol = TypeVar("Symbol", str, int)

WINDOW = 512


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


def merge_long(
    word: str, rule: Callable[[str, str], tuple[float, str] | None], window: int = WINDOW
) -> list[str]:
    """What `merge` gives, a window at a time, so that a word which repeats itself costs little.

    Merged parts make a merged whole exactly when the two pieces at each seam, merged alone, stay as they
    are. The end of a window is left to the next one, which makes that all but certain.
    """
    if len(word) <= window:
        return merge(word, rule)
    merged = cache(lambda part: merge(part, rule))
    pieces: list[str] = []
    at = 0
    while at < len(word):
        part = merged(word[at : at + window])
        if pieces and merged(pieces[-1] + part[0]) != [pieces[-1], part[0]]:
            return merge(word, rule)
        end = len(word) if at + window >= len(word) else at + window * 3 // 4
        for piece in part:
            if at < end:
                pieces.append(piece)
                at += len(piece)
    return pieces
