"""Which pages a sequence needs in each group of layers."""

from collections.abc import Iterator

from jaxir.engine.cache.sequence import Entry, Sequence
from jaxir.ops.cache import PAGE
from jaxir.trace.plan import Plan


def pages_of(cells: range) -> range:
    return range(cells.start // PAGE, -(-cells.stop // PAGE)) if cells else range(0)


def peak_pages(plan: Plan, ctx: int, rows: int) -> dict[str, int]:
    """The most of each pool that a sequence of `ctx` tokens holds, if it runs `rows` at a time."""
    peaks, whole = dict.fromkeys(plan.pools, 0), len(pages_of(range(ctx)))
    for group in plan.page_groups:
        windowed = len(pages_of(range(group.sinks))) + len(pages_of(range(group.window + rows))) + 1
        peaks[group.pool] += min(windowed, whole) if group.window else whole * (1 + group.by_turns)
    return peaks


class Layout:
    """A position's cell is its own number. With turns, a table has two halves: see `table_width`."""

    def __init__(self, plan: Plan, ctx: int) -> None:
        self.plan = plan
        self.half = len(pages_of(range(ctx)))
        """The entries in half a table."""
        self.has_turns = plan.has_turns
        self.has_windows = any(group.window for group in plan.page_groups)
        self._evicts = self.has_turns and all(
            slot["evict"] for slot in plan.document.slots.values() if slot.kind == "kv"
        )

    def cells(self, sequence: Sequence, start: int, stop: int) -> Iterator[tuple[int, range]]:
        """In each page group, the cells that running from `start` to `stop` reads or writes."""
        for number, group in enumerate(self.plan.page_groups):
            if group.by_turns:
                yield number, range(self._states(sequence, stop))
                yield number, self._text(self.oldest_text(sequence, start), stop)
            elif group.window:
                yield number, range(min(group.sinks, stop))
                yield number, range(max(start - group.window + 1, 0), stop)
            else:
                yield number, range(stop)

    def entries(self, sequence: Sequence, start: int, stop: int) -> set[Entry]:
        """The pages of those cells."""
        return {(group, i) for group, cells in self.cells(sequence, start, stop) for i in pages_of(cells)}

    def written(self, sequence: Sequence, stop: int, ahead: int) -> Iterator[Entry]:
        """The pages that running on to `stop` writes, and to `ahead` in groups that keep every page."""
        start = sequence.computed
        for number, group in enumerate(self.plan.page_groups):
            if group.by_turns:
                states = range(self._states(sequence, start), self._states(sequence, stop))
                indices = [*pages_of(states), *pages_of(self._text(start, stop))]
            else:
                indices = [*pages_of(range(start, stop if group.window else max(stop, ahead)))]
            for index in indices:
                yield number, index

    def passed(self, sequence: Sequence) -> list[Entry]:
        """Its pages that no later row sees. Its newest id may yet be run again."""
        passed, position = [], min(sequence.computed, len(sequence.ids) - 1)
        if self.has_turns:
            needed = self.entries(sequence, min(sequence.computed, len(sequence.ids)), sequence.computed)
            passed = [e for e in sequence.pages if self.plan.page_groups[e[0]].by_turns and e not in needed]
        for number, group in enumerate(self.plan.page_groups):
            index = (position - group.window + 1) // PAGE - 1
            while group.window and index * PAGE >= group.sinks and (number, index) in sequence.pages:
                passed.append((number, index))
                index -= 1
        return passed[::-1]

    def place(self, group: int, index: int) -> tuple[int, int]:
        """An entry in terms that do not depend on the context: the number of half a table, and an index."""
        return group * (1 + self.has_turns) + index // self.half, index % self.half

    def oldest_text(self, sequence: Sequence, computed: int) -> int:
        """The first position whose row is still held, state rows apart."""
        return self.turn_start(sequence, computed) if self._evicts and sequence.evicts else 0

    def turn_start(self, sequence: Sequence, position: int) -> int:
        """The position after the last complete state block among the first `position` ids."""
        ids, block = sequence.ids, list(range(self.plan.vocab, self.plan.vocab + self.plan.state_tokens))
        ends = range(min(position, len(ids)), len(block) - 1, -1) if block else ()
        return next((end for end in ends if ids[end - len(block) : end] == block), 0)

    def _states(self, sequence: Sequence, stop: int) -> int:
        vocab = self.plan.vocab
        return sum(token >= vocab for token in sequence.ids[:stop])

    def _text(self, start: int, stop: int) -> range:
        return range(self.half * PAGE + start, self.half * PAGE + stop)
