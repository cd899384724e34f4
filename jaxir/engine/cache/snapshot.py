"""A copy of a session that owns its data."""

from dataclasses import dataclass, field
from typing import Protocol

import jax
import numpy as np
from jaxtyping import Bool

from jaxir.engine.cache.manager import Cache
from jaxir.engine.cache.sequence import NO_ADAPTER, Checkpoint, Sequence
from jaxir.engine.device.slots import SequenceState
from jaxir.ops.cache import PAGE, Pool
from jaxir.trace.model import Model

Place = tuple[int, int]
"""See `Layout.place`."""


class Device(Protocol):
    """What a snapshot needs of the runner."""

    def read_page(self, pool: str, page: int) -> Pool: ...
    def write_page(self, pool: str, page: int, contents: Pool) -> None: ...
    def state(self, checkpoint: Checkpoint | None) -> SequenceState: ...
    def checkpoint(self, state: SequenceState) -> Checkpoint: ...


@dataclass(frozen=True, eq=False)
class Contents:
    """What the device held after all of a session's ids."""

    oldest_text: int
    state: SequenceState
    pages: dict[Place, Pool]


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A session as it was. It can be restored any number of times, into any session of the same `LLM`."""

    model: Model = field(repr=False)
    ids: tuple[int, ...] = field(repr=False)
    contents: Contents | None = field(repr=False)
    adapter: int = field(default=NO_ADAPTER, repr=False)

    def __len__(self) -> int:
        return len(self.ids)


def contents(cache: Cache, session: Sequence, device: Device, with_pages: bool) -> Contents:
    layout, end, pages = cache.layout, session.computed, {}
    cells = list(layout.cells(session, end, end))
    for group, index in sorted(layout.entries(session, end, end)) if with_pages else ():
        kind = cache.plan.page_groups[group]
        page = device.read_page(kind.pool, session.pages[group, index])
        spans = [each for number, each in cells if number == group] if kind.by_turns else [range(end)]
        own = np.array(
            [any(cell in each for each in spans) for cell in range(index * PAGE, (index + 1) * PAGE)]
        )
        pages[layout.place(group, index)] = page if own.all() else _only(own, page)
    return Contents(layout.oldest_text(session, end), device.state(session.checkpoints.get(end)), pages)


def _only(cells: Bool[np.ndarray, " cells"], page: Pool) -> Pool:
    """The rest of a page holds what other sequences left there, which must not end up in a file."""
    keys, key_scales, values, value_scales = jax.tree.leaves(page)
    across = [np.where(cells, array, 0) for array in (keys, key_scales)]
    along = [np.where(cells[:, None], array, 0) for array in (values, value_scales)]
    return jax.tree.unflatten(jax.tree.structure(page), across + along)


def revive(cache: Cache, session: Sequence, snapshot: Snapshot, device: Device) -> None:
    """Where the contents do not suit the session, or no pages are free, its ids are run when next needed."""
    cache.truncate(session, 0)
    session.ids += snapshot.ids
    layout, saved, end = cache.layout, snapshot.contents, len(snapshot)
    cache.settle(session, 0)
    entries = layout.entries(session, end, end)
    if not (saved and end) or saved.oldest_text > layout.oldest_text(session, end):
        return
    if any(layout.place(*entry) not in saved.pages for entry in entries):
        return
    checkpoint = device.checkpoint(saved.state) if cache.plan.has_state else None
    if cache.adopt(session, entries, checkpoint):
        for (group, index), page in session.pages.items():
            device.write_page(
                cache.plan.page_groups[group].pool, page, saved.pages[layout.place(group, index)]
            )
