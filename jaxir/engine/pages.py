"""Hands the pool's pages to sequences."""

from collections.abc import Mapping

import numpy as np

from jaxir.engine.context import Context


class Pages:
    """When pages run short, the sequence that ran longest ago gives its own up, to be run again later."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._free = list(reversed(range(capacity)))
        self._holders: dict[Context, None] = {}  # least recently used first

    @property
    def free(self) -> int:
        return len(self._free)

    def reserve(self, stops: Mapping[Context, int]) -> None:
        """Give each sequence exactly the pages to run up to its stop. Together they must fit."""
        missing = {}
        for context, stop in stops.items():
            needed = context.pages_needed(stop)
            self._take_back(context, ~needed)
            missing[context] = needed & (context.table < 0)
            self._holders.pop(context, None)
            if needed.any():
                self._holders[context] = None
        shortfall = sum(np.count_nonzero(entries) for entries in missing.values())
        while len(self._free) < shortfall:
            self.release(next(holder for holder in self._holders if holder not in stops))
        for context, entries in missing.items():
            context.table[entries] = [self._free.pop() for _ in range(np.count_nonzero(entries))]

    def trim(self, context: Context) -> None:
        """Take back what a sequence no longer reads: evicted turns, and what a rewind cut off."""
        self._take_back(context, ~context.pages_needed(context.held))

    def release(self, context: Context) -> None:
        context.rewind(0)
        self.trim(context)

    def release_all(self) -> None:
        for context in list(self._holders):
            self.release(context)

    def _take_back(self, context: Context, entries: np.ndarray) -> None:
        self._free += context.table[entries & (context.table >= 0)].tolist()[::-1]
        context.table[entries] = -1
        if context.table.max() < 0:
            self._holders.pop(context, None)
