"""Answers that were ready before their turn in the output. They wait in a file, so that a kill loses none."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from jaxir.errors import JaxirError
from jaxir.evaluate.batch import output
from jaxir.evaluate.batch.manifest import Manifest
from jaxir.evaluate.batch.rows import Json
from jaxir.files import Journal, whole_lines

_OPENING = b'{"format": "jaxir batch ahead", "job": "'
_SPENT_LINES = 1_024  # before the file is emptied, which waits for the disk


class Ahead:
    """The file has a header that names the job, then a line of number and answer for each row."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        if os.path.lexists(path) and not _is_ours(path):
            raise JaxirError(f"the job needs the name {path}, which another file has; move that one")
        self._journal = stack.enter_context(Journal(path))
        self._header, self._lines = b"", 0
        self.held: dict[int, Json] = {}

    def resume(self, manifest: Manifest, written: int, again: Iterable[int], keep: bool) -> None:
        """If `keep`, hold what this job left for the rows that are due: past `written`, or among `again`."""
        job = json.dumps([manifest.input, manifest.model, manifest.settings], sort_keys=True)
        self._header = _OPENING + hashlib.sha256(job.encode()).hexdigest().encode() + b'"}\n'
        lines, size, retried = whole_lines(self._journal.path), 0, set(again)
        if keep and next(lines, None) == self._header:
            with suppress(ValueError, TypeError):  # what follows a damaged line is run again
                for line in lines:
                    number, answer = json.loads(line)
                    if number > written or number in retried:
                        self.held[number] = answer
                    self._lines, size = self._lines + 1, (size or len(self._header)) + len(line)
        self._journal.truncate(size)

    def in_order(self, due: Iterable[int], answers: Iterator[tuple[int, Json]]) -> Iterator[Json]:
        """The answers to the rows of these numbers, from those held and those that come in any order."""
        for wanted in due:
            while wanted not in self.held:
                if not (arrived := next(answers, None)):
                    return
                number, answer = arrived
                self.held[number] = answer
                # A failure may be retried, and an image may change, before the job goes on.
                if number != wanted and not (answer.get("error") or "image_sha256" in answer):
                    self._journal.append(self._header * (not self._lines) + output.encode(arrived))
                    self._lines += 1
            yield self.held.pop(wanted)
            if not self.held and self._lines > _SPENT_LINES:
                self._journal.truncate(0)
                self._lines = 0

    def remove(self) -> None:
        self._journal.path.unlink(missing_ok=True)


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return _OPENING.startswith(file.read(len(_OPENING)).rstrip(b"\0"))
