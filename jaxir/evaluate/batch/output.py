"""A job's output: a JSON line for each row, in order, so that the file itself says how far the job got."""

import filecmp
import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from jaxir.evaluate.batch.rows import Json, Row
from jaxir.files import whole_lines

_LISTED_FAILURES = 5
_OPENING = b'{"id": '
_LINE_BREAKS = {ord(each): f"\\u{ord(each):04x}" for each in "\x85\u2028\u2029"}  # as some readers take them


@dataclass
class Tally:
    rows: int = 0
    failed: int = 0
    failures: list[str] = field(default_factory=list)
    """The first few."""
    size: int = 0
    """The bytes that those rows take. Whatever follows them was cut off in the writing."""
    answered: str = ""
    """A digest of the input of the rows that did not fail."""
    foreign: int | None = None
    """The first line that is not the answer to its row."""
    graded: int = 0
    correct: float = 0
    """A row with several draws counts as the share of them that is right."""


def encode(answer: Json | tuple[int, Json]) -> bytes:
    text = json.dumps(answer, ensure_ascii=False).translate(_LINE_BREAKS)
    return text.encode(errors="backslashreplace") + b"\n"


def read_answers(path: Path) -> Iterator[Json]:
    return (answer for answer, _ in _parsed(path) if answer)


def mark(answer: Json) -> float | None:
    """From 0 to 1, for an answer of a job with a gold column. None if it failed or has no gold."""
    correct = answer.get("correct")
    return sum(correct) / len(correct) if isinstance(correct, list) else correct


def tally(rows: Iterable[Row], path: Path, graded: bool = False) -> Tally:
    """Goes through what has been written, beside the rows that it answers."""
    found, digest, remaining = Tally(), hashlib.sha256(), iter(rows)
    for answer, size in _parsed(path):
        row = next(remaining, None)
        if not row or "id" not in answer or (not answer.get("error") and answer["id"] != row.id):
            found.foreign = found.rows + 1
            break
        found.rows += 1
        found.size += size
        if not (error := answer.get("error")):
            digest.update(row.canonical())
            if graded and (share := mark(answer)) is not None:
                found.graded, found.correct = found.graded + 1, found.correct + share
            continue
        found.failed += 1
        if len(found.failures) < _LISTED_FAILURES:
            message = error.get("message") if isinstance(error, dict) else error
            found.failures.append(f"id {json.dumps(answer['id'])}: {message}")
    found.answered = digest.hexdigest()
    return found


def starts_as_answers(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_OPENING)) == _OPENING


def is_retry_of(path: Path, retry: Path) -> bool:
    """Whether a file is the output written again, or the start of that: the same but for the failed rows."""
    if retry.is_symlink() or not retry.is_file() or filecmp.cmp(path, retry, shallow=False):
        return False
    earlier, size = read_answers(path), 0
    for answer, length in _parsed(retry):
        kept, size = next(earlier, None), size + length
        if not (answer == kept if kept and not kept.get("error") else _is_answer(answer)):
            return False
    with retry.open("rb") as file:
        file.seek(size)
        return _OPENING.startswith(file.read(len(_OPENING)).rstrip(b"\0"))


def _is_answer(line: Json) -> bool:
    return "id" in line and ("error" in line or "prompt_tokens" in line)


def _parsed(path: Path) -> Iterator[tuple[Json, int]]:
    for line in whole_lines(path):
        try:
            answer = json.loads(line)
        except (ValueError, RecursionError):
            answer = None
        yield answer if isinstance(answer, dict) else {}, len(line)
