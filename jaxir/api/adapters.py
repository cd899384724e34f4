"""The adapters that an `LLM` runs with, and their places in its model's bank."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxir.checks import shown
from jaxir.convert.adapters.files import read_adapter
from jaxir.convert.adapters.terms import Base, to_terms
from jaxir.engine.cache.sequence import NO_ADAPTER
from jaxir.errors import JaxirError
from jaxir.trace.adapter import Adapter, check_adapter, with_bank
from jaxir.trace.model import Model
from jaxir.trace.plan import Plan

MAX_ADAPTERS = 1024


@dataclass(frozen=True)
class Adapters:
    plan: Plan
    by_name: Mapping[str | None, Adapter] = field(default_factory=dict)
    """On the host, in the bank's order. That of None is for the requests that name none."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in self.by_name if name is not None)

    @property
    def nbytes(self) -> int:
        """At most what the bank takes, where each is padded to the others' matrices and ranks."""
        sizes: dict[str, int] = {}
        for adapter in self.by_name.values():
            sizes |= {key: max(sizes.get(key, 0), t.a.nbytes + t.b.nbytes) for key, t in adapter.items()}
        return len(self.by_name) * sum(sizes.values())

    def updated(self, base: Base, adapter: Any, adapters: Any) -> "Adapters":
        """With the keywords of `load` read and added. A name that it has already keeps its place."""
        named = {} if adapters is None else adapters
        if not isinstance(named, Mapping) or not all(isinstance(name, str) and name for name in named):
            raise JaxirError(f"adapters must map names to adapters, not {shown(adapters)}")
        given: dict[str | None, Any] = {**({} if adapter is None else {None: adapter}), **named}
        if len(self.by_name.keys() | given.keys()) > MAX_ADAPTERS:
            raise JaxirError(f"a model can have at most {MAX_ADAPTERS:,} adapters")
        return Adapters(
            self.plan, {**self.by_name, **{name: _read(each, base) for name, each in given.items()}}
        )

    def index(self, name: Any) -> int:
        if name is not None and not (isinstance(name, str) and name in self.by_name):
            known = f"these are: {', '.join(self.names)}" if self.names else "none was loaded with a name"
            raise JaxirError(f"adapter {shown(name)} is not loaded; {known}")
        return list(self.by_name).index(name) if name in self.by_name else NO_ADAPTER

    def bank(self, model: Model) -> Model:
        return with_bank(replace(model, adapters={}), list(self.by_name.values()))

    def default_of(self, model: Model) -> Model:
        """The model of `bank` as a request that names no adapter sees it."""
        return Adapters(self.plan, {n: each for n, each in self.by_name.items() if n is None}).bank(model)

    @cached_property
    def digests(self) -> dict[str | None, str]:
        """Of each one's values, whatever its file."""
        digests = {}
        for name, adapter in self.by_name.items():
            digest = hashlib.sha256()
            for matrix, (a, b, scale) in sorted(to_terms(adapter, self.plan).items()):
                digest.update(matrix.encode() + a.tobytes() + (b * np.float32(scale)).tobytes())
            digests[name] = digest.hexdigest()
        return digests


def _read(source: Any, base: Base) -> Adapter:
    if isinstance(source, str | os.PathLike):
        return read_adapter(source, base)
    check_adapter(base.plan, source)
    return jax.tree.map(lambda leaf: np.array(leaf, np.float32), dict(source))
