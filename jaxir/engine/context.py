"""One sequence on the host: its ids, and how much of them the device holds.

The ids are the truth, and the rest is a cache of them. So rewinding, a LongRoPE switch, losing pages to
another sequence and recovering from an interrupt are all one thing: `held` falls, and the runner
computes the difference again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int

from jaxir.engine.inserts import Insert
from jaxir.ops.cache import PAGE
from jaxir.trace.plan import Plan
from jaxir.trace.state import Recurrent, table_width

_SESSION_CHECKPOINTS, _REQUEST_CHECKPOINTS = 4, 2


class Private(NamedTuple):
    """The state that is not in pages, for a batch of one. It is never changed in place."""

    recurrent: Recurrent
    depths: Int[Array, "1 ctx"] | None


class Context:
    def __init__(self, plan: Plan, ctx: int, blank: Private, evict: bool, shares: bool) -> None:
        self.plan = plan
        slots = [slot for slot in plan.document.slots.values() if slot.kind == "kv"]
        self.evicts = evict and bool(slots) and all(slot["evict"] for slot in slots)
        self.shares = shares and "turn_state" not in plan.masks
        """Whether it reads and feeds the prefix cache."""
        self.has_private = bool(plan.recurrent) or plan.routes_depth
        self.fork = 0
        """A position at which prefill should pause, to leave a checkpoint for later sequences."""
        self.buffer = np.zeros(ctx, np.int32)
        self.inserts: Sequence[Insert] = ()
        """Where embeddings stand in for the ids."""
        self.length = 0
        self.held = 0
        """The positions that have been run."""
        self.table = np.full(table_width(plan, ctx), -1, np.int32).reshape(-1, -(-ctx // PAGE))
        """A row for each half."""
        self.private = blank
        self._checkpoints = {0: blank}
        self._most_checkpoints = _REQUEST_CHECKPOINTS if shares else _SESSION_CHECKPOINTS
        self.rope_side = 0

    @property
    def ids(self) -> Int[np.ndarray, " length"]:
        return self.buffer[: self.length]

    @property
    def keys(self) -> Int[np.ndarray, " length"]:
        """What the prefix cache knows its rows by."""
        keys = self.ids.copy()
        for start, embeddings in self.inserts:
            keys[start : start + embeddings.count] = embeddings.keys
        return keys

    def append(self, ids: Sequence[int]) -> None:
        self.buffer[self.length : self.length + len(ids)] = ids
        self.length += len(ids)

    def truncate(self, length: int) -> None:
        self.rewind(length)
        self.length = length

    def advance(self, held: int, private: Private) -> None:
        """Record that the device has run everything before `held`."""
        self.held, self.private = held, private
        if self.plan.recurrent:
            self._checkpoints[held] = private
            if len(self._checkpoints) > self._most_checkpoints + 1:
                del self._checkpoints[sorted(self._checkpoints)[1]]

    def rewind(self, position: int) -> None:
        """Hold no more than `position`, and less where the state cannot resume from there."""
        if position >= self.held:
            return
        places = sorted(self._checkpoints) if self.plan.recurrent else [self.turn_start(position), position]
        oldest_text = self.oldest_text
        self.held = max(p for p in places if p <= position and (p >= oldest_text or p == self.turn_start(p)))
        self._checkpoints = {at: saved for at, saved in self._checkpoints.items() if at <= self.held}
        self.private = self._checkpoints.get(self.held, self.private)

    def settle_rope(self) -> None:
        """Start again if the length now chooses other LongRoPE factors than the rows held were given."""
        side = sum(self.length > switch for switch in self.plan.rope_switches)
        if side != self.rope_side:
            self.rewind(0)
            self.rope_side = side

    @property
    def oldest_text(self) -> int:
        """The first position whose row is still held, state rows apart."""
        return self.turn_start(self.held) if self.evicts else 0

    def turn_start(self, position: int) -> int:
        """The position after the last complete state block among the first `position` ids."""
        block = np.arange(self.plan.state_tokens) + self.plan.vocab
        if not block.size:
            return 0
        ends = np.flatnonzero(self.buffer[:position] == block[-1])[::-1] + 1
        return next(
            (int(e) for e in ends if np.array_equal(self.buffer[max(e - len(block), 0) : e], block)), 0
        )

    def cells_needed(self, stop: int) -> list[range]:
        """In each half of the table, the cells that running from `held` to `stop` reads or writes."""
        causal = range(stop if "causal" in self.plan.masks else 0)
        if "turn_state" not in self.plan.masks:
            return [causal]
        states = range(np.count_nonzero(self.ids[:stop] >= self.plan.vocab))
        return [causal or states, range(self.oldest_text, stop)]

    def pages_needed(self, stop: int) -> Bool[np.ndarray, "halves pages"]:
        needed = np.zeros(self.table.shape, bool)
        for half, cells in zip(needed, self.cells_needed(stop), strict=True):
            half[cells.start // PAGE : -(-cells.stop // PAGE)] = bool(cells)
        return needed
