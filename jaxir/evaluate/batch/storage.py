"""The files that a job writes: its answers as lines, those beside them, and from the lines any Parquet."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, islice, repeat
from pathlib import Path
from typing import NamedTuple

from jaxir.errors import JaxirError
from jaxir.evaluate.batch import output
from jaxir.evaluate.batch.ahead import Ahead
from jaxir.evaluate.batch.images import image_digests
from jaxir.evaluate.batch.manifest import Manifest
from jaxir.evaluate.batch.output import Tally
from jaxir.evaluate.batch.reading import Rows
from jaxir.evaluate.batch.rows import Json
from jaxir.evaluate.batch.survey import survey
from jaxir.extras import from_extra
from jaxir.files import Journal

_PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")


class Files(NamedTuple):
    target: Path
    lines: Path
    """The answers as JSON Lines. It is the target, unless that is Parquet, which cannot be appended to."""
    manifest: Path
    retry: Path
    ahead: Path


def files_of_job(target: Path, overwrite: bool = False) -> Files:
    """A job that was begun as JSON Lines goes on as that, whatever its name."""
    lines, *others = (_beside(target, each) for each in ("answers", "manifest", "retry", "ahead"))
    if target.suffix.lower() not in _PARQUET_SUFFIXES or (not overwrite and output.starts_as_answers(target)):
        lines = target
    return Files(target, lines, *others)


def begun_with_ctx(target: Path, retry_errors: bool) -> int | None:
    """The context that a job must resume with, whatever the default is now. A retry may have more room."""
    files = files_of_job(target)
    if not (any(map(_has_content, (files.lines, files.ahead))) and os.path.lexists(files.manifest)):
        return None
    manifest = Manifest.read(files.manifest)
    if retry_errors and manifest.answered and not manifest.retrying:
        return None
    return ctx if type(ctx := manifest.settings.get("ctx")) is int else None


def _beside(path: Path, suffix: str) -> Path:
    return Path(f"{path}.{suffix}")


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


class Storage:
    """A retry writes all the lines again beside them, resumes like any job, and then takes their place.

    A Parquet file is there only while it has all the lines as they are.
    """

    def __init__(self, target: Path, stack: ExitStack, rows: Rows, folder: Path, overwrite: bool) -> None:
        """`folder` is where the rows' images are."""
        self._stack, self._rows, self._folder = stack, rows, folder
        self._target, self._lines, self._manifest, self._retry, ahead = files_of_job(target, overwrite)
        self._output = self._journal = stack.enter_context(Journal(self._lines))
        self._ahead = Ahead(ahead, stack)
        self._stored = Manifest.read(self._manifest) if os.path.lexists(self._manifest) else None
        self.resumes = not overwrite and (
            _has_content(self._lines) or bool(self._stored and _has_content(ahead))
        )
        if self._lines != target:
            self._check_parquet(overwrite)
        if self.resumes and not self._stored:
            raise JaxirError(f"{target} exists, with no manifest to resume from; --overwrite replaces it")
        self._owns_retry = (
            self._stored is not None
            and _has_content(self._lines)
            and not _beside(self._retry, "manifest").exists()  # which makes it another job's output
            and output.is_retry_of(self._lines, self._retry)
            and (self._stored.retrying or self._retry.stat().st_size > 0)
        )

    def resume(
        self, manifest: Manifest, former: list[str], retry_errors: bool
    ) -> tuple[int, list[int], list[int]]:
        """How many rows were ever written, the numbers of those to run again, and of those answered ahead.

        `former` has the digests that the model went by under older converters.
        """
        self._start, written, again = self._resume_lines(manifest, former, retry_errors)
        self._due = chain(again, range(written + 1, manifest.rows + 1))
        self._ahead.resume(manifest, written, again, keep=self.resumes)
        return written, again, list(self._ahead.held)

    def _resume_lines(
        self, manifest: Manifest, former: list[str], retry_errors: bool
    ) -> tuple[int, int, list[int]]:
        """How many lines the journal has, how many were ever written, and the numbers of those to retry."""
        if not (before := self._stored if self.resumes else None):
            found = Tally()
            self._remove_parquet()
            self._output.truncate(0)
        else:
            if before.model in former:
                before = replace(before, model=manifest.model)
            found = output.tally(self._rows, self._lines)
            changes = before.changes(manifest, found.answered if retry_errors else None) or self._new_image()
            if changes:
                raise JaxirError(
                    f"cannot resume {self._target}: {', and '.join(changes)}. "
                    "Write to another file, or start again with --overwrite"
                )
            self._drop_tail(self._output, found)
            if found.rows < manifest.rows:
                self._remove_parquet()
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
        earlier = islice(enumerate(output.read_answers(self._lines), 1), retried.rows, None)
        failed = [number for number, answer in earlier if answer.get("error")]
        return retried.rows, max(found.rows, retried.rows), failed

    def write(self, numbered: Iterator[tuple[int, Json]]) -> None:
        """Takes the answers that are due, with their rows' numbers, in any order."""
        answers, retrying = self._ahead.in_order(self._due, numbered), self._journal is not self._output
        earlier = islice(output.read_answers(self._lines), self._start, None) if retrying else ()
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
            self._remove_parquet()
            self._retry.replace(self._lines)
        self._ahead.remove()
        found = output.tally(self._rows, self._lines, graded := "gold" in manifest.settings)
        replace(manifest, answered=found.answered).write(self._manifest)
        if self._lines != self._target and not _has_content(self._target):
            from jaxir.evaluate.batch.parquet_output import write_parquet

            write_parquet(self._lines, self._target, self._rows, graded)
        return found

    def _check_parquet(self, overwrite: bool) -> None:
        from_extra("pyarrow", "parquet")
        if self._target.exists() and not self._target.is_file():
            raise JaxirError(f"cannot write {self._target}: it is not a plain file")
        if _has_content(self._lines) and (not self._stored or _beside(self._lines, "manifest").exists()):
            raise JaxirError(f"the job needs the name {self._lines}, which another file has; move that one")
        if _has_content(self._target) and not (self.resumes or overwrite):
            raise JaxirError(
                f"{self._target} exists, with no {self._lines} to resume from; --overwrite replaces it"
            )

    def _remove_parquet(self) -> None:
        if self._lines != self._target:
            self._target.unlink(missing_ok=True)

    def _new_image(self) -> list[str]:
        """Names the first row that was answered about another image than its file now holds."""
        for row, answer in zip(self._rows, output.read_answers(self._lines), strict=False):
            if seen := answer.get("image_sha256"):
                now = image_digests(self._folder, row.fields.get("image"))
                if len(now) == len(seen) and now != seen:  # one that was read and then removed is no change
                    return [f"the image of {row.place} has changed"]
        return []

    @staticmethod
    def _drop_tail(journal: Journal, found: Tally) -> None:
        if found.foreign:
            raise JaxirError(
                f"cannot resume {journal.path}: its line {found.foreign:,} is not what the job wrote. "
                "Delete the lines from there on, or start again with --overwrite"
            )
        journal.truncate(found.size)
