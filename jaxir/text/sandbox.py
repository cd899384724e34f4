"""Renders a model file's Jinja template in a process of its own.

Jinja's sandbox keeps a template away from Python's internals, but not from time and memory: a single
`9**9**9` or `'a'.ljust(10**10)` runs inside C, where nothing in this process could stop it. So one
small worker does the rendering, under limits that the operating system enforces.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxir.errors import JaxirError

MAX_SECONDS = 2.0  # of processor time, so that a busy machine does not fail a sound template
MAX_CHARACTERS = 8 * 2**20
MAX_MEMORY = 512 * 2**20


def render(source: str, variables: Mapping[str, Any]) -> str:
    """The text of a template. The variables are JSON values."""
    limits = {"seconds": MAX_SECONDS, "characters": MAX_CHARACTERS, "memory": MAX_MEMORY}
    reply = _WORKER.ask({"source": source, "variables": variables, "limits": limits})
    if "error" in reply:
        raise JaxirError(f"the chat template {reply['error']}")
    return reply["text"]


class _Worker:
    """Starts at the first request, and again after one that it did not survive."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def ask(self, request: Mapping[str, Any]) -> dict[str, str]:
        line = json.dumps(request).encode() + b"\n"
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._stop()
                self._process = _start()
            process = self._process
            assert process.stdin
            assert process.stdout
            try:
                with suppress(BrokenPipeError):
                    process.stdin.write(line)
                    process.stdin.flush()
                reply = process.stdout.readline()
            except BaseException:  # after an interrupt, the next request would be given this one's reply
                self._stop()
                raise
            if reply.endswith(b"\n"):
                return json.loads(reply)
            if (status := process.wait()) == -signal.SIGPROF:
                return {"error": f"ran past its limit of {MAX_SECONDS:g} seconds"}
            return {"error": f"could not be rendered: its process ended with status {status}"}

    def _stop(self) -> None:
        if self._process is not None:
            with suppress(BrokenPipeError), self._process:  # closes the pipes and waits
                self._process.kill()
            self._process = None


def _start() -> subprocess.Popen[bytes]:
    """Run the worker as a bare script, which finds Jinja where this process does and imports little else."""
    script = Path(__file__).with_name("sandbox_worker.py")
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-S", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C is for this process to handle
        )
    except OSError as error:
        raise JaxirError(f"cannot start the process that renders chat templates: {error}") from None


_WORKER = _Worker()
