"""Runs sequences on the device, over one pool of pages."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxir.engine import programs
from jaxir.engine.burst import Drawn
from jaxir.engine.context import Context, Private
from jaxir.engine.inserts import Embeddings, Insert, chunk_end, embedded
from jaxir.engine.pages import Pages
from jaxir.errors import ContextError, NonFiniteError
from jaxir.host import check_not_forked
from jaxir.ops.grammar import STATE_SIZE
from jaxir.ops.sampling import Logprobs
from jaxir.trace.model import Model
from jaxir.trace.state import Embedded, Rows
from jaxir.trace.step import Hidden

ROW_BUCKETS = (16, 64, 256)
HEAD_BUCKETS = (1, 16, 256)
SCORE_BUCKETS = (4, 32)
BATCH_BUCKETS = (1, 2, 4, 8, 16, 32)
MAX_LANES = BATCH_BUCKETS[-1]
STATES_PER_LANE = 3  # recurrent ones: its present state, the one before, and one in the prefix cache
_NO_GRAMMAR = np.zeros((1, STATE_SIZE), np.int32)


def bucket(size: int, buckets: Sequence[int]) -> int:
    return next(each for each in buckets if each >= size)


def _pick(hidden: Hidden, rows: Int[np.ndarray, " n"], buckets: Sequence[int]) -> Hidden:
    padded = np.resize(rows, bucket(len(rows), buckets))
    picked = jax.tree.map(lambda leaf: np.asarray(leaf)[padded], hidden)
    picked.choice[len(rows) :] = -1
    return picked


class Runner:
    """Hold `lock` around every use."""

    def __init__(self, model: Model, ctx: int, pages: int, pools: programs.Pools, states: int) -> None:
        self.model = model
        self.ctx = ctx
        self.lanes = max(min(states // STATES_PER_LANE, MAX_LANES), 1)
        self.pages = Pages(pages, self.lanes, self._copy_page)
        self._lock = threading.RLock()
        self._pools: programs.Pools | None = pools
        self._pool_shapes = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding if a.committed else None),
            pools,
        )

    @property
    def lock(self) -> AbstractContextManager[bool]:
        check_not_forked()
        return self._lock

    @cached_property
    def _blank(self) -> Private:
        plan = self.model.plan
        return (
            programs.blank_private(self.model, self.ctx)
            if plan.recurrent or plan.routes_depth
            else Private({}, None)
        )

    def context(self, evict: bool = True, shares: bool = False) -> Context:
        return Context(self.model.plan, self.ctx, self._blank, evict, shares)

    @cached_property
    def idle(self) -> Context:
        """For the lanes of a batch that have no rows."""
        return self.context()

    def check_fits(self, length: int, what: str, room: int = 0) -> None:
        """Refuse a sequence that, with `room` more tokens, is longer than the context."""
        if length + room <= self.ctx:
            return
        message = f"{what} has {length:,} tokens, but the context holds {self.ctx:,}"
        if room:
            message += ", which must include at least one new token"
        if self.ctx < self.model.plan.ctx:
            message += f". The model allows {self.model.plan.ctx:,}: load it with a larger ctx or cache_bytes"
        raise ContextError(message)

    def non_finite(self, position: int) -> NonFiniteError:
        """For the logits that follow the token at this position."""
        message = f"the model gave non-finite logits (NaN or infinity) at position {position:,}: "
        message += "its weights may be damaged"
        if self.model.plan.pools and (format := self.model.kv_format) not in ("f32", "bf16"):
            message += f", or its keys or values too large for the {format} cache; try kv_format bf16"
        return NonFiniteError(message)

    def prefill(self, context: Context, stop: int) -> Hidden:
        """Run the next chunk of a sequence's ids, ending at `stop` or before."""
        start, stop = context.held, min(stop, context.held + ROW_BUCKETS[-1])
        stop = context.fork if start < context.fork < stop else stop
        stop = chunk_end(context.inserts, range(start, stop))
        tokens, positions = np.full((2, 1, bucket(stop - start, ROW_BUCKETS)), -1, np.int32)
        tokens[0, : stop - start], positions[0, : stop - start] = context.ids[start:stop], range(start, stop)
        rows = Rows._make([tokens, positions, np.zeros(1, np.int32), np.full(1, context.length, np.int32)])
        given = embedded([(context.inserts, range(start, stop))], tokens.size)
        self.pages.reserve({context: stop})
        with self._donating() as pools:
            self._pools, (private,), hidden = programs.prefill(
                self.model, pools, _batch([context], _NO_GRAMMAR, given), rows
            )
            jax.block_until_ready((self._pools, private, hidden))
        context.advance(stop, private)
        self.pages.trim(context)
        self.pages.remember(context)
        return hidden

    def catch_up(self, context: Context, logits_of_last: int = 0) -> Float[np.ndarray, "last vocab"]:
        """Run all that a sequence does not hold yet, and give the logits of its last so many rows."""
        first = context.length - logits_of_last
        logits = np.empty((logits_of_last, self.model.plan.vocab), np.float32)
        context.settle_rope()
        context.rewind(first)
        while (start := context.held) < context.length:
            hidden = self.prefill(context, context.length)
            if wanted := range(max(start, first), context.held):
                part = self._head(hidden, np.array(wanted) - start)
                if not (finite := np.isfinite(part).all(1)).all():
                    raise self.non_finite(wanted[finite.argmin()])
                logits[wanted.start - first : wanted.stop - first] = part
        return logits

    def _head(self, hidden: Hidden, rows: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n vocab"]:
        return np.asarray(programs.head(self.model, _pick(hidden, rows, HEAD_BUCKETS)))[: len(rows)]

    def score(self, hidden: Hidden, rows: Int[np.ndarray, " n"], targets: Int[np.ndarray, " n"]) -> Logprobs:
        """Of each target after its row, on the host."""
        parts = []
        for start in range(0, len(rows), SCORE_BUCKETS[-1]):
            part = slice(start, start + SCORE_BUCKETS[-1])
            picked = _pick(hidden, rows[part], SCORE_BUCKETS)
            parts.append(programs.score(self.model, picked, np.resize(targets[part], len(picked.choice))))
        return jax.tree.map(lambda *each: np.concatenate(each)[: len(rows)], *parts)

    def warm(self, heads: bool) -> None:
        """Compile all but the decoding programs."""
        for rows in ROW_BUCKETS:
            (context := self.context()).append([0] * min(rows, self.ctx))
            hidden = self.prefill(context, context.length)
            if (page := int(context.table.max())) >= 0:
                self.write_pages([page], self.read_pages([page]))
                self._copy_page(page, page)
            self.pages.release(context)
        for rows in HEAD_BUCKETS if heads else ():
            self._head(hidden, np.zeros(rows, int))
        for rows in SCORE_BUCKETS if heads else ():
            self.score(hidden, np.zeros(rows, int), np.zeros(rows, np.int32))

    def warm_inserts(self) -> None:
        for rows in ROW_BUCKETS:
            vectors = np.zeros((min(rows, self.ctx), self.model.plan.embedding_width), np.float32)
            (context := self.context()).append([0] * len(vectors))
            context.inserts = [Insert(0, Embeddings.of(vectors))]
            self.prefill(context, context.length)
            self.pages.release(context)

    def read_pages(self, pages: Sequence[int]) -> list[programs.Pools]:
        with self._donating() as pools:
            return [jax.device_get(programs.read_page(pools, np.int32(page))) for page in pages]

    def write_pages(self, pages: Sequence[int], contents: Sequence[programs.Pools]) -> None:
        for page, content in zip(pages, contents, strict=True):
            with self._donating() as pools:
                self._pools = programs.write_page(pools, np.int32(page), content)

    def _copy_page(self, source: int, target: int) -> None:
        with self._donating() as pools:
            self._pools = programs.copy_page(pools, np.int32(source), np.int32(target))

    @contextmanager
    def _donating(self) -> Iterator[programs.Pools]:
        """If a call fails or is interrupted, the pools may be gone: every sequence then runs again."""
        try:
            if self._pools is None:
                self._pools = jax.tree.map(
                    lambda s: jnp.zeros(s.shape, s.dtype, device=s.sharding), self._pool_shapes
                )
            yield self._pools
        except BaseException:
            self._pools = None
            self.pages.release_all()
            raise


class Side(NamedTuple):
    """One model's part in a burst: its sequence in each lane, and how far those that take part may run."""

    runner: Runner
    contexts: list[Context]
    stops: Mapping[Context, int]


def run_burst(
    sides: Sequence[Side], grammar_states: Int[np.ndarray, "lanes size"], *settings: Any
) -> tuple[Drawn, Int[Array, "lanes size"], list[tuple[list[int], list[Private]]]]:
    """Also gives the new grammar states and, for each side, what its lanes hold. No sequence is advanced."""
    for side in sides:
        side.runner.pages.reserve(side.stops)
    batches = [_batch(side.contexts, grammar_states, _newest(side.contexts)) for side in sides]
    with ExitStack() as stack:
        lent = [stack.enter_context(side.runner._donating()) for side in sides]
        pools, outcomes, drawn, grammar = programs.burst(
            [side.runner.model for side in sides], lent, batches, *settings
        )
        for side, own in zip(sides, pools, strict=True):
            side.runner._pools = own
        return drawn, grammar, [(np.asarray(held).tolist(), private) for held, private in outcomes]


def _newest(contexts: list[Context]) -> Embedded | None:
    """For prompts that end in an embedding."""
    return embedded([(each.inserts, range(each.held, each.held + 1)) for each in contexts], 1)


def _batch(
    contexts: list[Context], grammar_states: Int[np.ndarray, "lanes size"], given: Embedded | None
) -> programs.Batch:
    held, ids, tables, private = zip(
        *((each.held, each.buffer, each.table.ravel(), each.private) for each in contexts), strict=True
    )
    return programs.Batch._make(
        [np.array(held, np.int32), np.stack(ids), np.stack(tables), private, grammar_states, given]
    )
