"""Runs a job from wherever it had got to."""

import difflib
import hashlib
import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import chain, islice, repeat
from pathlib import Path

from jaxir.api.llm import LLM
from jaxir.engine.options import Options
from jaxir.errors import JaxirError, JaxirWarning
from jaxir.evaluate.batch import output
from jaxir.evaluate.batch.admission import Overflow
from jaxir.evaluate.batch.answers import Answerer
from jaxir.evaluate.batch.manifest import Manifest
from jaxir.evaluate.batch.output import Tally
from jaxir.evaluate.batch.reading import Rows, open_rows
from jaxir.evaluate.batch.rows import SETTINGS, Json
from jaxir.evaluate.hosts import ALONE, Hosts
from jaxir.evaluate.identity import arithmetic, model_digest
from jaxir.files import Journal
from jaxir.progress import track

_MOST_NAMES = 1_000


def run_job(
    load: Callable[[], LLM],
    source: Path,
    target: Path,
    defaults: Json,
    *,
    overflow: Overflow = "error",
    retry_errors: bool = False,
    overwrite: bool = False,
    hosts: Hosts = ALONE,
) -> Tally:
    """Every process reads the input, and the first alone touches the output. Gives the whole job's tally."""
    if target.exists() and source.exists() and target.samefile(source):
        raise JaxirError(f"the output {target} is the input")
    defaults = defaults | {"seed": defaults.get("seed") or 0}
    with open_rows(source) as rows, ExitStack() as stack:
        digest, count = _survey(rows)
        if hosts.leads:
            files = _Files(target, stack, rows)
            if not overwrite:
                files.check_is_ours()
        llm = load()
        Options.parse(defaults, llm.model)  # which would otherwise fail every row
        settings = json.loads(json.dumps(defaults | arithmetic(llm) | {"overflow": overflow}))
        if vision := llm._prompts.vision:
            settings["image_encoder"] = vision.digest
        manifest = Manifest(digest, count, model_digest(llm), settings)
        hosts.agree({"input": digest, "model": manifest.model, **settings})

        start, end, failed = hosts.gather(
            files.resume(manifest, retry_errors, overwrite) if hosts.leads else None
        )[0]
        again = set(failed)
        due = (row for row in rows if row.number > end or row.number in again)
        answers = hosts.share(due, Answerer(llm, defaults, overflow, source.parent).answer_all)
        answers = iter(track(answers, "Resuming" if start else "Running", count - end + len(again)))
        if hosts.leads:
            files.write(answers, start)
        else:
            for _ in answers:
                pass
        return Tally(**hosts.gather(asdict(files.finish(manifest)) if hosts.leads else None)[0])


class _Files:
    """A retry writes the whole output again beside it, resumes like any job, and then takes its place."""

    def __init__(self, target: Path, stack: ExitStack, rows: Rows) -> None:
        self._target, self._stack, self._rows = target, stack, rows
        self._output = self._journal = stack.enter_context(Journal(target))
        self._manifest = target.with_name(f"{target.name}.manifest")
        self._retry = target.with_name(f"{target.name}.retry")

    def check_is_ours(self) -> None:
        if self._target.stat().st_size and not self._manifest.exists():
            raise JaxirError(
                f"{self._target} exists, with no manifest to resume from; --overwrite replaces it"
            )

    def resume(self, manifest: Manifest, retry_errors: bool, overwrite: bool) -> tuple[int, int, list[int]]:
        """How many rows are written, how many were ever run, and the numbers of those to run again."""
        if overwrite or not self._target.stat().st_size:
            before, found = None, Tally()
            self._output.truncate(0)
        else:
            before, found = Manifest.read(self._manifest), output.tally(self._rows, self._target)
            if changes := before.changes(manifest, found.answered if retry_errors else None):
                raise JaxirError(
                    f"cannot resume {self._target}: {', and '.join(changes)}. "
                    "Write to another file, or start again with --overwrite"
                )
            self._drop_tail(self._output, found)
        if not before or replace(before, answered=None) != manifest:
            self._retry.unlink(missing_ok=True)
            replace(manifest, answered=before.answered if before else None).write(self._manifest)
        if not (retry_errors and found.failed):
            return found.rows, found.rows, []
        self._journal = self._stack.enter_context(Journal(self._retry))
        self._drop_tail(self._journal, retried := output.tally(self._rows, self._retry))
        earlier = islice(enumerate(output.read_answers(self._target), 1), retried.rows, None)
        failed = [number for number, answer in earlier if answer.get("error")]
        return retried.rows, max(found.rows, retried.rows), failed

    def write(self, answers: Iterator[Json], start: int) -> None:
        retrying = self._journal is not self._output
        earlier = islice(output.read_answers(self._target), start, None) if retrying else ()
        for kept in chain(earlier, repeat(None)):
            if not (answer := kept if kept and not kept.get("error") else next(answers, None)):
                break
            self._journal.append(output.encode(answer))

    def finish(self, manifest: Manifest) -> Tally:
        if _digest(self._rows) != (manifest.input, manifest.rows):
            self._manifest.unlink()  # since the output may be part of the one and part of the other
            raise JaxirError(f"{self._rows.name} changed while the job ran; start again with --overwrite")
        self._journal.sync()
        if self._journal is not self._output:
            self._retry.replace(self._target)
        found = output.tally(self._rows, self._target)
        replace(manifest, answered=found.answered).write(self._manifest)
        return found

    @staticmethod
    def _drop_tail(journal: Journal, found: Tally) -> None:
        if found.foreign:
            raise JaxirError(
                f"cannot resume {journal.path}: its line {found.foreign:,} is not what the job wrote. "
                "Delete the lines from there on, or start again with --overwrite"
            )
        journal.truncate(found.size)


def _survey(rows: Rows) -> tuple[str, int]:
    """Reads all of the input before any work, so that a file that cannot be read fails at once."""
    names: set[str] = set()
    digest, count = _digest(rows, names)
    if not count:
        raise JaxirError(f"{rows.name} has no rows")
    for name in sorted(names - SETTINGS):
        for meant in difflib.get_close_matches(name.lower(), SETTINGS, n=1, cutoff=0.87):
            message = f"the field {name!r} is only copied to the output; did you mean {meant!r}?"
            warnings.warn(message, JaxirWarning, stacklevel=1)
    return digest, count


def _digest(rows: Rows, names: set[str] | None = None) -> tuple[str, int]:
    digest, count = hashlib.sha256(), 0
    for row in rows:
        digest.update(row.canonical())
        count += 1
        if names is not None and len(names) < _MOST_NAMES:
            names.update(row.fields)
    return digest.hexdigest(), count
