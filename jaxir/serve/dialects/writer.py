"""What a reply needs, in any API."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from jaxir.api.openai_format import Call, Json
from jaxir.engine.results import Chunk
from jaxir.serve.settings import HttpError
from jaxir.text import Tokenizer

Choices = Sequence[Sequence[Chunk]]
"""All the chunks of each."""


class Writer(ABC):
    """Writes one reply: whole by `body`, or as the events of `opening`, `add` and `closing`."""

    names_events = True
    """Whether each event is sent under its `type`. If not, a stream ends with [DONE]."""

    def __init__(self, call: Call, tokenizer: Tokenizer) -> None:
        self._call, self._tokenizer = call, tokenizer
        self._id, self._created = secrets.token_hex(12), int(time.time())

    @abstractmethod
    def body(self, choices: Choices) -> Json: ...

    @abstractmethod
    def opening(self, prompt_tokens: int) -> list[Json]: ...

    @abstractmethod
    def add(self, index: int, chunk: Chunk) -> list[Json]:
        """The events for the next chunk of one choice."""

    @abstractmethod
    def closing(self, choices: Choices) -> list[Json]: ...

    @abstractmethod
    def failure(self, error: HttpError) -> list[Json]:
        """The events that end a stream which has failed."""
