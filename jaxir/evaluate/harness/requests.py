"""Runs the harness's requests, shared among hosts, and keeps their results so that a run can resume."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from jaxir.api.batcher import Batcher
from jaxir.api.llm import LLM
from jaxir.errors import JaxirError
from jaxir.evaluate.hosts import Hosts
from jaxir.evaluate.identity import arithmetic, model_digest
from jaxir.evaluate.pipeline import Admitted, run_in_order
from jaxir.files import Journal, whole_lines
from jaxir.progress import track

FORMAT = "jaxir eval answers"
VERSION = 1


class Scoring(NamedTuple):
    context: list[int]
    continuations: list[list[int]]


class Generation(NamedTuple):
    prompt: list[int]
    keywords: dict[str, Any]


class Answers:
    """The file has a header, then a line of key and result for each request.

    A key covers the model and the whole request, so a changed task or model finds nothing stale.
    """

    def __init__(self, llm: LLM, hosts: Hosts, path: Path | str | None) -> None:
        self._llm = llm
        self._hosts = hosts
        self._path = Path(path) if path and hosts.leads else None
        self._needs_identity = bool(path) or hosts.count > 1

    def of(self, requests: Sequence[Scoring | Generation], description: str) -> list[Any]:
        """A scoring gives a log-probability and whether it is greedy, for each; a generation its tokens."""
        keys = [_digest([self._identity, request]) for request in requests]
        self._hosts.agree({"model and settings": self._identity, "requests": _digest(keys)})
        with self._journal() as (journal, stored):
            known = self._hosts.gather({key: stored[key] for key in keys if key in stored})[0]
            due = {key: request for key, request in zip(keys, requests, strict=True) if key not in known}
            results = self._hosts.share(due.values(), partial(run_in_order, self._llm, admit=_admit))
            for result, key in zip(track(results, description, len(due)), due, strict=True):
                known[key] = result
                if journal:
                    journal.append(_line([key, result]))
        return [known[key] for key in keys]

    @cached_property
    def _identity(self) -> str:
        return _digest([model_digest(self._llm), arithmetic(self._llm)]) if self._needs_identity else ""

    @contextmanager
    def _journal(self) -> Iterator[tuple[Journal | None, dict[str, Any]]]:
        if not self._path:
            yield None, {}
            return
        header = _line({"format": FORMAT, "version": VERSION})
        with Journal(self._path) as journal:
            lines = list(whole_lines(self._path))
            try:
                if not header.startswith(lines[0] if lines else self._path.read_bytes()):
                    raise ValueError
                stored = dict(map(json.loads, lines[1:]))
            except (ValueError, TypeError):
                raise JaxirError(
                    f"{self._path} holds no answers that this jaxir can read; move it, or rename the output"
                ) from None
            journal.truncate(sum(map(len, lines)))
            if not lines:
                journal.append(header)
            yield journal, stored


def _admit(batcher: Batcher, request: Scoring | Generation) -> Admitted[Any]:
    if isinstance(request, Generation):
        ticket = batcher.admit(request.prompt, **request.keywords)
        return [ticket], lambda: ticket.result.tokens
    ticket = batcher.admit_score(request.context, request.continuations)
    return [ticket], lambda: [(score.logprob, score.is_greedy) for score in ticket.result]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"
