"""What the scheduler runs."""

from collections.abc import Callable, Sequence

from jaxir.engine.context import Context
from jaxir.engine.inserts import Insert


class Work:
    def __init__(self, prompt: Sequence[int] | Context) -> None:
        self.prompt = prompt
        """Ids, or a session's sequence, which the work extends."""
        self.inserts: Sequence[Insert] = ()
        self.cached_tokens = 0
        self.finished = False
        """Anyone may set it, to cancel: the scheduler drops the work at its next step."""
        self.error: Exception | None = None
        """What ended this work alone, for whoever waits for it to raise."""
        self.on_dropped: Callable[[], None] | None = None
        """Called once the scheduler is done with it."""

    def fail(self, error: Exception) -> None:
        self.error, self.finished = error, True
