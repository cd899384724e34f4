"""A copy of a sequence that owns its data."""

from dataclasses import dataclass, field

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxir.engine.context import Context, Private
from jaxir.engine.programs import Pools
from jaxir.engine.runner import Runner
from jaxir.ops.cache import PAGE, Pool


@dataclass(frozen=True, eq=False)
class Cache:
    """What the device held after the first `held` ids."""

    held: int
    oldest_text: int
    private: Private
    entries: Int[np.ndarray, "pages 2"]
    """Where in the page table each page belongs."""
    pages: list[Pools]


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A session as it was. It can be restored any number of times, into any session of the same `LLM`."""

    _runner: Runner = field(repr=False)
    _ids: Int[np.ndarray, " length"] = field(repr=False)
    _cache: Cache | None = field(repr=False)

    def __len__(self) -> int:
        return len(self._ids)


def take(runner: Runner, context: Context) -> Snapshot:
    runner.catch_up(context)
    used = context.pages_needed(context.held)
    pages, cells = runner.read_pages(context.table[used].tolist()), context.cells_needed(context.held)
    for at, (half, index) in enumerate(np.argwhere(used)):
        own = np.array([cell in cells[half] for cell in range(index * PAGE, (index + 1) * PAGE)])
        pages[at] = pages[at] if own.all() else {name: _only(own, page) for name, page in pages[at].items()}
    cache = Cache(context.held, context.oldest_text, context.private, np.argwhere(used), pages)
    return Snapshot(runner, context.ids.copy(), cache)


def _only(cells: Bool[np.ndarray, " cells"], page: Pool) -> Pool:
    """The rest of a page holds what other sequences left there, which must not end up in a file."""
    keys, key_scales, values, value_scales = jax.tree.leaves(page)
    across = [np.where(cells, array, 0) for array in (keys, key_scales)]
    along = [np.where(cells[:, None], array, 0) for array in (values, value_scales)]
    return jax.tree.unflatten(jax.tree.structure(page), across + along)


def revive(snapshot: Snapshot, context: Context) -> None:
    """Fill an empty context. Without a cache that suits it, the ids are simply run when next needed."""
    runner, cache = snapshot._runner, snapshot._cache
    context.append(snapshot._ids.tolist())
    if cache is None or (cache.oldest_text and not context.evicts):
        return
    context.settle_rope()
    context.advance(cache.held, cache.private)
    runner.pages.reserve({context: cache.held})
    pages = context.table[tuple(cache.entries.T)]
    runner.write_pages(
        pages[pages >= 0].tolist(), [c for c, page in zip(cache.pages, pages, strict=True) if page >= 0]
    )
