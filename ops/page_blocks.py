"""Which entries of a page table the plain definition of attention scores, a block at a time.

`own`, `first` and `prefix` are those of `attention.Cells`.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxir.ops.cache import PAGE
from jaxir.ops.packed import Index

BLOCK_PAGES = 4

ByRow = Int[Array, "groups span"]
Blocks = tuple[Index, Callable[[Index], Int[Array, "#groups block_pages"]]]
"""How many blocks there are, and what gives the entries of each. An entry may lie past the table's end."""


def all_blocks(width: int) -> Blocks:
    return -(-width // BLOCK_PAGES), _entries


def seen_blocks(own: ByRow, first: ByRow, prefix: ByRow) -> Blocks:
    """The same for all groups: any prefix, and from the earliest `first` to the last row."""
    live, block = (own >= 0) & (first <= own), BLOCK_PAGES * PAGE
    leading, last = -(-prefix.max(where=live, initial=0) // block), own.max() // block
    skipped = jnp.maximum(first.min(where=live, initial=last * block) // block - leading, 0)
    return last + 1 - skipped, lambda index: _entries(jnp.where(index < leading, index, index + skipped))


def own_blocks(pages: Int[Array, "groups width"], own: ByRow, first: ByRow, prefix: ByRow) -> Blocks:
    """For each group, the entries that it sees among those whose page is not negative."""
    live, start = (own >= 0) & (first <= own), jnp.arange(pages.shape[1])[None] * PAGE
    own, prefix = (each.max(1, where=live, initial=-1, keepdims=True) for each in (own, prefix))
    first = first.min(1, where=live, initial=pages.shape[1] * PAGE, keepdims=True)
    seen = (pages >= 0) & (start <= own) & ((start < prefix) | (start + PAGE > first))
    counts = jnp.cumsum(seen, 1, dtype=jnp.int32)[:, None]
    return -(-counts.max() // BLOCK_PAGES), lambda index: (counts <= _entries(index)[..., None]).sum(2)


def _entries(block: Index) -> Int[Array, "1 block_pages"]:
    return block * BLOCK_PAGES + jnp.arange(BLOCK_PAGES)[None]
