"""Made-up work of every shape, which compiles the programs that real work will need."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxir.engine.batch import BATCH_BUCKETS, DRAW_BUCKETS, Batch, Decode, Prefill, bucket
from jaxir.engine.inserts import Embeddings, Insert
from jaxir.engine.options import Options, grammar_of
from jaxir.engine.output import Output
from jaxir.engine.request import GenerateRequest
from jaxir.engine.scheduler import Scheduler


class Warmup:
    def __init__(self, scheduler: Scheduler, options: Options, sequences: int, schemas: bool) -> None:
        """Of the options, only the drafter and its policy matter."""
        self._scheduler, self._sequences = scheduler, min(sequences, scheduler.capacity.sequences)
        self._variants = [replace(options, max_tokens=1, min_tokens=0, max_passes=1)]
        if schemas and (lexicon := scheduler.model.lexicon).usable_tokenizer and lexicon.template.end_ids:
            self._variants.append(replace(self._variants[0], schema=grammar_of({"type": "string"})))

    def riders(self) -> Iterator[Batch]:
        """Sequences that would draw in a ragged batch, but have room for no token."""
        most = bucket(min(self._sequences - 1, self._scheduler.capacity.riders), (0, *DRAW_BUCKETS))
        for options in self._variants:
            idle = Decode(
                self._request(options), slot=0, start=0, stop=0, passes=0, blind=False, bias=options.bias
            )
            for size in (size for size in DRAW_BUCKETS if size <= most):
                yield Batch(decodes=[idle] * size, grammar_rows=self._scheduler.grammar_rows)

    def embedding(self) -> Prefill:
        vectors = Embeddings.of(np.zeros((1, self._scheduler.model.plan.embedding_width), np.float32))
        request = self._request(self._variants[0])
        return Prefill(request, slot=0, start=0, stop=1, extent=1, inserts=[Insert(0, vectors)])

    def bursts(self) -> list[list[GenerateRequest]]:
        """With room for a whole tree, so that the costs of drafting are measured too."""
        speculator, bursts = self._scheduler.speculator, []
        for options in self._variants:
            tokens = speculator.size([sample := self._request(options)])
            speculator.forget(sample)
            for size in (size for size in BATCH_BUCKETS if size // 2 < self._sequences):
                bursts.append(
                    [self._request(replace(options, max_tokens=tokens)) for _ in range(size // 2 + 1)]
                )
        return bursts

    def _request(self, options: Options) -> GenerateRequest:
        ctx = self._scheduler.cache.size.ctx
        return GenerateRequest([0], options, Output(options, (), None), ctx, streaming=False)
