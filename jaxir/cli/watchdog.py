"""Ends this process with a message once another of its job has failed or died.

The main thread may then be waiting in a collective, which nothing interrupts. So the process exits without
unwinding, which a job's files survive as they do a kill.
"""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import jax

from jaxir.evaluate.hosts import GONE, Hosts

_LOOK_SECONDS = 1
_GRACE_SECONDS = 3  # for the main thread to learn of a failure by itself
_BROKEN_COLLECTIVE = re.compile(r"\b(Gloo|NCCL) .*failed.*")


@contextmanager
def watching(hosts: Hosts) -> Iterator[None]:
    """An error in the block is passed on to the other processes."""
    ended = threading.Event()
    watcher = threading.Thread(target=_watch, args=(hosts, ended), name="jaxir-watchdog", daemon=True)
    watcher.start()
    try:
        yield
    except BaseException as error:
        if broken := _BROKEN_COLLECTIVE.search(str(error)):
            _say(f"{GONE}\n  {broken[0]}")
            os._exit(1)  # JAX's own exit would wait for the dead, and then abort
        hosts.report_failure(str(error) or type(error).__name__)
        raise
    finally:
        ended.set()
        watcher.join()


def _watch(hosts: Hosts, ended: threading.Event) -> None:
    while not ended.wait(_LOOK_SECONDS):
        if (failure := hosts.failure()) and not ended.wait(_GRACE_SECONDS):
            _say(failure)
            with suppress(RuntimeError):
                jax.distributed.shutdown()  # for which the process that failed is waiting
            os._exit(1)


def _say(message: str) -> None:
    os.write(2, f"error: {message}\n".encode(errors="replace"))
