"""The files that a job writes: its output, the manifest beside it, and during a retry the next output."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, islice, repeat
from pathlib import Path

from jaxir.errors import JaxirError
from jaxir.evaluate.batch import output
from jaxir.evaluate.batch.images import image_digests
from jaxir.evaluate.batch.manifest import Manifest
from jaxir.evaluate.batch.output import Tally
from jaxir.evaluate.batch.reading import Rows
from jaxir.evaluate.batch.rows import Json
from jaxir.evaluate.batch.survey import survey
from jaxir.files import Journal


def files_of_job(target: Path) -> list[Path]:
    return [target, _beside(target, "manifest"), _beside(target, "retry")]


def begun_with_ctx(target: Path, retry_errors: bool) -> int | None:
    """The context that a job must resume with, whatever the default is now. A retry may have more room."""
    if not (
        target.is_file() and target.stat().st_size and os.path.lexists(path := _beside(target, "manifest"))
    ):
        return None
    manifest = Manifest.read(path)
    if retry_errors and manifest.answered and not manifest.retrying:
        return None
    return ctx if type(ctx := manifest.settings.get("ctx")) is int else None


def _beside(path: Path, suffix: str) -> Path:
    return Path(f"{path}.{suffix}")


class Storage:
    """A retry writes the whole output again beside it, resumes like any job, and then takes its place."""

    def __init__(self, target: Path, stack: ExitStack, rows: Rows, folder: Path, overwrite: bool) -> None:
        """`folder` is where the rows' images are."""
        self._stack, self._rows, self._folder = stack, rows, folder
        self._target, self._manifest, self._retry = files_of_job(target)
        self._output = self._journal = stack.enter_context(Journal(target))
        self.resumes = not overwrite and target.stat().st_size > 0
        self._stored = Manifest.read(self._manifest) if os.path.lexists(self._manifest) else None
        if self.resumes and not self._stored:
            raise JaxirError(f"{target} exists, with no manifest to resume from; --overwrite replaces it")
        self._owns_retry = (
            self._stored is not None
            and target.stat().st_size > 0
            and not _beside(self._retry, "manifest").exists()  # which makes it another job's output
            and output.is_retry_of(target, self._retry)
            and (self._stored.retrying or self._retry.stat().st_size > 0)
        )

    def resume(self, manifest: Manifest, former: list[str], retry_errors: bool) -> tuple[int, int, list[int]]:
        """How many rows are written, how many were ever run, and the numbers of those to run again.

        `former` has the digests that the model went by under older converters.
        """
        if not (before := self._stored if self.resumes else None):
            found = Tally()
            self._output.truncate(0)
        else:
            if before.model in former:
                before = replace(before, model=manifest.model)
            found = output.tally(self._rows, self._target)
            changes = before.changes(manifest, found.answered if retry_errors else None) or self._new_image()
            if changes:
                raise JaxirError(
                    f"cannot resume {self._target}: {', and '.join(changes)}. "
                    "Write to another file, or start again with --overwrite"
                )
            self._drop_tail(self._output, found)
        begun = replace(manifest, answered=before.answered if before else None)
        if not before or replace(before, retrying=False) != begun:
            if self._owns_retry:
                self._retry.unlink()
            begun.write(self._manifest)
        if not (retry_errors and found.failed):
            return found.rows, found.rows, []
        if os.path.lexists(self._retry) and not self._owns_retry:
            raise JaxirError(f"a retry needs the name {self._retry}, which another file has; move that one")
        replace(begun, retrying=True).write(self._manifest)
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
        if survey(self._rows).digest != manifest.input:
            self._manifest.unlink()  # since the output may be part of the one and part of the other
            raise JaxirError(f"{self._rows.name} changed while the job ran; start again with --overwrite")
        self._journal.sync()
        if self._journal is not self._output:
            self._retry.replace(self._target)
        found = output.tally(self._rows, self._target)
        replace(manifest, answered=found.answered).write(self._manifest)
        return found

    def _new_image(self) -> list[str]:
        """Names the first row that was answered about another image than its file now holds."""
        for row, answer in zip(self._rows, output.read_answers(self._target), strict=False):
            if seen := answer.get("image_sha256"):
                now = image_digests(self._folder, row.fields.get("image"))
                if len(now) == len(seen) and now != seen:  # one that was read and then removed is no change
                    return [f"the image of line {row.line:,} has changed"]
        return []

    @staticmethod
    def _drop_tail(journal: Journal, found: Tally) -> None:
        if found.foreign:
            raise JaxirError(
                f"cannot resume {journal.path}: its line {found.foreign:,} is not what the job wrote. "
                "Delete the lines from there on, or start again with --overwrite"
            )
        journal.truncate(found.size)
