"""Scores a text with each model in turn. The reference's predictions wait on disk for the others."""

import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxir.api.llm import LLM
from jaxir.errors import JaxirError
from jaxir.evaluate import perplexity
from jaxir.evaluate.perplexity import Logprobs, Method, Window
from jaxir.host import describe_bytes
from jaxir.progress import track

_STEPS_A_NAT = 2**11  # so 16 bits reach a probability of 1e-14
_SPARE_BYTES = 2**28


class Predictions:
    """A model's log-probabilities, at two bytes each, in a file that no kill leaves behind."""

    def __init__(self, folder: Path, stack: ExitStack, tokens: int, width: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if (needed := 2 * tokens * width) > (free := max(shutil.disk_usage(folder).free - _SPARE_BYTES, 0)):
            raise JaxirError(
                f"the reference's predictions for {tokens:,} tokens take {describe_bytes(needed)}, but "
                f"{folder} has room for those of {free // (2 * width):,}; give a shorter text, or an "
                "--output on a larger disk"
            )
        self._file, self._width = stack.enter_context(tempfile.TemporaryFile(dir=folder)), width  # noqa: SIM115
        self._likeliest: list[Int[np.ndarray, " rows"]] = []

    def append(self, logprobs: Logprobs) -> None:
        steps = np.minimum(np.rint(logprobs * -_STEPS_A_NAT), 2**16 - 1)
        self._file.write(steps.astype(np.uint16).data)
        self._likeliest.append(logprobs.argmax(1))

    def __iter__(self) -> Iterator[tuple[Logprobs, Int[np.ndarray, " rows"]]]:
        """Each part as it was appended, with its likeliest tokens."""
        self._file.seek(0)
        for likeliest in self._likeliest:
            steps = np.frombuffer(self._file.read(2 * len(likeliest) * self._width), np.uint16)
            logprobs = steps.reshape(-1, self._width) * np.float32(-1 / _STEPS_A_NAT)
            yield perplexity.normalised(logprobs), likeliest  # or the rounding would count in first order


class Text:
    """The first model to be measured is the reference. Its predictions are kept in `folder`, if given."""

    def __init__(self, text: str, window: int, method: Method, folder: Path | None, stack: ExitStack) -> None:
        self._text, self._window, self._method = text, window, method
        self._folder, self._stack = folder, stack
        self._reference: tuple[list[bytes], list[Window]] | None = None
        self._kept: Predictions | None = None

    def measure(self, llm: LLM) -> dict[str, Any]:
        """Perplexity and bits a byte. For a model with the reference's tokens, also how far it strays."""
        windows = perplexity.windows_of(llm, self._text, self._window, self._method, llm.ctx)
        tokens, scored = perplexity.tokens_of(llm), [each for ids, first in windows for each in ids[first:]]
        is_reference, alike = self._reference is None, self._reference in (None, (tokens, windows))
        if is_reference:
            self._reference = tokens, windows
            if self._folder:
                self._kept = Predictions(self._folder, self._stack, len(scored), llm.model.plan.vocab)
        kept = iter(self._kept) if self._kept and alike and not is_reference else None
        losses, strays = [], []
        for window in track(windows, "Scoring", len(windows)):
            for logprobs, targets in perplexity.predictions(llm, window):
                losses.append(perplexity.losses_of(logprobs, targets))
                if kept:
                    strays.append(perplexity.strays(logprobs, *next(kept)))
                elif is_reference and self._kept:
                    self._kept.append(logprobs)
        found = perplexity.of_losses(np.concatenate(losses))
        size = sum(len(llm.tokenizer.token_bytes(token)) for token in scored)
        return {
            "perplexity": found.value,
            "perplexity_error": found.error,
            "tokens": found.tokens,
            "bits_per_byte": math.log2(found.value) * found.tokens / size,
            "same_tokens": alike,
        } | (perplexity.of_strays(np.concatenate(strays, axis=1)) if strays else {})
