"""Measures each model in turn, and sets it beside the first."""

import gc
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxir.api.llm import LLM
from jaxir.api.prompts import naming
from jaxir.convert.documents import DocumentSource
from jaxir.convert.model_files import model_files
from jaxir.convert.sources import locate, open_stored
from jaxir.errors import JaxirError
from jaxir.evaluate import speed
from jaxir.evaluate.accuracy import accuracy, paired_difference
from jaxir.evaluate.batch.rows import Json
from jaxir.evaluate.compare.questions import Graded
from jaxir.evaluate.compare.text import Text

Questions = Callable[[LLM, str], dict[str, Graded]]
"""Takes a model and its name, and gives its marks under each heading."""

_PREFILL_TOKENS, _DECODE_TOKENS, _TIMED_RUNS = 512, 64, 3


class Entry(NamedTuple):
    name: str
    source: str
    size: int
    """Of its files, in bytes."""
    ctx: int


def find_models(sources: Sequence[str], ir: DocumentSource | None) -> list[Entry]:
    """Opens each without reading its weights, so that a bad name or file stops the work before it starts."""
    names = [Path(source).name.removesuffix(".gguf") for source in sources]
    entries = []
    for name, source in zip(names, sources, strict=True):
        with naming(source):
            ctx, path = open_stored(source, ir)[1].ctx, locate(source, any_family=ir is not None)
        own = {each for each in model_files(path) if each.is_file() and "mmproj" not in each.name}
        label = name if name and names.count(name) == 1 else source
        entries.append(Entry(label, source, sum(each.stat().st_size for each in own), ctx))
    return entries


def compare_models(
    entries: Sequence[Entry], load: Callable[[str], LLM], text: Text | None, questions: Sequence[Questions]
) -> Iterator[Json]:
    """Each model's figures. One that fails has an `error` in their place, unless it is the reference."""
    reference: dict[str, Graded] = {}
    for index, entry in enumerate(entries):
        print(f"{index + 1} of {len(entries)}: {entry.name}", file=sys.stderr)
        known = {"name": entry.name, "source": entry.source, "bytes": entry.size}
        gc.collect()  # the model before, whose parts refer to each other
        try:
            figures, graded = _measure(load(entry.source), entry.name, text, questions)
        except JaxirError as error:
            if not index:
                raise JaxirError(f"{entry.name}: {error}") from None
            yield known | {"error": str(error)}
            continue
        yield (
            known
            | figures
            | {"accuracy": {name: _scores(graded[name], reference.get(name)) for name in graded}}
        )
        reference = reference if index else graded


def _measure(
    llm: LLM, name: str, text: Text | None, questions: Sequence[Questions]
) -> tuple[Json, dict[str, Graded]]:
    figures = text.measure(llm) if text else {}
    graded = {heading: each for ask in questions for heading, each in ask(llm, name).items()}
    timers = {
        "prefill": partial(speed.prefill_rate, llm, min(_PREFILL_TOKENS, llm.ctx - 1)),
        "decode": partial(speed.decode_rate, llm, _DECODE_TOKENS),
    }
    for kind, timer in timers.items():  # the first run compiles
        figures[kind] = statistics.median([timer() for _ in range(1 + _TIMED_RUNS)][1:])
    return figures, graded


def _scores(graded: Graded, reference: Graded | None) -> dict[str, Any]:
    marks = graded.marks[~np.isnan(graded.marks)]
    found = accuracy(float(marks.sum()), len(marks))._asdict() if len(marks) else {}
    difference = paired_difference(graded.marks, reference.marks) if reference else None
    return found | {
        "failed": graded.failed,
        "answers": graded.answers,
        "difference": difference and difference._asdict(),
    }
