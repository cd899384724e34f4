"""Listens, warms up, serves, and drains."""

import ipaddress
import os
import signal
import socket
import sys
from collections.abc import Callable

import uvicorn

from jaxir.api.llm import LLM
from jaxir.errors import JaxirError
from jaxir.serve.app import make_app
from jaxir.serve.service import Service
from jaxir.serve.settings import Settings

_SWITCH_SECONDS = 0.0005  # how long the engine's thread waits for Python while another compiles a schema


def run(load: Callable[[], LLM], settings: Settings, host: str, port: int, drain_seconds: int) -> None:
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not settings.api_key and not ipaddress.ip_address(address).is_loopback:
            print(
                f"warning: anyone who can reach {address} may use this server; give --api-key",
                file=sys.stderr,
            )
        llm = load()
        _ = llm.tokenizer  # a model without one is refused here, not by every request
        llm._scheduler.limit(settings.max_batch, settings.grammar_rows)
        service, failures = Service(llm, settings), list[Exception]()
        config = uvicorn.Config(
            make_app(service),
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=drain_seconds,
            lifespan="off",
            ws="none",
        )
        server = uvicorn.Server(config)

        def warm() -> None:
            llm.warm(settings.max_batch)
            print("ready", file=sys.stderr, flush=True)

        def stop(error: Exception) -> None:
            failures.append(error)
            server.should_exit = True

        print(
            f"listening on http://{f'[{address}]' if ':' in address else address}:{port}, and compiling",
            file=sys.stderr,
            flush=True,
        )
        sys.setswitchinterval(_SWITCH_SECONDS)
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn drains, then raises the signal again
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        service.worker.start(warm, stop)
        server.run([listener])
    if failures:
        raise failures[0]
    os._exit(0)  # the engine's thread may be inside XLA, which cannot be interrupted or outlived


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except (OSError, TypeError) as error:
        raise JaxirError(
            f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}"
        ) from None
