"""Keeps a batcher full from a stream of work, and gives the results in the stream's order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from jaxir.api.batcher import Batcher, Ticket
from jaxir.api.llm import LLM

Item = TypeVar("Item")
Result = TypeVar("Result")
Admitted = tuple[list[Ticket], Callable[[], Result]]
"""An item's tickets, and what gives its result once they are done."""

_HELD = 4_096  # how far the others may get ahead of one slow item


def run_in_order(
    llm: LLM, items: Iterable[Item], admit: Callable[[Batcher, Item], Admitted[Result]]
) -> Iterator[Result]:
    batcher, most = llm.batcher(), 2 * llm._engine.max_sequences  # so that a slot never waits
    waiting = (admit(batcher, item) for item in items)
    held: deque[Admitted[Result]] = deque()
    try:
        while True:
            while len(batcher) < most and len(held) < _HELD and (admitted := next(waiting, None)):
                held.append(admitted)
            if held and all(ticket.done for ticket in held[0][0]):
                yield held.popleft()[1]()
            elif held or len(batcher):
                batcher.step()
            else:
                return
    finally:
        for ticket in [ticket for tickets, _ in held for ticket in tickets if not ticket.done]:
            batcher.cancel(ticket)
