"""Hands the pool's pages to sequences, which share those that hold a common prefix."""

from collections.abc import Callable, Collection, Mapping

import numpy as np
from jaxtyping import Bool

from jaxir.engine.context import Context
from jaxir.engine.prefixes import Checkpoints, PageTree
from jaxir.ops.cache import PAGE


class Pages:
    """When pages run short, the prefix cache gives up its oldest. Then the sequence that ran longest ago
    gives its own to the cache, and runs again later whatever has been taken from there by then.

    A page that is shared or cached is never written: the writer gets a copy.
    """

    def __init__(self, capacity: int, checkpoints: int, copy: Callable[[int, int], None]) -> None:
        self.capacity = capacity
        self._most_checkpoints = checkpoints
        self._copy = copy
        self._holders: dict[Context, None] = {}  # least recently used first
        self.release_all()

    @property
    def free(self) -> int:
        """The pages that no sequence has, cached or not."""
        return int(np.count_nonzero(self._users == 0))

    @property
    def cached(self) -> int:
        return len(self._tree.pages)

    def fitting(self, stops: Mapping[Context, int]) -> int:
        """How many of the sequences, from the first on, can run up to their stops together."""
        needed, finished = 0, set[int]()
        for count, (context, stop) in enumerate(stops.items()):
            own = set(context.table[0, : context.held // PAGE].tolist()) - {-1}
            needed += int(context.pages_needed(stop).sum()) - len(own & finished)
            if needed > self.capacity:
                return count
            finished |= own
        return len(stops)

    def reserve(self, stops: Mapping[Context, int]) -> None:
        """Give each sequence exactly the pages to run up to its stop. Together they must fit."""
        needed = {context: context.pages_needed(stop) for context, stop in stops.items()}
        for context, entries in needed.items():
            self._take_back(context, ~entries)
        for context, entries in needed.items():
            entries[:, : context.held // PAGE] &= context.table[:, : context.held // PAGE] < 0
            for half, index in np.argwhere(entries).tolist():
                self._own(context, half, index, stops)
            self._used(context)

    def recall(self, context: Context, stop: int) -> int:
        """Take from the cache as much as it has of the ids before `stop`. Gives the positions gained."""
        if not context.shares:
            return 0
        before, private = context.held, None
        length, pages = (
            self._tree.find(context.rope_side, context.keys[:stop]) if self.capacity else (stop, [])
        )
        if context.has_private:
            length, private, context.fork = self._checkpoints.find(context.rope_side, context.keys[:length])
        if length <= before:
            return 0
        self._map(context, pages[: -(-length // PAGE)])
        context.advance(length, private or context.private)
        return length - before

    def remember(self, context: Context, all_of_it: bool = False) -> None:
        """Offer the cache what a sequence holds: its full pages, or also the one that it is still writing."""
        if not context.shares or not context.held:
            return
        ids = context.keys[: context.held]
        if context.has_private:
            self._checkpoints.add(context.rope_side, ids, context.private)
        if self.capacity:
            ids = ids if all_of_it else ids[: len(ids) // PAGE * PAGE]
            self._map(context, self._tree.add(context.rope_side, ids, context.table[0].tolist()))

    def trim(self, context: Context) -> None:
        """Take back what a sequence no longer reads: evicted turns, and what a rewind cut off."""
        self._take_back(context, ~context.pages_needed(context.held))

    def release(self, context: Context) -> None:
        self.remember(context, all_of_it=True)
        context.rewind(0)
        self.trim(context)

    def release_all(self) -> None:
        """Start again, as when the pool's contents are lost."""
        for context in self._holders:
            context.rewind(0)
            context.table[:] = -1
        self._holders.clear()
        self._blank = list(reversed(range(self.capacity)))
        self._users = np.zeros(self.capacity, np.int32)
        self._tree, self._checkpoints = PageTree(self._recycle), Checkpoints(self._most_checkpoints)

    def _own(self, context: Context, half: int, index: int, keep: Collection[Context]) -> None:
        """Make an entry of a sequence's table a page that it alone has."""
        old = int(context.table[half, index])
        while old < 0 or self._users[old] > 1 or old in self._tree.pages:
            if not self._blank:
                self._reclaim(keep)
                continue
            if old >= 0 and index * PAGE < context.held:
                self._copy(old, self._blank[-1])
            self._set(context, half, index, self._blank.pop())
            return

    def _reclaim(self, keep: Collection[Context]) -> None:
        if self._tree.evict(lambda page: not self._users[page]):
            return
        if idle := next((holder for holder in self._holders if holder not in keep), None):
            self.release(idle)
        elif not self._tree.evict(lambda page: True):
            raise AssertionError("the sequences do not fit the pool")

    def _map(self, context: Context, pages: list[int]) -> None:
        for index in np.flatnonzero(context.table[0, : len(pages)] != pages).tolist():
            self._set(context, 0, index, pages[index])

    def _take_back(self, context: Context, entries: Bool[np.ndarray, "halves pages"]) -> None:
        for half, index in np.argwhere(entries & (context.table >= 0)).tolist()[::-1]:
            self._set(context, half, index, -1)
        if context.table.max() < 0:
            self._holders.pop(context, None)

    def _set(self, context: Context, half: int, index: int, page: int) -> None:
        old, context.table[half, index] = int(context.table[half, index]), page
        if page >= 0:
            self._users[page] += 1
            self._holders.setdefault(context)
        if old >= 0:
            self._users[old] -= 1
            self._recycle(old)

    def _recycle(self, page: int) -> None:
        if not self._users[page] and page not in self._tree.pages:
            self._blank.append(page)

    def _used(self, context: Context) -> None:
        if context in self._holders:
            self._holders[context] = self._holders.pop(context)
