"""Takes a batch onto the device, and brings back what it gave. Nothing else in the engine calls a program."""

import time
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import jax
import numpy as np

from jaxir.engine import operands, peers
from jaxir.engine.batch import BATCH_BUCKETS, DRAW_BUCKETS, Batch, Capacity, Decode, Outputs, Prefill, bucket
from jaxir.engine.cache.sequence import Changes
from jaxir.engine.device import programs
from jaxir.engine.device.programs import Decoded, Decoding
from jaxir.engine.device.proposals import Drafting
from jaxir.engine.device.sampling import NO_TOKEN, Sampling
from jaxir.engine.device.slots import set_bias
from jaxir.engine.device.zeros import zeros_like
from jaxir.engine.operands import Part, padded
from jaxir.engine.options import Bias
from jaxir.engine.speculation.costs import Costs, measure
from jaxir.engine.store import Store
from jaxir.ops.grammar import Tables
from jaxir.ops.mesh import replicated_on, spans_processes
from jaxir.ops.sampling import Logprobs
from jaxir.schema import Grammar
from jaxir.trace.step import Hidden
from jaxir.trace.tiles import needs_tiles

HEAD_BUCKETS = (1, 16, 256)
SCORE_BUCKETS = (4, 32)

_NO_BIAS = Bias()


