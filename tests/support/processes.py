"""Starts commands as the processes of one job, joined over loopback, and kills them."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

from tests.support import tasks
from tests.support.data import ROOT

PATIENCE = 600
WITHOUT_TORCH = """
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in ("torch", "transformers") else find(name, *rest)
from jaxir.cli import main
main()
"""


@contextmanager
def starting(devices=1):
    """Gives what starts so many processes, each with these simulated devices. None outlives the block."""
    started, pipe = [], subprocess.PIPE
    settings = tasks.OFFLINE | {"JAXIR_NUM_THREADS": "1", "JAX_NUM_CPU_DEVICES": str(devices)}

    def start(count, *arguments, program=WITHOUT_TORCH):
        with socket.create_server(("127.0.0.1", 0)) as free:
            joining = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", count]
        for index in range(count):
            place = [*joining, "--process-id", index] if count > 1 else []
            command = [sys.executable, "-c", program, *map(str, [*arguments, *place])]
            environment = os.environ | settings
            started.append(
                subprocess.Popen(command, cwd=ROOT, env=environment, stdout=pipe, stderr=pipe, text=True)
            )
        return started[-count:]

    try:
        yield start
    finally:
        for process in started:
            process.kill()
            process.wait()


def succeed(processes):
    outputs = [process.communicate(timeout=PATIENCE) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return [stdout for stdout, _ in outputs]


def lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def kill_once_it_grows(path, processes, victim):
    """By two lines, as the first may be a header. The other processes must end by themselves, and fail."""
    before = lines(path)
    while lines(path) < before + 2:
        for process in processes:
            assert process.poll() is None, process.communicate()
        time.sleep(0.002)
    processes[victim].kill()
    errors = [process.communicate(timeout=PATIENCE)[1] for process in processes]
    assert all(process.returncode for process in processes), errors
