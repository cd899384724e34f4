"""Perplexity over a text, in windows that do not overlap, and how far one model strays from another."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxir.api.llm import LLM
from jaxir.checks import check_integer
from jaxir.errors import JaxirError
from jaxir.progress import track

Method = Literal["all", "llama.cpp"]
Logprobs = Float[np.ndarray, "rows vocab"]
DEFAULT_WINDOW = 512
_ROWS_AT_ONCE = 256  # bounds the logits held


class Perplexity(NamedTuple):
    value: float
    error: float
    """One standard error."""
    tokens: int
    """How many were scored."""


class Comparison(NamedTuple):
    model: Perplexity
    reference: Perplexity
    kl_divergence: float
    """The mean of KL(reference || model), in nats a token."""
    kl_error: float
    kl_99: float
    """The 99th percentile."""
    top1_agreement: float
    """The share of positions at which both have the same likeliest token."""


class Window(NamedTuple):
    ids: list[int]
    first: int
    """The index of the first id that is scored."""


def perplexity(llm: LLM, text: str, window: int | None = None, method: Method = "all") -> Perplexity:
    windows = windows_of(llm, text, window, method, llm.ctx)
    losses = [
        losses_of(*part)
        for each in track(windows, "Scoring", len(windows))
        for part in predictions(llm, each)
    ]
    return of_losses(np.concatenate(losses))


def compare(
    llm: LLM, reference: LLM, text: str, window: int | None = None, method: Method = "all"
) -> Comparison:
    """Runs the two side by side, so that neither's logits are kept."""
    ctx = min(llm.ctx, reference.ctx)
    windows = windows_of(llm, text, window, method, ctx)
    if tokens_of(llm) != tokens_of(reference) or windows != windows_of(reference, text, window, method, ctx):
        raise JaxirError("the two models have different tokenizers, so their predictions cannot be compared")
    parts = []
    for each in track(windows, "Comparing", len(windows)):
        for (ours, targets), (theirs, _) in zip(
            predictions(llm, each), predictions(reference, each), strict=True
        ):
            both = losses_of(ours, targets), losses_of(theirs, targets)
            parts.append(np.vstack([*both, strays(ours, theirs, theirs.argmax(1))]))
    found = np.concatenate(parts, axis=1)
    return Comparison(of_losses(found[0]), of_losses(found[1]), **of_strays(found[2:]))


def strays(
    logprobs: Logprobs, reference: Logprobs, likeliest: Int[np.ndarray, " rows"]
) -> Float[np.ndarray, "2 rows"]:
    """For each row, KL(reference || model), and whether the model's likeliest token is the reference's."""
    shared = min(logprobs.shape[1], reference.shape[1])
    q, p = logprobs[:, :shared], reference[:, :shared]
    return np.stack([(np.exp(p) * (p - q)).sum(1, dtype=np.float64), logprobs.argmax(1) == likeliest])


def of_strays(found: Float[np.ndarray, "2 tokens"]) -> dict[str, float]:
    """The fields of a `Comparison` that follow its perplexities."""
    divergence, agrees = found
    return {
        "kl_divergence": float(divergence.mean()),
        "kl_error": _standard_error(divergence),
        "kl_99": float(np.percentile(divergence, 99)),
        "top1_agreement": float(agrees.mean()),
    }


def windows_of(llm: LLM, text: str, window: int | None, method: Method, ctx: int) -> list[Window]:
    window = min(DEFAULT_WINDOW, ctx) if window is None else window
    check_integer("the window", window, 4, ctx)
    tokenizer = llm.tokenizer
    bos = [tokenizer.bos_id] if tokenizer.adds_bos and tokenizer.bos_id is not None else []
    if method == "llama.cpp":
        windows = second_halves(tokenizer.encode(text.removesuffix("\n")), bos, window)
    else:
        windows = every_token(tokenizer.encode(text), bos, window)
    if not windows:
        needed = window if method == "llama.cpp" else 2
        raise JaxirError(f"the text is too short to score: this method needs {needed:,} tokens")
    return windows


def every_token(ids: Sequence[int], bos: list[int], size: int) -> list[Window]:
    """Each token is scored once. A window opens with BOS, or else with the token before its first."""
    if bos:
        return [Window([*bos, *ids[at : at + size - 1]], 1) for at in range(0, len(ids), size - 1)]
    return [Window(list(ids[at : at + size]), 1) for at in range(0, len(ids) - 1, size - 1)]


def second_halves(ids: Sequence[int], bos: list[int], size: int) -> list[Window]:
    """As `llama-perplexity` counts: whole windows only, BOS over each one's first token, half scored."""
    ids = [*bos, *ids]
    starts = range(0, len(ids) - size + 1, size)
    return [Window([*bos, *ids[at + len(bos) : at + size]], size // 2 + 1) for at in starts]


def predictions(llm: LLM, window: Window) -> Iterator[tuple[Logprobs, list[int]]]:
    """The predictions for a few tokens at a time, with those tokens."""
    ids = window.ids
    with llm.session() as session:
        if window.first > 1:
            session.forward(ids[: window.first - 1], last=0)
        for start in range(window.first, len(ids), _ROWS_AT_ONCE):
            targets = ids[start : start + _ROWS_AT_ONCE]
            yield normalised(session.forward(ids[start - 1 : start - 1 + len(targets)])), targets


def normalised(logits: Logprobs) -> Logprobs:
    """The log-softmax, in place."""
    logits -= logits.max(1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(1, dtype=np.float64, keepdims=True)).astype(np.float32)
    return logits


def losses_of(logprobs: Logprobs, targets: list[int]) -> Float[np.ndarray, " rows"]:
    return -logprobs[np.arange(len(targets)), targets].astype(np.float64)


def of_losses(losses: Float[np.ndarray, " tokens"]) -> Perplexity:
    if (mean := losses.mean()) > math.log(sys.float_info.max) / 2:  # which leaves room for the error
        raise JaxirError(f"the perplexity is too large to state: the mean loss is {mean:.4g} nats a token")
    value = math.exp(mean)
    return Perplexity(value, value * _standard_error(losses), len(losses))


def _standard_error(values: Float[np.ndarray, " tokens"]) -> float:
    return float(values.std()) / math.sqrt(max(len(values) - 1, 1))


def tokens_of(llm: LLM) -> list[bytes]:
    """Files of one model may differ in how many spare rows follow its tokens."""
    tokens = [llm.tokenizer.token_bytes(token) for token in range(len(llm.tokenizer))]
    while tokens and not tokens[-1]:
        tokens.pop()
    return tokens
