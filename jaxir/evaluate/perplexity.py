"""Perplexity over a text, in windows that do not overlap."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxir.api.llm import LLM
from jaxir.engine.checks import check_integer
from jaxir.errors import JaxirError
from jaxir.progress import track

Method = Literal["all", "llama.cpp"]
_ROWS_AT_ONCE = 256  # bounds the logits held


class Perplexity(NamedTuple):
    value: float
    error: float
    """One standard error."""
    tokens: int
    """How many were scored."""


class Window(NamedTuple):
    ids: list[int]
    first: int
    """The index of the first id that is scored."""


def perplexity(llm: LLM, text: str, window: int | None = None, method: Method = "all") -> Perplexity:
    window = min(512, llm.ctx) if window is None else window
    check_integer("the window", window, 4, llm.ctx)
    tokenizer = llm.tokenizer
    bos = [tokenizer.bos_id] if tokenizer.adds_bos and tokenizer.bos_id is not None else []
    if method == "llama.cpp":
        windows = second_halves(tokenizer.encode(text.removesuffix("\n")), bos, window)
    else:
        windows = every_token(tokenizer.encode(text), bos, window)
    if not windows:
        needed = window if method == "llama.cpp" else 2
        raise JaxirError(f"the text is too short to score: this method needs {needed:,} tokens")
    losses = np.concatenate([_losses(llm, each) for each in track(windows, "Scoring", len(windows))])
    value = math.exp(losses.mean())
    return Perplexity(value, value * float(losses.std()) / math.sqrt(max(len(losses) - 1, 1)), len(losses))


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


def _losses(llm: LLM, window: Window) -> np.ndarray:
    ids, losses = window.ids, []
    with llm.session() as session:
        if window.first > 1:
            session.forward(ids[: window.first - 1], last=0)
        for start in range(window.first, len(ids), _ROWS_AT_ONCE):
            targets = ids[start : start + _ROWS_AT_ONCE]
            logits = session.forward(ids[start - 1 : start - 1 + len(targets)])
            logits -= logits.max(1, keepdims=True)
            chosen = logits[np.arange(len(targets)), targets]
            losses.append(np.log(np.exp(logits, out=logits).sum(1, dtype=np.float64)) - chosen)
    return np.concatenate(losses)
