"""Asks a model a job's rows or the harness's tasks, and gives its mark for each question."""

import hashlib
import json
import math
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxir.api.llm import LLM
from jaxir.errors import JaxirWarning
from jaxir.evaluate.accuracy import Marks
from jaxir.evaluate.batch.job import Job
from jaxir.evaluate.batch.output import mark, read_answers
from jaxir.evaluate.batch.rows import Json

if TYPE_CHECKING:
    from jaxir.evaluate.harness.tasks import Tasks

_LONGEST_NAME = 50


class Graded(NamedTuple):
    marks: Marks
    failed: int = 0
    answers: str | None = None
    """The file of a job's answers."""


def ask_rows(llm: LLM, job: Job, folder: Path, name: str) -> dict[str, Graded]:
    """The answers' file is named for the model and the job, so that it resumes only as the same."""
    digest = hashlib.sha256(json.dumps(asdict(job.manifest(llm))).encode()).hexdigest()
    target = folder / f"{Path(name).name[:_LONGEST_NAME]}-{digest[:12]}.jsonl"
    tally = job.run(lambda: llm, target, quiet=True)
    marks = np.fromiter((np.nan if (m := mark(each)) is None else m for each in read_answers(target)), float)
    return {"Accuracy": Graded(marks, tally.failed, str(target))}


def ask_tasks(llm: LLM, tasks: "Tasks", answers: Path, seed: int, **options: Any) -> dict[str, Graded]:
    """For each task and each metric that is a mean of marks. A group pools the documents of its tasks."""
    from jaxir.evaluate.harness import JaxirLM
    from jaxir.evaluate.harness.tasks import run_tasks

    model = JaxirLM(llm, seed=seed, answers=answers)
    results = run_tasks(model, tasks, log_samples=True, bootstrap_iters=0, **options)
    members, found = results.get("group_subtasks", {}), {}
    for name in (each for each in results["results"] if not any(each in inner for inner in members.values())):
        leaves = [dict(_marks(results, leaf)) for leaf in _leaves(name, members)]
        if not (shared := [metric for metric in leaves[0] if all(metric in each for each in leaves)]):
            warnings.warn(f"{name} is left out: it reports no accuracy", JaxirWarning, stacklevel=1)
        for metric in shared:
            found[f"{name} {metric}"] = Graded(np.concatenate([each[metric] for each in leaves]))
    return found


def _leaves(name: str, members: dict[str, list[str]]) -> list[str]:
    return [leaf for each in sorted(members.get(name, ())) for leaf in _leaves(each, members)] or [name]


def _marks(results: Json, task: str) -> Iterator[tuple[str, Marks]]:
    values: dict[tuple[str, str], list[Any]] = {}
    for sample in sorted(results["samples"][task], key=lambda each: each["doc_id"]):
        for metric in sample["metrics"]:
            values.setdefault((metric, sample["filter"]), []).append(sample[metric])
    for (metric, filter), marks in values.items():
        reported = results["results"][task].get(f"{metric},{filter}")
        numbers = all(isinstance(each, int | float) and 0 <= each <= 1 for each in (reported, *marks))
        if numbers and math.isclose(reported, np.mean(marks), abs_tol=1e-6):
            yield metric if filter == "none" else f"{metric} ({filter})", np.array(marks, float)
