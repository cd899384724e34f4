"""What a generation gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxir.ops.sampling import Logprobs
from jaxir.text.tool_calls import CallDelta as CallDelta

FinishReason = Literal["stop", "length", "tool_calls", "error"]
"""An error means that the grammar and the token sets together left no legal token, or that the
output breaks a keyword that masks cannot enforce."""


@dataclass(frozen=True)
class TokenLogprob:
    """Log-probabilities of the raw logits, before any penalty, bias, temperature or filter."""

    token: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens at this position, best first."""

    @staticmethod
    def many(tokens: Sequence[int], scores: Logprobs, alternatives: int) -> list["TokenLogprob"]:
        """From arrays on the host, whose first rows belong to these tokens."""
        rows = zip(tokens, *(each[: len(tokens)].tolist() for each in scores), strict=True)
        return [
            TokenLogprob(token, own, dict(zip(ids[:alternatives], top, strict=False)))
            for token, own, ids, top in rows
        ]


@dataclass(frozen=True)
class Usage:
    """Those after the first two say how the work was done. They do not count when results are compared."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = field(default=0, compare=False)
    """Those of the prompt that were found in the prefix cache."""
    passes: int = field(default=0, compare=False)
    """Runs of the model that gave tokens. Without speculation, each gives one."""
    drafted: int = field(default=0, compare=False)
    accepted: int = field(default=0, compare=False)
    reasoning_tokens: int = field(default=0, compare=False)
    """Those of the completion that came while a chat's reply was thinking."""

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
    usage: Usage | None = None
    """On the last chunk."""
    call_deltas: list[CallDelta] = field(default_factory=list)
    """The calls as they come. They follow this chunk's reasoning and text."""
    stop_string: str | None = None
    """On the last chunk, if one ended the generation."""
    error: str | None = None
    """The cause, where `finish_reason` is "error"."""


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
    stop_string: str | None = None
    """The one that ended the generation, if any did."""
    error: str | None = None
    """The cause, where `finish_reason` is "error"."""

    @staticmethod
    def of(chunks: Sequence[Chunk]) -> "Completion":
        tokens, last = [token for chunk in chunks for token in chunk.tokens], chunks[-1]
        assert last.finish_reason
        assert last.usage
        return Completion(
            "".join(chunk.text for chunk in chunks),
            tokens,
            last.finish_reason,
            None if last.logprobs is None else [each for chunk in chunks for each in chunk.logprobs or ()],
            last.usage,
            "".join(chunk.reasoning for chunk in chunks),
            last.tool_calls,
            last.stop_string,
            last.error,
        )


@dataclass(frozen=True)
class Score:
    logprob: float
    """Of the whole continuation."""
    is_greedy: bool
    """Whether each of its tokens was the likeliest."""
    tokens: list[int]
    """The continuation, as it was scored."""
    context_tokens: int
