"""Prometheus metrics."""

from collections.abc import Callable

import jax
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from jaxir.engine.engine import Engine
from jaxir.engine.results import Usage

_COMPILATION = "/jax/core/compile/backend_compile_duration"
_KINDS = {
    "prompt": "prompt_tokens",
    "cached": "cached_tokens",
    "completion": "completion_tokens",
    "drafted": "drafted",
    "accepted": "accepted",
}


class Metrics:
    def __init__(self, open_sequences: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "jaxir_requests", "Requests for the model", ["route", "status"], registry=registry
        )
        self.first_token = Histogram(
            "jaxir_first_token_seconds", "From a stream's arrival to its first token", registry=registry
        )
        self._tokens = Counter("jaxir_tokens", "Of finished generations", ["kind"], registry=registry)
        self._gauge("sequences_open", "Being prepared, waiting, running or being read", open_sequences)
        compilations = Counter(
            "jaxir_compilations", "Programs compiled, or read from the cache", registry=registry
        )
        jax.monitoring.register_event_duration_secs_listener(
            lambda event, *_, **__: compilations.inc(event == _COMPILATION)
        )

    def watch(self, engine: Engine) -> None:
        self._gauge("sequences_scheduled", "Waiting or running", lambda: engine.stats.requests)
        self._gauge("pages", "In the pool", lambda: engine.stats.pages)
        self._gauge(
            "pages_in_use",
            "Held by sequences; the rest are free or cached",
            lambda: engine.stats.pages_in_use,
        )
        self._gauge("pages_cached", "In the prefix cache", lambda: engine.stats.pages_cached)

    def count(self, usage: Usage) -> None:
        for kind, name in _KINDS.items():
            self._tokens.labels(kind).inc(getattr(usage, name))

    def _gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"jaxir_{name}", meaning, registry=self.registry).set_function(read)
