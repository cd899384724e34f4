"""Groups sequences of like length into batches of a few shapes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

_FEWEST_ROWS, _MOST_TEXTS = 32, 32
_CPU_ROWS, _ACCELERATOR_ROWS = 256, 4096  # of a batch; a CPU gains nothing from more, and leaves its cache


class Batch(NamedTuple):
    shape: tuple[int, int]
    """Sequences and rows, with padding."""
    members: list[int]


def plan_batches(lengths: Sequence[int]) -> Iterator[Batch]:
    """A sequence's rows follow from its length alone. One that is left over gets a batch of one."""
    groups = defaultdict(list)
    for index, length in enumerate(lengths):
        groups[_rows(length)].append(index)
    for rows, group in groups.items():
        for start in range(0, len(group), size := _size(rows)):
            members = group[start : start + size]
            yield Batch((size if len(members) > 1 else 1, rows), members)


def all_shapes(max_tokens: int) -> list[tuple[int, int]]:
    buckets = {_rows(2**power) for power in range(_rows(max_tokens).bit_length())}
    return sorted({(size, rows) for rows in buckets for size in (1, _size(rows))})


def _rows(length: int) -> int:
    return max(1 << (length - 1).bit_length(), _FEWEST_ROWS)


def _size(rows: int) -> int:
    budget = _CPU_ROWS if jax.default_backend() == "cpu" else _ACCELERATOR_ROWS
    return min(max(budget // rows, 1), _MOST_TEXTS)
