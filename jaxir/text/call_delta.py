"""A piece of a tool call in a stream."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CallDelta:
    index: int
    """The call's place in the reply, from 0."""
    id: str
    name: str
    arguments: str
    """The next piece of the arguments' JSON text, which may be empty."""
