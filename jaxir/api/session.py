"""A sequence that keeps its state between calls, and can go back."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self, Unpack

import numpy as np
from jaxtyping import Float

from jaxir.api.prompts import Ids, Prompt, Prompts
from jaxir.checks import check_integer
from jaxir.convert.model_files import model_files
from jaxir.engine import session_file, snapshot
from jaxir.engine.context import Context
from jaxir.engine.options import Keywords, Options
from jaxir.engine.results import Completion
from jaxir.engine.scheduler import Scheduler
from jaxir.engine.snapshot import Snapshot
from jaxir.errors import JaxirError
from jaxir.files import as_path, check_outputs
from jaxir.host import check_not_forked
from jaxir.trace.state import page_bytes, recurrent_bytes


class Session:
    """Whatever is done to it, it computes what a fresh run over `tokens` would. Make one with `LLM.session`.

    A call that fails leaves it as it was. Use it from one thread at a time. It need not be closed: when
    the cache runs short, an idle session gives up its pages, and runs its tokens again when next used.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        prompts: Prompts,
        fingerprints: Callable[[], list[str]],
        sources: Sequence[Path],
        evict: bool,
    ) -> None:
        self._scheduler = scheduler
        self._runner = scheduler.runner
        self._prompts = prompts
        self._fingerprints = fingerprints
        self._sources = sources
        self._context = self._runner.context(evict)

    def __len__(self) -> int:
        return self._context.length

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.truncate(0)

    @property
    def tokens(self) -> list[int]:
        return self._context.ids.tolist()

    @property
    def positions(self) -> list[int]:
        """The positions that it keeps state for: all of them, except for evicted turns."""
        context = self._current()
        kept = (np.arange(len(self)) >= context.oldest_text) | (context.ids >= context.plan.vocab)
        return np.flatnonzero(kept).tolist()

    @property
    def nbytes(self) -> int:
        """What its pages and its recurrent state take."""
        model, pages = self._runner.model, int(np.count_nonzero(self._current().table >= 0))
        return pages * page_bytes(model.plan, model.kv_format) + recurrent_bytes(model.plan)

    @property
    def depths(self) -> list[int]:
        """Each token's depth of recursion; empty for a model without `depth_route`."""
        depths = self._current().private.depths
        return [] if depths is None else np.asarray(depths)[0, : len(self)].tolist()

    @property
    def recurrent(self) -> dict[str, list[dict[str, Float[np.ndarray, "..."]]]]:
        """Each recurrent slot's tensors, layer by layer."""
        context = self._current()
        slots: dict[str, dict[int, dict[str, np.ndarray]]] = {}
        for name, spec in context.plan.recurrent.items():
            tensors = {
                tensor: np.array(array)[0] for tensor, array in context.private.recurrent[name].items()
            }
            for index, layer in enumerate(spec.layers):
                slots.setdefault(spec.slot, {})[layer] = {t: array[index] for t, array in tensors.items()}
        return {slot: [layers[layer] for layer in sorted(layers)] for slot, layers in slots.items()}

    def forward(self, ids: Ids, *, last: int | None = None) -> Float[np.ndarray, "rows vocab"]:
        """Append ids, and give the logits after each of them, or after only the `last` so many."""
        new = self._prompts.ids(ids, "ids")
        if not new:
            raise JaxirError("ids is empty")
        if last is not None:
            check_integer("last", last, 0, len(new))
        with self._extended(new), self._runner.lock:
            return self._runner.catch_up(self._context, len(new) if last is None else last)

    def generate(self, prompt: Prompt = (), **keywords: Unpack[Keywords]) -> Completion:
        """Append the prompt, if any, and what is generated after it."""
        options = Options.parse(keywords, self._runner.model)
        with self._extended(self._prompts.encode(prompt, after=self.tokens)):
            self._scheduler.finish([request := self._prompts.request(self._context, options)])
            return request.completion

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens."""
        check_integer("length", length, 0, len(self))
        with self._runner.lock:
            self._context.truncate(length)
            self._runner.pages.trim(self._context)

    def snapshot(self) -> Snapshot:
        with self._runner.lock:
            return snapshot.take(self._runner, self._context)

    def restore(self, saved: Snapshot) -> None:
        if not isinstance(saved, Snapshot) or saved._runner is not self._runner:
            raise JaxirError(
                "restore needs a snapshot of a session of the same LLM; across loads, use save and load"
            )
        with self._runner.lock:
            context = self._runner.context(self._context.evicts)
            self._runner.pages.release(self._context)
            snapshot.revive(saved, context)
            self._context = context

    def fork(self) -> "Session":
        """An independent copy."""
        copy = Session(
            self._scheduler, self._prompts, self._fingerprints, self._sources, self._context.evicts
        )
        copy.restore(self.snapshot())
        return copy

    def save(self, path: str | os.PathLike[str]) -> None:
        check_outputs([path := as_path("path", path)], model_files(*self._sources))
        session_file.save(path, self.snapshot(), self._fingerprints()[0])

    def load(self, path: str | os.PathLike[str]) -> Self:
        """Become the session that was saved there, which must be of the same weights and graph."""
        check_not_forked()
        self.restore(session_file.load(as_path("path", path), self._runner, self._fingerprints()))
        return self

    def _current(self) -> Context:
        """Its sequence, with whatever a rewind left to be run again."""
        with self._runner.lock:
            self._runner.catch_up(self._context)
            self._runner.pages.trim(self._context)
        return self._context

    @contextmanager
    def _extended(self, ids: list[int]) -> Iterator[None]:
        before = len(self)
        self._runner.check_fits(before + len(ids), "the sequence")
        self._context.append(ids)
        try:
            yield
        except BaseException:
            self.truncate(before)
            raise