class Runner:
    """If a call fails or is interrupted, what was donated may be gone: `clear` it."""

    def __init__(self, stores: Sequence[Store], capacity: Capacity) -> None:
        """`stores` has the target's, and then any draft model's."""
        self.stores, self.model, self._capacity = stores, stores[0].model, capacity
        self._tiled = {store: needs_tiles(store.model) for store in stores}
        self._bias_of: dict[int, Bias] = {}
        self._tables: tuple[dict[Grammar | None, int], Tables] | None = None
        jax.block_until_ready([store.slots for store in stores])

    def clear(self) -> None:
        for store in self.stores:
            store.clear()
        self.__dict__.pop("_biases", None)
        self._bias_of.clear()

    def apply(self, changes: Sequence[Changes]) -> None:
        for store, own in zip(self.stores, changes, strict=False):
            store.apply(own)

    def execute(self, batch: Batch) -> Outputs:
        start, mesh = time.perf_counter(), self.model.backend.mesh
        if spans_processes(mesh):
            peers.agree(mesh, {"requests": batch.outline()}, "all must make the same calls in the same order")
        self.apply(batch.changes)
        outputs, decoded = Outputs(), None
        if batch.draft_prefills:
            self._prefill(self.stores[1], batch.draft_prefills)
        elif batch.prefills:
            hidden = self._prefill(self.stores[0], [*batch.prefills, *batch.decodes])
            if batch.decodes:
                decoded = self._draw(batch, hidden, bucket(len(batch.decodes), DRAW_BUCKETS))
            outputs.wanted = self._wanted(batch.prefills, hidden)
            jax.block_until_ready(hidden)
        elif batch.decodes:
            decoded = self._burst(batch, self._decoding(batch), batch.drafts and batch.drafts.drafting)
        if decoded:
            _read(decoded, batch.decodes, outputs)
        outputs.seconds = time.perf_counter() - start
        if any(each.request.streaming for each in batch.decodes):  # whose next burst is sized by it
            outputs.seconds = peers.common_seconds(mesh, outputs.seconds)
        return outputs

    def measure(self, batch: Batch) -> Costs:
        """Time a speculative batch, whose changes have been applied. It leaves no trace."""
        assert batch.drafts
        decoding, slots = self._decoding(batch), [each.slot for each in batch.decodes]
        saves, loads = zip(*(store.preserving(slots) for store in self.stores), strict=True)
        self.apply(saves)

        def trial(drafting: Drafting, passes: int) -> float:
            limits, start = decoding.limits, time.perf_counter()
            limits = limits._replace(tokens=limits.tokens * passes, passes=limits.passes.clip(0, passes))
            jax.block_until_ready(self._burst(batch, decoding._replace(limits=limits), drafting))
            seconds = time.perf_counter() - start
            self.apply(loads)
            jax.block_until_ready([store.slots for store in self.stores])
            return peers.common_seconds(self.model.backend.mesh, seconds)

        return measure(batch.drafts.drafting, batch.drafts.computed is not None, trial)

    def warm(self, idle: Sequence[Batch], inserts: Sequence[Prefill]) -> None:
        """Compile all but the bursts, on padding. The `idle` batches have each kind that draws."""
        for store in reversed(self.stores):
            store.warm()
            for rows in self._capacity.row_buckets:
                hidden = self._prefill(store, [], rows)
                if inserts and store is self.stores[0]:
                    self._prefill(store, inserts, rows, idle=True)
        for size in HEAD_BUCKETS:
            programs.head(self.model, hidden, padded([], size, -1))
        for size in SCORE_BUCKETS:
            programs.score(self.model, hidden, padded([], size, -1), padded([], size))
        for batch in idle:
            self._draw(batch, hidden, bucket(len(batch.decodes), DRAW_BUCKETS))

    def _prefill(self, store: Store, parts: Sequence[Part], least: int = 0, idle: bool = False) -> Hidden:
        capacity = self._capacity._replace(tiled=self._tiled[store])
        count, tiles = (
            sum(each.stop - each.start for each in parts),
            operands.tiles_of(parts) * capacity.tiled,
        )
        size = next(n for n in capacity.row_buckets if n >= max(count, least) and capacity.tiles(n) >= tiles)
        rows = operands.ragged(parts, size, capacity.tiles(size))
        if idle:
            rows = rows._replace(positions=padded([], size, -1))
        target = self.stores[0].slots if store.model.plan.reads_hidden else None
        store.slots, hidden = programs.prefill(store.model, store.slots, rows, capacity.rows, target)
        return hidden

    def _wanted(self, prefills: Sequence[Prefill], hidden: Hidden) -> list[Any]:
        """Logits exist for a few rows at a time, which all the requests that score share."""
        results: list[Any] = []
        rows, targets = list[int](), list[int]()
        for each, at in zip(
            prefills, accumulate((p.stop - p.start for p in prefills), initial=0), strict=False
        ):
            own = [at + position - each.start for position in each.wanted.positions] if each.wanted else []
            if each.wanted and each.wanted.targets:
                results.append(slice(len(rows), len(rows) + len(own) * len(each.wanted.targets)))
                rows += own * len(each.wanted.targets)
                targets += [token for ids in each.wanted.targets for token in ids]
            else:
                results.append(self._in_pieces(programs.head, HEAD_BUCKETS, hidden, own) if own else None)
        scores = self._in_pieces(programs.score, SCORE_BUCKETS, hidden, rows, targets) if rows else ()
        return [Logprobs(*(a[each] for a in scores)) if isinstance(each, slice) else each for each in results]

    def _in_pieces(self, program: Any, buckets: Sequence[int], hidden: Hidden, *columns: list[int]) -> Any:
        pieces, count = [], len(columns[0])
        for start in range(0, count, buckets[-1]):
            size = bucket(min(count - start, buckets[-1]), buckets)
            pieces.append(
                program(self.model, hidden, *(padded(c[start : start + size], size, -1) for c in columns))
            )
        return jax.tree.map(lambda *each: np.concatenate(each)[:count], *pieces)

    def _draw(self, batch: Batch, hidden: Hidden, size: int) -> Decoded:
        store, first = self.stores[0], sum(each.stop - each.start for each in batch.prefills)
        decoding = operands.decoding(batch.decodes, size, self._sampling(batch, size), embeds=False)
        rows = padded(range(first, first + len(batch.decodes)), size, -1)
        store.slots, decoded = programs.draw(self.model, store.slots, decoding, hidden, rows)
        return decoded

    def _decoding(self, batch: Batch) -> Decoding:
        size = bucket(len(batch.decodes), BATCH_BUCKETS)
        return operands.decoding(batch.decodes, size, self._sampling(batch, size), embeds=True)

    def _burst(self, batch: Batch, decoding: Decoding, drafting: Drafting | None) -> Decoded:
        computed = batch.drafts.computed if batch.drafts else None
        stores = self.stores[: 1 if computed is None else 2]
        slots, decoded = programs.burst(
            [each.model for each in stores], [each.slots for each in stores], decoding, drafting, computed
        )
        for store, own in zip(stores, slots, strict=True):
            store.slots = own
        return decoded

    def _sampling(self, batch: Batch, size: int) -> Sampling:
        """A sequence with a bias of its own has its slot's row of the table. The others share the last."""
        shared, rows = self._capacity.sequences, []
        for each in batch.decodes:
            rows.append(row := shared if each.bias == _NO_BIAS else each.slot)
            if self._bias_of.get(row) != each.bias:
                self._biases = set_bias(
                    self._biases, np.int32(row), each.bias.row(self.model), self.model.backend.mesh
                )
                self._bias_of[row] = each.bias
        settings = operands.sampler(batch.decodes, size, self._biases)
        return Sampling(settings, padded(rows, size, rows[0]), self._grammars(batch, size))

    @cached_property
    def _biases(self) -> jax.Array:
        shape = jax.ShapeDtypeStruct((self._capacity.sequences + 1, self.model.plan.vocab), np.float32)
        return zeros_like(shape, replicated_on(self.model.backend.mesh))

    def _grammars(self, batch: Batch, size: int) -> Tables | None:
        """Their tables stay on the device for as long as no other is needed."""
        if not any(grammars := [each.request.grammar for each in batch.decodes]):
            return None
        if not self._tables or self._tables[0].keys() != set(grammars):
            distinct = list(dict.fromkeys(grammars))
            tables = self.model.lexicon.vocabulary.stack(distinct, batch.grammar_rows)
            self._tables = dict(zip(distinct, tables.base.tolist(), strict=True)), tables
        bases, tables = self._tables
        return tables._replace(base=padded((bases[each] for each in grammars), size))


def _read(decoded: Decoded, decodes: Sequence[Decode], outputs: Outputs) -> None:
    drawn, tokens = decoded.drawn, np.asarray(decoded.drawn.tokens)[: len(decodes)]
    counts = (tokens != NO_TOKEN).sum(1).tolist()
    outputs.tokens = [row[:count] for row, count in zip(tokens.tolist(), counts, strict=True)]
    scored = any(each.request.options.logprobs is not None for each in decodes)
    outputs.scores, outputs.passes, outputs.grammar, outputs.draft_computed = jax.device_get(
        (drawn.scores if scored else None, drawn.passes, decoded.grammar, decoded.draft_computed)
    )
