"""A stand-in for the runner and the model, which checks that every row reads its own sequence's past.

A cell, and a slot's state, hold a hash of all the ids up to there, on which the next token depends.
"""

from types import SimpleNamespace

import numpy as np

from jaxir.engine.batch import Capacity, Outputs
from jaxir.engine.cache.layout import peak_pages
from jaxir.engine.cache.manager import Cache, CacheSize
from jaxir.engine.options import Options
from jaxir.engine.output import Output
from jaxir.engine.request import GenerateRequest
from jaxir.engine.scheduler import Scheduler
from jaxir.engine.speculation.policy import AUTO
from jaxir.engine.speculation.speculator import Speculator
from jaxir.ops.cache import PAGE
from jaxir.ops.sampling import Logprobs
from jaxir.trace.plan import PageGroup

CTX, VOCAB, END = 7 * PAGE, 23, 22
WHOLE = PageGroup("kv", 0, 0, by_turns=False)


def hashes(ids):
    found = [0]
    for token in ids:
        found.append((found[-1] * 31 + token + 1) % 1_000_003)
    return found[1:]


def continuation(prompt, count):
    ids = list(prompt)
    while len(ids) < min(len(prompt) + count, CTX) and (len(ids) == len(prompt) or ids[-1] != END):
        ids.append(hashes(ids)[-1] % VOCAB)
    return ids[len(prompt) :]


class Device:
    """With a scheduler of its own. A grammar is the number of rows that it takes."""

    def __init__(self, groups=(WHOLE,), has_state=False, extra=0, slots=4, overlaps=False, tiled=False):
        self.plan = plan = SimpleNamespace(
            page_groups=groups,
            pools={group.pool for group in groups},
            has_state=has_state,
            has_turns=False,
            rope_switches=(),
            state_tokens=0,
            vocab=VOCAB,
        )
        vocabulary = SimpleNamespace(rows=lambda grammars: sum(filter(None, grammars)))
        self.model = SimpleNamespace(plan=plan, lexicon=SimpleNamespace(vocabulary=vocabulary))
        pages = {pool: count + extra for pool, count in peak_pages(plan, CTX, 64).items()}
        self.cache = Cache(plan, CacheSize(CTX, pages, dict.fromkeys(pages, 3), 2))
        capacity = Capacity(slots, (64,), overlaps, 0.1, tiled)
        self.scheduler = Scheduler(self.model, self.cache, Speculator(self.model, None, AUTO, 0.1), capacity)
        self.roster = self.scheduler.roster
        self.pools = {pool: np.full((count, PAGE), -1) for pool, count in pages.items()}
        self.ids, self.states = np.zeros((slots, CTX), int), [None] * slots
        self.tables, self.paused = np.zeros((slots, len(groups), CTX // PAGE), int), [False] * slots
        self.in_flight, self.batches = [], []

    def generate(self, prompt, count, grammar=None, **keywords):
        options = Options.parse({"max_tokens": count, **keywords}, self.model)
        request = GenerateRequest(prompt, options, Output(options, [END], None), CTX, streaming=False)
        request.grammar = grammar
        self.roster.add([request])
        return request

    def step(self):
        self.batches.append(batch := self.scheduler.schedule())
        self.in_flight.append((batch, self._execute(batch)))
        while len(self.in_flight) > (self.scheduler.capacity.overlaps and batch.predictable):
            self.scheduler.update(*self.in_flight.pop(0))

    def _execute(self, batch):
        (changes,), capacity, outputs = batch.changes, self.scheduler.capacity, Outputs()
        for slot, checkpoint in changes.saves:
            checkpoint.state = self.states[slot]
        for slot, checkpoint in changes.loads.items():
            self.states[slot] = checkpoint.state if checkpoint else 0
        for pool, source, target in changes.copies:
            self.pools[pool][target] = self.pools[pool][source]
        for slot, (start, ids) in changes.ids.items():
            self.ids[slot, start : start + len(ids)] = ids
        for (slot, entry), page in changes.pages.items():
            self.tables[slot, *entry] = page
        sizes = [each.stop - each.start for each in batch.prefills + batch.decodes] if batch.prefills else []
        assert sum(sizes) <= capacity.rows
        assert not capacity.tiled or sum(-(-size // 32) for size in sizes) <= capacity.tiles(capacity.rows)
        outputs.wanted = [self._prefill(each) for each in batch.prefills]
        outputs.tokens = [self._decode(each) for each in batch.decodes]
        return outputs

    def _run(self, slot, start, stop):
        past = np.array(hashes(self.ids[slot, :stop].tolist()))
        for group, table in zip(self.plan.page_groups, self.tables[slot], strict=True):
            cells, pool = np.arange(stop), self.pools[group.pool]
            pool[table[cells[start:] // PAGE], cells[start:] % PAGE] = past[start:]
            seen = cells[(cells < group.sinks) | (cells > start - (group.window or CTX))]
            assert (pool[table[seen // PAGE], seen % PAGE] == past[seen]).all()
        if self.plan.has_state:
            assert self.states[slot] == (past[start - 1] if start else 0)
            self.states[slot] = past[-1]
        return past

    def _prefill(self, prefill):
        past = self._run(prefill.slot, prefill.start, prefill.stop)
        if not (wanted := prefill.wanted):
            return None
        own = np.float64(past[wanted.positions])
        if not wanted.targets:
            return own[:, None]
        chosen = np.concatenate([own + targets for targets in wanted.targets])
        return Logprobs(chosen, *np.zeros((2, len(chosen), 1)))

    def _decode(self, decode):
        slot, tokens = decode.slot, []
        if decode.blind and self.paused[slot]:
            return tokens
        for position in range(decode.start, decode.stop):
            tokens.append(int(self._run(slot, position, position + 1)[-1] % VOCAB))
            self.ids[slot, position + 1], self.paused[slot] = (
                tokens[-1],
                tokens[-1] in decode.request.output.end_ids,
            )
            if self.paused[slot]:
                break
        return tokens
