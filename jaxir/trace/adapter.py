"""LoRA adapters: a pytree of floats, and the bank of them that a `Model` runs with."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxir.checks import check_integer, check_number
from jaxir.errors import JaxirError
from jaxir.ir.errors import suggest
from jaxir.ops.backend import with_gradient_of
from jaxir.ops.low_rank import Factors
from jaxir.ops.mesh import put, replicated_on
from jaxir.trace.model import Model
from jaxir.trace.plan import Plan, StackSpec, Step

MAX_RANK = 4096


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRank:
    """Adds `scale * b.T @ a` to each matrix of a stack. Its members are layers, and its choices experts."""

    a: Float[Array, "members choices rank columns"]
    b: Float[Array, "members choices rank rows"]
    scale: float = field(default=1.0, metadata={"static": True})


Adapter = dict[str, LowRank]
"""By the keys of `adaptable`."""


def adaptable(plan: Plan) -> dict[str, StackSpec]:
    """The stacks of matrices. A head that is tied to the embedding is adapted apart, under its own name."""
    return {key: spec for key, spec, _, _ in _matrices(plan)}


def _sizes(spec: StackSpec) -> tuple[int, int, int, int]:
    assert spec.matrix
    return len(spec.tensors), *spec.matrix


def _matrices(plan: Plan) -> Iterator[tuple[str, StackSpec, Step, str]]:
    for first in (*(step for step, _ in plan.steps()), *plan.head):
        for step in (first, *first.siblings):
            for role in step.places.keys() & step.node.tensors.keys():
                name, key = step.places[role].name, step.adapter_key(role)
                if (spec := plan.stacks[name]).matrix:
                    yield key, spec if key == name else replace(spec, tensors=(key,)), step, role


def init_adapter(
    model: Model,
    key: ArrayLike,
    rank: int = 8,
    targets: str | Sequence[str] | None = None,
    alpha: float | None = None,
) -> Adapter:
    """An adapter that changes nothing yet: `a` is uniform as in PEFT, and `b` is zero.

    Args:
        targets: The matrices, by their names in the file without the layer and `.weight`: "attn_q",
            "token_embd", or patterns such as "ffn_*". By default, the blocks' projections and experts.
        alpha: The product is scaled by `alpha / rank`, which by default is 1.
    """
    check_integer("rank", rank, 1, MAX_RANK)
    if alpha is not None:
        check_number("alpha", alpha, 1e-6, 1e6)
    specs, adapter = adaptable(model.plan), {}
    for number, name in enumerate(sorted(_targets(model.plan, targets))):
        members, choices, rows, columns = _sizes(specs[name])
        shape, bound = (members, choices, rank), columns**-0.5
        a = jax.random.uniform(jax.random.fold_in(key, number), (*shape, columns), jnp.float32, -bound, bound)
        adapter[name] = LowRank(a, jnp.zeros((*shape, rows), jnp.float32), float(alpha or rank) / rank)
    return jax.device_put(adapter, replicated_on(model.backend.mesh))


def _targets(plan: Plan, targets: str | Sequence[str] | None) -> set[str]:
    if targets is None:
        blocks = {node.where for node in plan.document.block if node.op != "depth_route"}
        found = {
            key
            for key, _, step, role in _matrices(plan)
            if step.node.where in blocks and not role.startswith("router")
        }
        if not found:
            raise JaxirError("the model's blocks have no matrix to adapt: name the targets")
        return found
    patterns = [targets] if isinstance(targets, str) else targets
    if (
        not isinstance(patterns, list | tuple)
        or not patterns
        or not all(isinstance(p, str) for p in patterns)
    ):
        raise JaxirError(f"targets must be names of matrices, not {targets!r}")
    short = {key: key.rstrip("'").removesuffix(".weight").rpartition("}.")[2] for key in adaptable(plan)}
    found = set()
    for pattern in patterns:
        if not (matches := {key for key in short if pattern == key or fnmatchcase(short[key], pattern)}):
            names = sorted(set(short.values()))
            raise JaxirError(
                f"the model has no matrix {pattern!r}{suggest(pattern, names)}; it has {', '.join(names)}"
            )
        found |= matches
    return found


def check_adapter(plan: Plan, adapter: Adapter) -> None:
    if not isinstance(adapter, Mapping) or not all(isinstance(each, LowRank) for each in adapter.values()):
        raise JaxirError(
            f"adapter must be what init_adapter or load_adapter gives, not {type(adapter).__name__}"
        )
    specs = adaptable(plan)
    for name, term in adapter.items():
        if name not in specs:
            raise JaxirError(f"the adapter is for another model: this one has no matrix {name!r}")
        members, choices, rows, columns = _sizes(specs[name])
        rank = max(term.a.shape[-2] if term.a.ndim > 1 else 1, 1)
        given = [list(term.a.shape), list(term.b.shape)]
        if given != (needed := [[members, choices, rank, size] for size in (columns, rows)]):
            raise JaxirError(
                f"the adapter is for another model: its factors for {name!r} have the shapes "
                f"{given[0]} and {given[1]}, not {needed[0]} and {needed[1]}"
            )


def with_adapter(model: Model, adapter: Adapter | None) -> Model:
    """The model with this adapter for every row, in place of any that it has. Gradients reach the adapter."""
    if adapter is None:
        return model
    check_adapter(model.plan, adapter)
    return replace(model, adapters={name: _factors(model, term) for name, term in adapter.items()})


def with_bank(model: Model, adapters: Sequence[Adapter]) -> Model:
    """The model with these adapters, among which `State.adapter` chooses. Each gives the bits that it would
    alone, though all are padded with zeros to the same matrices and ranks."""
    for adapter in adapters:
        check_adapter(model.plan, adapter)

    def stack(factors: Sequence[np.ndarray | None]) -> Array:
        """On the host, so that no values or ranks compile anything."""
        widest = max((each for each in factors if each is not None), key=lambda each: each.shape[2])
        bank = np.zeros((len(factors), *widest.shape), jnp.bfloat16 if _rounds(model) else np.float32)
        for index, each in enumerate(factors):
            if each is not None:
                bank[index, :, :, : each.shape[2]] = each
        mesh = model.backend.mesh
        return put(bank.view(np.uint16) if _rounds(model) else bank, replicated_on(mesh))

    def factors(terms: Sequence[LowRank | None]) -> Factors:
        a = stack([np.asarray(term.a, np.float32) if term else None for term in terms])
        return Factors(
            a, stack([np.asarray(term.b, np.float32) * term.scale if term else None for term in terms])
        )

    names = sorted(set().union(*adapters))
    return replace(model, adapters={name: factors([each.get(name) for each in adapters]) for name in names})


def _rounds(model: Model) -> bool:
    """In fast precision the factors are bf16, since decoding with many adapters waits for their bytes."""
    return model.backend.activations != "f32"


def _factors(model: Model, term: LowRank) -> Factors:
    a, b = (jnp.asarray(each, jnp.float32)[None] for each in (term.a, term.b))
    factors = Factors(a, b if term.scale == 1 else b * term.scale)
    return Factors(*map(_rounded, factors)) if _rounds(model) else factors


_rounded = with_gradient_of(lambda x: x, lambda x: jax.lax.reduce_precision(x, 8, 7), keep=True)
