"""An adapter by the names of the matrices that it changes: what the files and the pytree have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from gguf import GGMLQuantizationType as Storage
from jaxtyping import Float32

from jaxir.convert.architectures import spare_prefixes
from jaxir.convert.checkpoint import Checkpoint, Tensor
from jaxir.errors import JaxirError
from jaxir.trace.adapter import MAX_RANK, Adapter, LowRank, adaptable
from jaxir.trace.plan import Plan

EMBEDDING, HEAD = "token_embd.weight", "output.weight"


class Term(NamedTuple):
    """Adds `scale * b.T @ a` to a matrix, or to each of a layer's experts."""

    a: Float32[np.ndarray, "choices rank columns"]
    b: Float32[np.ndarray, "choices rank rows"]
    scale: float = 1.0

    @property
    def rank(self) -> int:
        return self.a.shape[1]

    @property
    def matrix(self) -> tuple[int, int, int]:
        return len(self.b), self.b.shape[2], self.a.shape[2]

    def product(self) -> Float32[np.ndarray, "choices rows columns"]:
        return (self.scale * self.b).swapaxes(1, 2) @ self.a

    def rescaled(self, scale: float) -> "Term":
        """The same product under another scale."""
        return self if scale == self.scale else Term(self.a, self.b * (self.scale / scale), scale)


Terms = dict[str, Term]


@dataclass(frozen=True)
class Base:
    """The model that an adapter is for."""

    checkpoint: Checkpoint
    plan: Plan

    @property
    def architecture(self) -> str:
        return str(self.checkpoint.metadata.get("general.architecture"))

    @cached_property
    def matrices(self) -> dict[str, tuple[int, int, int]]:
        """Choices, rows and columns, by name. A head that is tied to the embedding has its own."""
        return {name: s.matrix for s in adaptable(self.plan).values() if s.matrix for name in s.tensors}

    @cached_property
    def spare(self) -> tuple[str, ...]:
        return spare_prefixes(self.checkpoint)

    def check(self, name: str, term: Term) -> None:
        """Refuse a term that does not fit the matrix of this name."""
        if name not in self.matrices:
            raise JaxirError(f"it is for another model: this one has no matrix {name}")
        if term.matrix != (needed := self.matrices[name]):
            has, needs = (" x ".join(map(str, each[each[0] == 1 :])) for each in (term.matrix, needed))
            raise JaxirError(f"it is for another model: its {name} is {has}, and this one's is {needs}")
        if term.a.shape[:2] != term.b.shape[:2] or not 0 < term.rank <= MAX_RANK:
            raise JaxirError(f"the factors of {name} must have one rank, from 1 to {MAX_RANK}")
        if not all(np.isfinite(each).all() for each in term):
            raise JaxirError(f"the factors of {name} have values that are NaN or infinite")


def stacked(terms: Sequence[Term | None]) -> tuple[Any, Any, float]:
    """Their factors along a new first axis, padded with zeros to one rank, and the scale of those."""
    widest = max((each for each in terms if each), key=lambda each: each.rank)
    scale = widest.scale or 1.0
    a, b = (np.zeros((len(terms), *each.shape), np.float32) for each in widest[:2])
    for index, term in enumerate(terms):
        if term:
            a[index, :, : term.rank], b[index, :, : term.rank], _ = term.rescaled(scale)
    return a, b, scale


def to_adapter(terms: Terms, plan: Plan) -> Adapter:
    members = {key: [terms.get(name) for name in spec.tensors] for key, spec in adaptable(plan).items()}
    return {key: LowRank(*stacked(each)) for key, each in members.items() if any(each)}


def to_terms(adapter: Adapter, plan: Plan) -> Terms:
    """Without the layers, and the ranks, that are only padding."""
    terms, specs = {}, adaptable(plan)
    for key, factors in adapter.items():
        try:
            a, b = (np.asarray(each, np.float32) for each in (factors.a, factors.b))
        except jax.errors.TracerArrayConversionError:
            raise JaxirError("an adapter is saved outside jit, grad and vmap") from None
        for name, own_a, own_b in zip(specs[key].tensors, a, b, strict=True):
            if (used := own_a.any((0, 2)) | own_b.any((0, 2))).any():
                terms[name] = Term(own_a[:, used], own_b[:, used], factors.scale)
    return terms


def merged(terms: Terms, base: Base) -> Checkpoint:
    """With each adapted matrix in F32. A tied head becomes a matrix of its own. Nothing is read yet."""
    tensors, document = dict(base.checkpoint.tensors), base.plan.document
    for node, layer in document.unrolled():
        names = document.tensor_names(node, layer)
        if "tied_to" in names and not terms.keys().isdisjoint((names["weight"], names["tied_to"])):
            tensors.setdefault(names["weight"], tensors[names["tied_to"]])
    for name, term in terms.items():
        tensors[name] = Tensor(tensors[name].shape, Storage.F32, partial(_sum, tensors[name], term))
    return replace(base.checkpoint, tensors=tensors)


def _sum(matrix: Tensor, term: Term) -> np.ndarray:
    total = term.product().reshape(matrix.shape)
    total += matrix.values()
    return total.view(np.uint8)


def paired(tensors: Mapping[str, Tensor], endings: Mapping[str, str]) -> dict[str, tuple[Tensor, Tensor]]:
    """The two factors under each stem. `endings` gives the ending of a second factor for that of a first."""
    pairs, left = {}, dict(tensors)
    for name in tensors:
        for first, second in endings.items():
            if name.endswith(first) and (partner := (stem := name.removesuffix(first)) + second) in left:
                pairs[stem] = left.pop(name), left.pop(partner)
    for name in left:
        if name.endswith((*endings, *endings.values())):
            raise JaxirError(f"the tensor {name} lacks its other factor")
        raise JaxirError(f"the tensor {name} is no factor of a LoRA, and would not be applied")
    return pairs
