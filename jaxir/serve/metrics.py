"""Prometheus metrics."""

from collections.abc import Callable

import jax
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from jaxir.engine.results import Usage
from jaxir.engine.scheduler import Scheduler

_COMPILATION = "/jax/core/compile/backend_compile_duration"
_KINDS = {
    "prompt": "prompt_tokens",
    "cached": "cached_tokens",
    "completion": "completion_tokens",
    "drafted": "drafted",
    "accepted": "accepted",
}


class Metrics:
    def __init__(self, scheduler: Scheduler, open_sequences: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "jaxir_requests", "Requests for the model", ["route", "status"], registry=registry
        )
        self.first_token = Histogram(
            "jaxir_first_token_seconds", "From a stream's arrival to its first token", registry=registry
        )
        self._tokens = Counter("jaxir_tokens", "Of finished generations", ["kind"], registry=registry)
        pages = scheduler.runner.pages
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "sequences_open": ("Being prepared, waiting, running or being read", open_sequences),
            "sequences_scheduled": ("Waiting or running", scheduler.__len__),
            "pages": ("In the pool", lambda: pages.capacity),
            "pages_in_use": (
                "Held by sequences; the rest are free or cached",
                lambda: pages.capacity - pages.free,
            ),
            "pages_cached": ("In the prefix cache", lambda: pages.cached),
        }
        for name, (meaning, read) in gauges.items():
            Gauge(f"jaxir_{name}", meaning, registry=registry).set_function(read)
        compilations = Counter(
            "jaxir_compilations", "Programs compiled, or read from the cache", registry=registry
        )
        jax.monitoring.register_event_duration_secs_listener(
            lambda event, *_, **__: compilations.inc(event == _COMPILATION)
        )

    def count(self, usage: Usage) -> None:
        for kind, name in _KINDS.items():
            self._tokens.labels(kind).inc(getattr(usage, name))
