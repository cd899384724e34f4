"""Hands one model's pages to sequences, and notes what the runner must do about it."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple
from weakref import WeakSet

from jaxir.engine.cache.layout import Layout, pages_of
from jaxir.engine.cache.pages import Pages
from jaxir.engine.cache.prefixes import Checkpoints, Node, PageTree
from jaxir.engine.cache.sequence import Changes, Checkpoint, Copy, Entry, Sequence
from jaxir.ops.cache import PAGE
from jaxir.trace.plan import Plan

_SESSION_CHECKPOINTS, _REQUEST_CHECKPOINTS = 4, 1


class CacheSize(NamedTuple):
    ctx: int
    pages: Mapping[str, int]
    """In each pool."""
    spare: Mapping[str, int]
    """How many of them the prefix cache may fill, beyond those that sequences have needed."""
    checkpoints: int
    shares: int = 1
    """The devices among which each pool's pages are divided."""


class Hit(NamedTuple):
    """What the prefix cache has for a sequence."""

    position: int
    nodes: list[Node]
    checkpoint: Checkpoint | None


class Cache:
    """A page that another sequence reads is never written: the writer gets a copy."""

    def __init__(self, plan: Plan, size: CacheSize) -> None:
        self.plan, self.size, self.layout = plan, size, Layout(plan, size.ctx)
        self._has_state = plan.has_state
        self._sequences = WeakSet[Sequence]()
        self.reset()

    def reset(self) -> None:
        """Start again, as when the device's state is lost."""
        for sequence in self._sequences:
            sequence.computed, sequence.slot, sequence.pages, sequence.checkpoints = 0, None, {}, {}
        size = self.size
        self.pools = {name: Pages(count, size.spare[name], size.shares) for name, count in size.pages.items()}
        self._pools = [self.pools[group.pool] for group in self.plan.page_groups]
        self._tree, self._checkpoints = PageTree(self._pools), Checkpoints(self.size.checkpoints)
        self._idle: dict[Sequence, None] = {}  # sessions with pages and no slot, least recently used first
        self._changes, self._after_batch = Changes(), Changes()

    def session(self, evicts: bool) -> Sequence:
        """With windows it has a scope of its own, where what it has passed stays while there is room."""
        session = Sequence(scope=None, evicts=evicts)
        session.scope = session if self.layout.has_windows else None
        self._sequences.add(session)
        return session

    def take_changes(self) -> Changes:
        """Those that come before the next batch."""
        changes, self._changes, self._after_batch = self._changes, self._after_batch, Changes()
        return changes

    def find(self, sequence: Sequence, limit: int) -> Hit:
        """As much as there is of the rows before `limit`."""
        if (root := self._root(sequence)) is None or not limit:
            return Hit(0, [], None)
        keys = sequence.keys(0, limit)
        length, nodes = self._tree.find(root, keys) if self._pools else (limit, [])

        def first_gap(position: int) -> int | None:
            cells = self.layout.cells(sequence, position, position)
            return min(
                (i for g, each in cells for i in pages_of(each) if g not in nodes[i].pages), default=None
            )

        if not self._has_state:
            while (gap := first_gap(length)) is not None:
                length = gap * PAGE
            return Hit(length, nodes, None)
        saved, sequence.fork = self._checkpoints.find(root, keys[:length])
        saved |= {at: each for at, each in sequence.checkpoints.items() if at <= length}
        position = next((at for at in sorted(saved, reverse=True) if first_gap(at) is None), 0)
        return Hit(position, nodes, saved.get(position))

    def resume(self, sequence: Sequence, hit: Hit) -> None:
        """For a sequence that has computed nothing."""
        if not hit.position:
            return
        self.release(sequence)
        self._sequences.add(sequence)
        for group, index in self.layout.entries(sequence, hit.position, hit.position):
            self._pools[group].share(page := hit.nodes[index].pages[group])
            self._set(sequence, (group, index), page)
        sequence.computed = hit.position
        if hit.checkpoint:
            self._keep(sequence, hit.checkpoint)
            self._load(sequence)
            self._remember(sequence)  # as the most recently used

    def reserve(self, sequence: Sequence, stop: int, ahead: int = 0, spare: int = 0) -> bool:
        """Give it pages to run up to `stop`, if there are enough and each group has `spare` more.

        Idle sessions give theirs up. See `Layout.written` for `ahead`.
        """
        if sequence.slot is None:
            self._sequences.add(sequence)
        return self._allot(sequence, self._wanted(sequence, stop, ahead), spare)

    def adopt(self, session: Sequence, entries: Collection[Entry], checkpoint: Checkpoint | None) -> bool:
        """Give an empty session these pages, if there are enough. The caller fills them, for all its ids."""
        if not self._allot(session, sorted(entries), 0):
            return False
        session.computed = len(session.ids)
        if checkpoint:
            self._keep(session, checkpoint)
        self.detach(session)
        return True

    def would_fit(
        self, sequence: Sequence, stop: int, ahead: int, spare: int, without: list[Sequence]
    ) -> bool:
        """Whether `reserve` would succeed, once these sequences were released."""
        return self._fits(sequence, self._wanted(sequence, stop, ahead), spare, without)

    def attach(self, sequence: Sequence, slot: int) -> None:
        sequence.slot, sequence.sent = slot, 0
        self._sequences.add(sequence)
        self._idle.pop(sequence, None)
        self._changes.adapters[slot] = sequence.adapter
        self._changes.pages.update(((slot, entry), page) for entry, page in sequence.pages.items())
        self._load(sequence)

    def detach(self, sequence: Sequence) -> None:
        """Take its slot. A session keeps its pages, and any other leaves them to the prefix cache."""
        if sequence.slot is not None:
            self._save(sequence, self._changes)
        sequence.slot = None
        if not sequence.is_session:
            self.release(sequence)
        elif sequence.pages:
            self._drop_unseen(sequence)
            self._idle[sequence] = None

    def advance(self, sequence: Sequence, stop: int) -> None:
        """Note that the next batch runs it up to `stop`. All pages for it must be reserved by now."""
        assert sequence.slot is not None
        if sequence.sent < len(sequence.ids):
            self._changes.ids[sequence.slot] = sequence.sent, sequence.ids[sequence.sent :]
        sequence.computed, sequence.sent = stop, len(sequence.ids)
        if self.layout.has_windows or self.layout.has_turns:
            self._drop(sequence, self.layout.passed(sequence))

    def advance_prompt(self, sequence: Sequence, stop: int, checkpoint: bool = True) -> None:
        """The same, and offer those rows to the prefix cache at once."""
        sequence.computed = stop
        if checkpoint:
            self._save(sequence, self._after_batch)
        self._remember(sequence)
        self.advance(sequence, stop)

    def settle(self, sequence: Sequence, position: int) -> None:
        """Rewind, to the start if its length now chooses other LongRoPE factors than its rows were given."""
        if switches := self.plan.rope_switches:
            side = sum(len(sequence.ids) > switch for switch in switches)
            if side != sequence.rope_side:
                self.release(sequence)
                sequence.rope_side, sequence.checkpoints = side, {}
        self.rewind(sequence, position)

    def rewind(self, sequence: Sequence, position: int) -> None:
        """Hold no more than `position`, and less where the state cannot resume from there."""
        if sequence.checkpoints:
            sequence.checkpoints = {at: each for at, each in sequence.checkpoints.items() if at <= position}
        if position >= sequence.computed:
            return
        layout, oldest = self.layout, self.layout.oldest_text(sequence, sequence.computed)
        places = (
            [0, *sequence.checkpoints]
            if self._has_state
            else [layout.turn_start(sequence, position), position]
        )
        position = max(at for at in places if at >= oldest or at == layout.turn_start(sequence, at))
        if layout.has_windows and not layout.entries(sequence, position, position) <= sequence.pages.keys():
            self.release(sequence)  # the prefix cache may still have what its windows passed
            return
        sequence.computed, sequence.appends = position, False
        self._drop_unseen(sequence)
        self._load(sequence)

    def truncate(self, sequence: Sequence, length: int) -> None:
        self.rewind(sequence, length)
        del sequence.ids[length:]
        sequence.sent = min(sequence.sent, length)
        if not length and sequence.scope is sequence:
            for side in range(len(self.plan.rope_switches) + 1):
                self._tree.forget((sequence, sequence.adapter, side))

    def release(self, sequence: Sequence) -> None:
        """Leave its pages to the prefix cache, which gives up the last of them first."""
        self._remember(sequence)
        self._drop(sequence, sorted(sequence.pages, key=lambda entry: -entry[1]))
        sequence.computed, sequence.appends = 0, False
        self._idle.pop(sequence, None)
        self._load(sequence)

    def _root(self, sequence: Sequence) -> Hashable | None:
        if sequence.scope is None or self.layout.has_turns:
            return None
        return sequence.scope, sequence.adapter, sequence.rope_side

    def _remember(self, sequence: Sequence) -> None:
        if not sequence.computed or (root := self._root(sequence)) is None:
            return
        keys = sequence.keys(0, sequence.computed)
        if self._pools:
            self._tree.add(root, keys, sequence.pages)
        if not sequence.is_session and (checkpoint := sequence.checkpoints.get(len(keys))):
            self._checkpoints.add(root, keys, checkpoint)

    def _allot(self, sequence: Sequence, wanted: list[Entry], spare: int) -> bool:
        while wanted and not self._fits(sequence, wanted, spare, ()):
            if not (idle := next((each for each in self._idle if each is not sequence), None)):
                return False
            self.release(idle)
        for entry in sorted(wanted, key=lambda entry: entry not in sequence.pages):  # copies free pages
            pool, old = self._pools[entry[0]], sequence.pages.get(entry)
            if old is not None:
                pool.drop(old)
            self._set(sequence, entry, page := pool.take())
            if old not in (None, page):
                self._changes.copies.append(Copy(self.plan.page_groups[entry[0]].pool, old, page))
        sequence.appends = True
        return True

    def _wanted(self, sequence: Sequence, stop: int, ahead: int) -> list[Entry]:
        """The entries that need a page, or a copy of theirs."""
        wanted = []
        for entry in self.layout.written(sequence, stop, ahead):
            pool, page = self._pools[entry[0]], sequence.pages.get(entry)
            if page is None or pool.users[page] > 1 or (page in pool.cached and not sequence.appends):
                wanted.append(entry)
        return wanted

    def _fits(
        self, sequence: Sequence, wanted: list[Entry], spare: int, without: Collection[Sequence]
    ) -> bool:
        room = {pool: pool.free - spare * self._pools.count(pool) for pool in self.pools.values()}
        leaving = Counter((self._pools[g], page) for each in without for (g, _), page in each.pages.items())
        for (pool, page), count in leaving.items():
            room[pool] += pool.users[page] == count
        for entry in wanted:
            pool, own = self._pools[entry[0]], sequence.pages.get(entry)
            room[pool] -= own is None or pool.users[own] - leaving[pool, own] > 1
        return min(room.values(), default=0) >= 0

    def _set(self, sequence: Sequence, entry: Entry, page: int) -> None:
        sequence.pages[entry] = page
        if sequence.slot is not None:
            self._changes.pages[sequence.slot, entry] = page

    def _drop(self, sequence: Sequence, entries: list[Entry]) -> None:
        for entry in entries:
            self._pools[entry[0]].drop(sequence.pages.pop(entry))

    def _drop_unseen(self, sequence: Sequence) -> None:
        """What lies past its end, and evicted turns."""
        needed = self.layout.entries(
            sequence, 0 if self.layout.has_windows else sequence.computed, sequence.computed
        )
        self._drop(sequence, [entry for entry in sequence.pages if entry not in needed])

    def _save(self, sequence: Sequence, changes: Changes) -> None:
        if self._has_state and sequence.computed and sequence.computed not in sequence.checkpoints:
            assert sequence.slot is not None
            self._keep(sequence, checkpoint := Checkpoint())
            changes.saves.append((sequence.slot, checkpoint))

    def _keep(self, sequence: Sequence, checkpoint: Checkpoint) -> None:
        earlier = sorted(item for item in sequence.checkpoints.items() if item[0] < sequence.computed)
        most = _SESSION_CHECKPOINTS if sequence.is_session else _REQUEST_CHECKPOINTS
        sequence.checkpoints = dict([*earlier, (sequence.computed, checkpoint)][-most:])

    def _load(self, sequence: Sequence) -> None:
        if self._has_state and sequence.slot is not None:
            self._changes.loads[sequence.slot] = sequence.checkpoints.get(sequence.computed)
