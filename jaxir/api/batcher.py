"""Continuous batching, driven by the caller."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Unpack

from jaxir.api.chat import ChatKeywords, Messages, chat_requests
from jaxir.api.prompts import Mixed, Prompt, Prompts
from jaxir.api.scoring import Pairs
from jaxir.engine.options import Keywords, Options
from jaxir.engine.request import GenerateRequest, Request
from jaxir.errors import JaxirError


class Ticket:
    """One admitted request."""

    def __init__(self, requests: Sequence[Request], collect: Callable[[], Any]) -> None:
        self._requests = requests
        self._collect = collect

    @property
    def done(self) -> bool:
        return all(request.finished for request in self._requests)

    @property
    def result(self) -> Any:
        """A `Completion`, or a list of `Score`. Raises if the request failed, was cancelled or still runs."""
        for request in self._requests:
            if request.error:
                raise request.error
        if not self.done:
            raise JaxirError("the request has not finished: call step or flush")
        return self._collect()


class Batcher:
    """Make one with `LLM.batcher`. Each `admit` checks its input at once; only `step` and `flush` compute.

    Hundreds of requests run together, and the rest wait in the order of their admission.
    """

    def __init__(self, prompts: Prompts) -> None:
        self._engine = prompts.engine
        self._prompts = prompts
        self._open: set[Ticket] = set()
        self._changed: deque[Ticket] = deque()

    def __len__(self) -> int:
        """The tickets that `step` has yet to give back."""
        return len(self._open)

    def admit(self, prompt: Mixed, **keywords: Unpack[Keywords]) -> Ticket:
        options = Options.parse(keywords, self._prompts.model)
        return self._generation(*self._prompts.requests(prompt, [options]))

    def admit_chat(self, messages: Messages, **keywords: Unpack[ChatKeywords]) -> Ticket:
        return self._generation(*chat_requests(self._prompts, messages, False, **keywords))

    def admit_score(
        self, context: Prompt, continuations: Iterable[Prompt], *, adapter: str | None = None
    ) -> Ticket:
        if isinstance(continuations, str) or not isinstance(continuations, Iterable):
            raise JaxirError(f"continuations must be a list, not {type(continuations).__name__}")
        pairs = Pairs(self._prompts, ((context, each) for each in continuations), "continuations", adapter)
        if not pairs.requests:
            raise JaxirError("continuations is empty")
        return self._ticket(pairs.requests, pairs.scores)

    def step(self) -> list[Ticket]:
        """Do one piece of work on the device, and give the tickets that have finished."""
        if self._open and not self._changed:
            self._engine.step()
        finished = []
        while self._changed:
            if (ticket := self._changed.popleft()) in self._open and ticket.done:
                self._open.remove(ticket)
                finished.append(ticket)
        return finished

    def cancel(self, ticket: Ticket) -> None:
        """Stop its work and free its pages. A ticket that is done keeps its result."""
        if not isinstance(ticket, Ticket):
            raise JaxirError(f"cancel takes a ticket, not {type(ticket).__name__}")
        self._engine.abort(ticket._requests, JaxirError("the request was cancelled"))
        self._open.discard(ticket)

    def flush(self) -> list[Ticket]:
        """Run until all have finished."""
        finished = []
        while self._open:
            finished += self.step()
        return finished

    def _generation(self, request: GenerateRequest) -> Ticket:
        return self._ticket([request], lambda: request.completion)

    def _ticket(self, requests: Sequence[Request], collect: Callable[[], Any]) -> Ticket:
        ticket = Ticket(requests, collect)
        for request in requests:
            request.clockless, request.on_dropped = True, partial(self._changed.append, ticket)
        self._open.add(ticket)
        self._engine.add(requests)
        return ticket
