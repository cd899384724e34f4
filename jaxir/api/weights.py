"""What an `LLM` computes with, which `LLM.update` may replace, and what stored work knows that by."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxir.api.adapters import Adapters
from jaxir.api.fingerprints import fingerprints
from jaxir.convert.adapters.terms import Base
from jaxir.convert.checkpoint import Checkpoint
from jaxir.convert.loaded import as_checkpoint, check_model
from jaxir.convert.model_files import paths_among
from jaxir.engine.engine import Engine
from jaxir.errors import JaxirError
from jaxir.trace.hidden_states import without_hidden_pool
from jaxir.trace.model import Model

_FIXED = {
    "plan": "graph or sizes",
    "backend": "back end, precision or mesh",
    "lexicon": "tokenizer or chat template",
}


class Weights:
    def __init__(
        self, engine: Engine, adapters: Adapters, sources: Sequence[Path], stored: Checkpoint | None
    ) -> None:
        """`stored` is the file of a model that was widened unasked."""
        self.engine = engine
        self.adapters = adapters
        self.sources = sources
        """The files that were read, which nothing may replace."""
        self._stored = stored

    @cached_property
    def model(self) -> Model:
        """As a request that names no adapter sees it, and with no pages for a drafter."""
        if (model := self.engine.model).plan.keeps_hidden:
            model = replace(model, plan=without_hidden_pool(model.plan))
        return self.adapters.default_of(model) if self.adapters.names else model

    @cached_property
    def _base_fingerprints(self) -> list[str]:
        return fingerprints(self.engine.model, self._stored)

    def fingerprints(self, adapter: str | None = None) -> list[str]:
        """Those of the graph and the weights, under this adapter."""
        if (digest := self.adapters.digests.get(adapter)) is None:
            return self._base_fingerprints
        return [hashlib.sha256((each + digest).encode()).hexdigest() for each in self._base_fingerprints]

    def update(self, model: Model | None, adapter: Any, adapters: Any) -> None:
        with self.engine.idle():
            new = self.engine.model if model is None else self._checked(model)
            updated = self.adapters.updated(Base(as_checkpoint(new), new.plan), adapter, adapters)
            self.engine.replace(updated.bank(new))
            self.adapters = updated
            self.sources = [
                *dict.fromkeys([*self.sources, *paths_among(adapter, *(adapters or {}).values())])
            ]
            self.__dict__.pop("model", None)
            if model is not None:
                self._stored = None
                self.__dict__.pop("_base_fingerprints", None)

    def _checked(self, model: Model) -> Model:
        check_model(model)
        for part, name in _FIXED.items():
            if getattr(model, part) != getattr(self.model, part):
                raise JaxirError(f"the new model differs from this one in its {name}")
        return replace(self.engine.model, matrices=model.matrices, arrays=model.arrays)
