"""Loads the models that the server is asked for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxir.api.llm import LLM
from jaxir.api.media import load_embedder, load_speaker, load_transcriber
from jaxir.convert.tasks import EMBED, GENERATE, SPEAK, TRANSCRIBE, OtherTaskError, Task
from jaxir.errors import JaxirError
from jaxir.serve.media import Embedding, Listening, Speaking
from jaxir.serve.metrics import Metrics
from jaxir.serve.places import Places
from jaxir.serve.service import Service
from jaxir.serve.settings import Settings, name_of

_MEDIA: dict[Task, tuple[Callable[..., Any], Callable[..., Any]]] = {
    EMBED: (load_embedder, Embedding),
    TRANSCRIBE: (load_transcriber, Listening),
    SPEAK: (load_speaker, Speaking),
}


@dataclass(frozen=True)
class Served:
    settings: Settings
    places: Places
    metrics: Metrics
    services: dict[Task, Any]
    """That of the main model is first. Each has a `name`, a `card` and a `warm`."""

    def service(self, task: Task) -> Any:
        if task not in self.services:
            option = "-m" if task is GENERATE else f"--{task.command}"
            raise JaxirError(f"no model here {task.does}; start the server with {option} {task.default}")
        return self.services[task]


def load_all(load: partial[LLM], others: Mapping[Task, str], settings: Settings) -> Served:
    """`load` is for the main model, which may turn out to be one for another task."""
    places = Places(settings.max_batch + settings.max_queue)
    served = Served(settings, places, Metrics(lambda: places.taken), {})

    def add(task: Task, source: str, name: str) -> None:
        opener, service = _MEDIA[task]
        model = opener(source, precision=load.keywords["precision"])
        served.services[task] = service(model, name, settings, places)

    try:
        served.services[GENERATE] = Service(load(), settings, places, served.metrics)
    except OtherTaskError as error:
        may_be_another = any(map(load.keywords.get, ("draft", "mmproj", "adapter", "adapters")))
        if error.task not in _MEDIA or error.task in others or may_be_another:
            raise
        add(error.task, load.args[0], settings.name)
    for task, source in others.items():
        add(task, source, name_of(source))
    return served
