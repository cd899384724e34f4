"""A sequence that keeps its state between calls, and can go back."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Self, Unpack

import numpy as np
from jaxtyping import Float

from jaxir.api.prompts import Ids, Prompt, Prompts
from jaxir.checks import check_integer
from jaxir.convert.model_files import model_files
from jaxir.engine.cache import session_file
from jaxir.engine.cache.sequence import Sequence
from jaxir.engine.cache.snapshot import Snapshot
from jaxir.engine.options import Keywords, Options
from jaxir.engine.request import LogitsRequest
from jaxir.engine.results import Completion
from jaxir.errors import JaxirError
from jaxir.files import as_path, check_outputs
from jaxir.host import check_not_forked
from jaxir.trace.model import Model
from jaxir.trace.state import page_bytes, recurrent_bytes


class Session:
    """Whatever is done to it, it computes what a fresh run over `tokens` would. Make one with `LLM.session`.

    A call that fails leaves it as it was. Use it from one thread at a time. It need not be closed: when
    the cache runs short, an idle session gives up its pages, and runs its tokens again when next used.
    """

    def __init__(self, prompts: Prompts, evict: bool, adapter: str | None) -> None:
        self._engine, self._weights = prompts.engine, prompts.weights
        self._prompts = prompts
        self._adapter = adapter
        self._own = self._engine.session(evict)
        self._own.adapter = self._weights.adapters.index(adapter)

    @property
    def _model(self) -> Model:
        return self._engine.model

    @property
    def _sequence(self) -> Sequence:
        """An update may have given the model a default adapter, and has then emptied the cache too."""
        self._own.adapter = self._weights.adapters.index(self._adapter)
        return self._own

    def __len__(self) -> int:
        return len(self._sequence.ids)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.truncate(0)

    @property
    def tokens(self) -> list[int]:
        return list(self._sequence.ids)

    @property
    def positions(self) -> list[int]:
        """The positions that it keeps state for: all of them, except for evicted turns."""
        oldest, vocab = self._engine.inspect(self._sequence).oldest_text, self._model.plan.vocab
        return [at for at, token in enumerate(self._sequence.ids) if at >= oldest or token >= vocab]

    @property
    def nbytes(self) -> int:
        """What its pages and its recurrent state take."""
        self._engine.inspect(self._sequence)
        plan, sizes = self._model.plan, page_bytes(self._model.plan, self._model.kv_format)
        pools = [plan.page_groups[group].pool for group, _ in list(self._sequence.pages)]
        return sum(sizes[pool] for pool in pools) + recurrent_bytes(plan)

    @property
    def depths(self) -> list[int]:
        """Each token's depth of recursion; empty for a model without `depth_route`."""
        depths = self._engine.inspect(self._sequence).state.depths
        return [] if depths is None else np.asarray(depths)[0, : len(self)].tolist()

    @property
    def recurrent(self) -> dict[str, list[dict[str, Float[np.ndarray, "..."]]]]:
        """Each recurrent slot's tensors, layer by layer."""
        recurrent = self._engine.inspect(self._sequence).state.recurrent
        slots: dict[str, dict[int, dict[str, np.ndarray]]] = {}
        for name, spec in self._model.plan.recurrent.items():
            tensors = {tensor: np.array(array)[0] for tensor, array in recurrent[name].items()}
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
        with self._extended(new):
            request = LogitsRequest(
                self._sequence, len(new) if last is None else last, self._model.plan.vocab
            )
            self._engine.run([request])
            return request.logits

    def generate(self, prompt: Prompt = (), **keywords: Unpack[Keywords]) -> Completion:
        """Append the prompt, if any, and what is generated after it."""
        options = Options.parse(keywords, self._model)
        if options.adapter not in (None, self._adapter):
            raise JaxirError("a session keeps its adapter: give it to llm.session(adapter=)")
        with self._extended(self._prompts.encode(prompt, after=self.tokens)):
            self._engine.run([request := self._prompts.request(self._sequence, options)])
            return request.completion

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens."""
        check_integer("length", length, 0, len(self))
        self._engine.truncate(self._sequence, length)

    def snapshot(self) -> Snapshot:
        contents = self._engine.inspect(self._sequence, pages=True)
        return Snapshot(self._model, tuple(self._sequence.ids), contents, self._sequence.adapter)

    def restore(self, saved: Snapshot) -> None:
        """One that was taken under other weights or another adapter gives its tokens, which are run again."""
        if not isinstance(saved, Snapshot) or saved.model.lexicon is not self._model.lexicon:
            raise JaxirError(
                "restore needs a snapshot of a session of the same LLM; across loads, use save and load"
            )
        holds = saved.model is self._model and saved.adapter == self._sequence.adapter
        self._engine.restore(self._sequence, saved if holds else replace(saved, contents=None))

    def fork(self) -> "Session":
        """An independent copy."""
        copy = Session(self._prompts, self._sequence.evicts, self._adapter)
        copy.restore(self.snapshot())
        return copy

    def save(self, path: str | os.PathLike[str]) -> None:
        check_outputs([path := as_path("path", path)], model_files(*self._weights.sources))
        session_file.save(path, self.snapshot(), self._weights.fingerprints(self._adapter)[0])

    def load(self, path: str | os.PathLike[str]) -> Self:
        """Become the session that was saved there, which must be of the same weights, adapter and graph."""
        check_not_forked()
        saved = session_file.load(
            as_path("path", path), self._model, self._engine.ctx, self._weights.fingerprints(self._adapter)
        )
        self._engine.check_fits(len(saved), f"the session in {path}")
        self.restore(replace(saved, adapter=self._sequence.adapter))
        return self

    @contextmanager
    def _extended(self, ids: list[int]) -> Iterator[None]:
        before = len(self)
        self._engine.check_fits(before + len(ids), "the sequence")
        self._sequence.ids += ids
        try:
            yield
        except BaseException:
            self.truncate(before)
            raise
