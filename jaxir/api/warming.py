"""Compiles each of the engine's programs by running a little work of each shape."""

from contextlib import suppress
from dataclasses import replace

from jaxir.api.prompts import Prompts
from jaxir.engine.options import Options, grammar_of
from jaxir.engine.runner import BATCH_BUCKETS, bucket
from jaxir.engine.scheduler import Scheduler
from jaxir.engine.speculation.policy import TREE_SIZES
from jaxir.errors import NonFiniteError
from jaxir.progress import track


def warm(scheduler: Scheduler, prompts: Prompts, options: Options, max_batch: int, schemas: bool) -> None:
    with scheduler.runner.lock:
        scheduler.runner.warm(heads=True)
        if prompts.vision:
            prompts.vision.warm()
            scheduler.runner.warm_inserts()
        if draft := scheduler.decoder.speculator.runner:
            draft.warm(heads=False)
    # With room for a whole tree, the costs of drafting are measured too.
    variants = [replace(options, max_tokens=TREE_SIZES[-1], max_passes=1)]
    if schemas and (lexicon := prompts.model.lexicon).usable_tokenizer and lexicon.template.end_ids:
        variants.append(replace(variants[0], schema=grammar_of({"type": "string"})))
    widest = bucket(max_batch, BATCH_BUCKETS)
    batches = [(lanes, each) for lanes in BATCH_BUCKETS if lanes <= widest for each in variants]
    for lanes, each in track(batches, "Compiling", len(batches)):
        with suppress(NonFiniteError):  # which says nothing about other prompts
            scheduler.finish([prompts.request([0], each) for _ in range(lanes // 2 + 1)])
