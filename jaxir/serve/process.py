"""Listens, warms up, serves, and drains."""

import gc
import ipaddress
import os
import signal
import socket
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import psutil
import uvicorn

from jaxir.api.llm import LLM
from jaxir.convert.tasks import GENERATE, Task
from jaxir.errors import JaxirError
from jaxir.serve.app import make_app
from jaxir.serve.models import load_all
from jaxir.serve.service import Service
from jaxir.serve.settings import Settings

_SWITCH_SECONDS = 0.0002  # how long the engine's thread waits for Python while another prepares a request


def run(
    load: partial[LLM],
    others: Mapping[Task, str],
    settings: Settings,
    port: int,
    drain_seconds: int,
) -> None:
    with _listen(settings.access.address, port) as listener:
        address, port = listener.getsockname()[:2]
        on_loopback = ipaddress.ip_address(address).is_loopback
        if not settings.access.key and not on_loopback:
            print(
                f"warning: anyone who can reach {address} may use this server; give --api-key",
                file=sys.stderr,
            )
        served, failures = load_all(load, others, settings), list[Exception]()
        config = uvicorn.Config(
            make_app(served, on_loopback),
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=drain_seconds,
            lifespan="off",
            ws="none",
        )
        server = uvicorn.Server(config)

        def work() -> None:
            try:
                for service in served.services.values():
                    service.warm()
            except Exception as error:
                failures.append(error)
                server.should_exit = True
                return
            _freeze()
            served.places.ready = True
            print("ready", file=sys.stderr, flush=True)
            if llm := served.services.get(GENERATE):
                if llm.compiles_later:
                    threading.Thread(target=_warm_the_rest, args=[llm], name="compiler", daemon=True).start()
                llm.worker.run()

        print(
            f"listening on http://{f'[{address}]' if ':' in address else address}:{port}, and compiling",
            file=sys.stderr,
            flush=True,
        )
        sys.setswitchinterval(_SWITCH_SECONDS)
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn drains, then raises the signal again
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        threading.Thread(target=work, name="engine", daemon=True).start()
        server.run([listener])
    if failures:
        raise failures[0]
    for child in psutil.Process().children():  # a busy one would finish its schema first
        with suppress(psutil.NoSuchProcess):
            child.kill()
    os._exit(0)  # the engine's thread may be inside XLA, which cannot be interrupted or outlived


def _warm_the_rest(service: Service) -> None:
    try:
        service.warm_the_rest()
    except Exception as error:
        print(f"warning: the other programs will compile on first use: {error}", file=sys.stderr, flush=True)
    else:
        _freeze()
        print("compiled the other programs", file=sys.stderr, flush=True)


def _freeze() -> None:
    """Or each full collection would stop every thread, to go through JAX, the model and its programs."""
    gc.collect()
    gc.freeze()


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except (OSError, TypeError) as error:
        raise JaxirError(
            f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}"
        ) from None
