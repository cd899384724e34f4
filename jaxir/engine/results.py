"""What a generation gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls", "error"]
"""An error means that the grammar and the token sets together left no legal token."""


@dataclass(frozen=True)
class TokenLogprob:
    """Log-probabilities of the raw logits, before any penalty, bias, temperature or filter."""

    token: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens at this position, best first."""


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Chunk:
    """A piece of a stream. Its text may lag its tokens, by part of a character or of a stop."""

    text: str
    tokens: list[int]
    logprobs: list[TokenLogprob] | None
    finish_reason: FinishReason | None
    """Set on the last chunk."""
    reasoning: str
    tool_calls: list[dict[str, Any]]
    """Whole, on the last chunk."""


@dataclass(frozen=True)
class Completion:
    text: str
    """Without the end token, stop string or stop sequence."""
    tokens: list[int]
    """All that were generated, those that ended it included."""
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None
    usage: Usage
    reasoning: str
    """What a chat's reply had in its thinking block, which `text` leaves out, as it does the calls."""
    tool_calls: list[dict[str, Any]]

    @staticmethod
    def of(chunks: Sequence[Chunk], prompt_tokens: int) -> "Completion":
        tokens, last = [token for chunk in chunks for token in chunk.tokens], chunks[-1]
        assert last.finish_reason
        return Completion(
            "".join(chunk.text for chunk in chunks),
            tokens,
            last.finish_reason,
            None if last.logprobs is None else [each for chunk in chunks for each in chunk.logprobs or ()],
            Usage(prompt_tokens, len(tokens)),
            "".join(chunk.reasoning for chunk in chunks),
            last.tool_calls,
        )
