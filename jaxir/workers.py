"""A process beside this one, for work that must be stoppable or must not hold Python's lock."""

import atexit
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from jaxir.errors import JaxirError

_NICENESS = 10


class EndedError(Exception):
    """The process did not survive a request."""

    def __init__(self, status: int) -> None:
        super().__init__(f"its process ended with status {status}")
        self.status = status


class WorkerProcess:
    """Python with these arguments, which answers each line of JSON with one.

    It starts at the first request, and again after one that it did not survive.
    """

    def __init__(self, does: str, *arguments: str) -> None:
        self._does, self._arguments = does, arguments
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self.stop)

    def start(self) -> None:
        """Ahead of a request, so that it gets ready while this process does something else."""
        with self._lock:
            self._running()

    def ask(self, line: str) -> Any:
        with self._lock:
            process = self._running()
            assert process.stdin
            assert process.stdout
            try:
                with suppress(BrokenPipeError):
                    process.stdin.write(line.encode() + b"\n")
                    process.stdin.flush()
                reply = process.stdout.readline()
            except BaseException:  # after an interrupt, the next request would be given this one's reply
                self.stop()
                raise
            if not reply.endswith(b"\n"):
                raise EndedError(process.wait())
        return json.loads(reply)

    def stop(self) -> None:
        if self._process is not None:
            with suppress(BrokenPipeError), self._process:  # closes the pipes and waits
                self._process.kill()
            self._process = None

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = self._start()
        return self._process

    def _start(self) -> subprocess.Popen[bytes]:
        try:
            return subprocess.Popen(
                [sys.executable, "-P", *self._arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C is for this process to handle
            )
        except OSError as error:
            raise JaxirError(f"cannot start the process that {self._does}: {error}") from None


def answer_lines(answer: Callable[[str], str]) -> None:
    """Be such a process, and leave the processor to the model when both want it."""
    os.nice(_NICENESS)
    for line in sys.stdin:
        print(answer(line), flush=True)
