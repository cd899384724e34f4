"""A batch's parts as the arrays that the programs take. They are built on the host, and padded to buckets."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxir.engine.batch import TILE, Decode, Prefill
from jaxir.engine.cache.sequence import Changes
from jaxir.engine.device.loop import MAX_PASSES, Limits
from jaxir.engine.device.programs import Decoding, Ragged
from jaxir.engine.device.sampling import Sampling
from jaxir.engine.options import NUMBERS, SAMPLING
from jaxir.ops.grammar import STATE_SIZE
from jaxir.ops.sampling import Sampler
from jaxir.trace.state import Embedded

_EDITS = 512  # in one call
_END_IDS = 16  # a burst ends early on these; the host catches any further ones

Part = Prefill | Decode


def padded(values: Iterable[Any], size: int, filler: Any = 0, dtype: type = np.int32) -> Any:
    values = list(values)
    return np.array(values + [filler] * (size - len(values)), dtype)


def _filled(shape: tuple[int, ...], value: int) -> Any:
    """Of no static type, since the programs' tuples are declared with the arrays that they become."""
    return np.full(shape, value, np.int32)


def edits(changes: Changes, slots: int) -> Iterator[tuple[Any, Any]]:
    """For each call of `edit`: those of the ids, and those of the tables."""
    ids = [np.zeros((3, 0), np.int32)]
    for slot, (start, new) in changes.ids.items():
        ids.append(np.array([[slot] * len(new), range(start, start + len(new)), new], np.int32))
    pages = [(group * slots + slot, index, page) for (slot, (group, index)), page in changes.pages.items()]
    both = np.concatenate(ids, 1), np.array(pages, np.int32).reshape(-1, 3).T
    for start in range(0, max(each.shape[1] for each in both), _EDITS):
        call = np.full((2, 3, _EDITS), -1, np.int32)
        for target, part in zip(call, (each[:, start : start + _EDITS] for each in both), strict=True):
            target[:, : part.shape[1]] = part
        yield call[0], call[1]


def tiles_of(parts: Sequence[Part]) -> int:
    return sum(-(-(part.stop - part.start) // TILE) for part in parts)


def ragged(parts: Sequence[Part], rows: int, tiles: int) -> Ragged:
    """The parts' rows, one part after another."""
    slots, positions, extents, blind = _filled((4, rows), 0)
    positions[:], at, tile = -1, 0, 0
    tiling = _filled((tiles, min(TILE, rows)), -1)
    for part in parts:
        own = slice(at, at := at + part.stop - part.start)
        slots[own], positions[own] = part.slot, range(part.start, part.stop)
        extents[own], blind[own] = (part.extent, 0) if isinstance(part, Prefill) else (part.stop, part.blind)
        if tiles:
            tiling[tile:].reshape(-1)[: own.stop - own.start] = range(own.start, own.stop)
            tile += tiles_of([part])
    given = embedded([(part, range(part.start, part.stop)) for part in parts], positions)
    return Ragged(
        slots=slots, positions=positions, extents=extents, blind=blind > 0, tiles=tiling, embedded=given
    )


def embedded(runs: Sequence[tuple[Part, range]], positions: Int[np.ndarray, " rows"]) -> Embedded | None:
    """For these runs of rows, one after another. None if all are ids."""
    vectors, present, at = None, np.zeros((len(positions), 1), bool), 0
    for part, run in runs:
        for insert in part.inserts:
            if rows := insert.overlap(run):
                source = insert.embeddings.read()[rows.start - insert.start : rows.stop - insert.start]
                vectors = (
                    np.zeros((len(positions), 1, source.shape[1]), np.float32) if vectors is None else vectors
                )
                own = slice(at + rows.start - run.start, at + rows.stop - run.start)
                vectors[own, 0], present[own] = source, True
        at += len(run)
    return None if vectors is None else Embedded(vectors, present, positions)  # type: ignore[arg-type]


def sampler(decodes: Sequence[Decode], size: int, biases: Any) -> Sampler:
    """Padding has the first sequence's settings, and so makes the sampler do nothing more."""
    rows = [
        (*divmod(int(r.options.seed or 0) % 2**64, 2**32), r.prompt_length, *r.options.sampling.values())
        for r in (each.request for each in decodes)
    ]
    table = padded(rows, size, rows[0], np.float64)
    numbers = {
        name: column.astype(NUMBERS[name].dtype) for name, column in zip(SAMPLING, table.T[3:], strict=True)
    }
    return Sampler(
        key=table[:, :2].astype(np.uint32), prompt_length=table[:, 2].astype(np.int32), bias=biases, **numbers
    )


def decoding(decodes: Sequence[Decode], size: int, sampling: Sampling, embeds: bool) -> Decoding:
    """With `embeds`, a prompt that ends in an embedding gets it."""
    rows = [(each.slot, each.start, each.stop - each.start, each.passes, each.blind) for each in decodes]
    slots, starts, tokens, passes, blind = np.ascontiguousarray(padded(rows, size, (0,) * 5).T)
    end_ids, forced = _filled((size, _END_IDS), -1), _filled((size, MAX_PASSES + 1), -1)
    grammar: Any = None if sampling.tables is None else np.zeros((size, STATE_SIZE), np.int32)
    for index, each in enumerate(decodes):
        if ends := list(islice(each.request.output.end_ids, _END_IDS)):
            end_ids[index, : len(ends)] = ends
        if each.forced:
            forced[index, : len(each.forced)] = each.forced
        if each.grammar is not None:
            grammar[index] = each.grammar
    wants_logprobs: Any = np.bool_(any(each.request.options.logprobs is not None for each in decodes))
    newest = [(each, range(each.start, each.start + 1)) for each in decodes if embeds]
    return Decoding(
        slots=slots,
        starts=starts,
        blind=blind > 0,
        grammar=grammar,
        embedded=embedded(newest, starts),
        sampling=sampling,
        limits=Limits(
            tokens=tokens, passes=passes, end_ids=end_ids, forced=forced, wants_logprobs=wants_logprobs
        ),
    )
