"""One sequence on the host: its ids, and how much of them the device has computed.

The ids are the truth, and the rest is a cache of them. So rewinding, a LongRoPE switch, losing pages to
another sequence and recovering from an interrupt are all one thing: `computed` falls, and the difference
is run again.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxir.engine.inserts import Insert

SHARED = "shared"
NO_ADAPTER = -1

Entry = tuple[int, int]
"""A place in a sequence's page tables: the page group, and the index in its table."""


@dataclass(eq=False)
class Checkpoint:
    """What a slot held besides pages. Only the runner reads and writes its `SequenceState`."""

    state: Any = None


class Sequence:
    def __init__(self, ids: Iterable[int] = (), scope: Hashable | None = SHARED, evicts: bool = True) -> None:
        self.ids = list(ids)
        self.inserts: Iterable[Insert] = ()
        """Where embeddings stand in for the ids."""
        self.scope = scope
        """It shares pages with the sequences of this scope, which compute the same from the same ids."""
        self.adapter = NO_ADAPTER
        """Its place in the model's bank. Sequences share pages only under the same adapter."""
        self.evicts = evicts
        """Whether it drops finished turns, if the model does."""
        self.computed = 0
        """The positions that have been run, or are running. Those may include tokens not yet in `ids`."""
        self.pages: dict[Entry, int] = {}
        self.checkpoints: dict[int, Checkpoint] = {}
        self.slot: int | None = None
        self.sent = 0
        """How many of the ids its slot holds."""
        self.appends = False
        """Whether it wrote its last page itself, and so may go on there though the prefix cache has it."""
        self.fork = 0
        """A position at which prefill should pause, to leave a checkpoint for later sequences."""
        self.rope_side = 0

    @property
    def is_session(self) -> bool:
        """Whether it outlives its requests, and keeps its pages to itself."""
        return self.scope is None or self.scope is self

    def keys(self, start: int, stop: int) -> tuple[int, ...]:
        """What the prefix cache knows these rows by."""
        keys = self.ids[start:stop]
        for insert in self.inserts:
            if rows := insert.overlap(range(start, start + len(keys))):
                own = insert.embeddings.keys[rows.start - insert.start : rows.stop - insert.start]
                keys[rows.start - start : rows.stop - start] = own.tolist()
        return tuple(keys)


class Copy(NamedTuple):
    pool: str
    source: int
    target: int


@dataclass
class Changes:
    """What the runner must do to one model's slots and pools before it computes, in this order."""

    saves: list[tuple[int, Checkpoint]] = field(default_factory=list)
    loads: dict[int, Checkpoint | None] = field(default_factory=dict)
    """By slot. None is the state before any token."""
    adapters: dict[int, int] = field(default_factory=dict)
    """By slot."""
    copies: list[Copy] = field(default_factory=list)
    ids: dict[int, tuple[int, list[int]]] = field(default_factory=dict)
    """By slot: a position, and the ids from there on."""
    pages: dict[tuple[int, Entry], int] = field(default_factory=dict)
    """By slot and entry. One that is given up stays on the device, where no row sees it."""
