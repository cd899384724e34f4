"""Starts a server on a free loopback port, for the benchmarks."""

import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxir import host


@contextmanager
def serving(*command: object, environment: dict[str, str] | None = None) -> Iterator[str]:
    """Its address, once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words, address = list(map(str, [*command, "--port", port])), f"http://127.0.0.1:{port}"
    quiet = subprocess.DEVNULL
    with subprocess.Popen(words, stdout=quiet, stderr=quiet, env=environment) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"{address}/health"):
                    break
                time.sleep(0.05)
            else:
                sys.exit(f"{' '.join(words)} failed")
            yield address
        finally:
            server.terminate()


def llama_server(folder: Path, model: Path, slots: int = 1) -> list[object]:
    return [
        folder / "build/bin/llama-server",
        "-m",
        model,
        "-t",
        host.thread_count(),
        "-c",
        max(2048, 512 * slots),
        "-np",
        slots,
    ]
