"""Renders Jinja templates, a model file's or a job's, in a process of its own.

Jinja's sandbox keeps a template away from Python's internals, but not from time and memory: a single
`'a'.ljust(10**10)` runs inside C, where nothing in this process could stop it. So a small worker does the
rendering. It counts the template's steps, and the operating system bounds the rest.
"""

import json
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxir.errors import JaxirError
from jaxir.pacing import pace
from jaxir.workers import EndedError, WorkerProcess

MAX_STEPS = 5_000_000
MAX_CHARACTERS = 8 * 2**20
MAX_MEMORY = 512 * 2**20
STUCK_SECONDS = 60.0
"""Of processor time, and far more than the steps take. It is for built-in functions, which count none."""
_LONG = 2**16  # characters of variables, from which they have another worker, so as to hold up no short chat

# Bare scripts, which find Jinja where this process does and import little else.
_FOR_SHORT, _FOR_LONG = (
    WorkerProcess("renders chat templates", "-S", str(Path(__file__).with_name("sandbox_worker.py")))
    for _ in range(2)
)


class TemplateError(JaxirError):
    """The template refused its variables, or failed on them, within its limits."""


def start() -> None:
    """For a command that will soon render a template, and has a model to load first."""
    _FOR_SHORT.start()


def render(source: str, variables: Mapping[str, Any]) -> str:
    """The text of a chat template. The variables are JSON values."""
    return _rendered("the chat template", source, variables)


def render_cells(source: str, cells: Mapping[str, Any], name: str, seed: str) -> str:
    """The text of a template over a table's row. Errors call it `name`. `seed` is for its `random` filter."""
    return _rendered(name, source, cells, row_seed=seed)


def _rendered(name: str, source: str, variables: Mapping[str, Any], **more: str) -> str:
    limits = {"steps": MAX_STEPS, "characters": MAX_CHARACTERS, "memory": MAX_MEMORY, "stuck": STUCK_SECONDS}
    line = json.dumps({"source": source, "variables": variables, "limits": limits, **more})
    pace((size := len(line) - len(source)) // 4)
    try:
        reply = (_FOR_LONG if size > _LONG else _FOR_SHORT).ask(line)
    except EndedError as error:
        problem = "is stuck" if error.status == -signal.SIGPROF else f"could not be rendered: {error}"
        reply = {"error": problem}
    if "error" in reply:
        raise (TemplateError if reply.get("own") else JaxirError)(f"{name} {reply['error']}")
    return reply["text"]
