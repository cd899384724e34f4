"""Runs a few steps of a plan on all the calibration windows, with only the weights that those steps read."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxir.convert.checkpoint import Tensor
from jaxir.convert.packing import pack_stack
from jaxir.convert.quantise.windows import Windows
from jaxir.ir import Frozen
from jaxir.ops import native
from jaxir.ops.backend import XLA
from jaxir.ops.fused import Products
from jaxir.ops.native.backend import CPU
from jaxir.text.lexicon import Lexicon
from jaxir.trace.forward import init_state
from jaxir.trace.frame import Bank, Frame, Value
from jaxir.trace.model import Model
from jaxir.trace.plan import Place, Plan, StackSpec, Step
from jaxir.trace.planner import MATRICES
from jaxir.trace.state import next_rows
from jaxir.trace.step import Values, run_steps

Stream = dict[str, Array]
"""What passes from one part to the next: the values that are still to be read, and the routing by depth."""

_FILLED, _CHOICE, _DEPTHS, _LEVEL = "\0filled", "\0choice", "\0depths", "\0level"


class Product(NamedTuple):
    x: Float[Array, "rows columns"] | None
    """None where rows are looked up."""
    y: Float[Array, "rows outputs"]
    choice: Int[Array, " rows"]


@dataclass(frozen=True)
class Part:
    """Steps that name their tensors by position, so that like parts of all layers share their programs."""

    steps: tuple[Step, ...]
    kept: frozenset[str]
    """The values that are read after it."""
    watched: tuple[str, ...]
    """The keys of the matrices that are to be rounded, in the order of their use."""
    tensors: Mapping[str, tuple[str, StackSpec]] = field(compare=False)
    """For each key, the tensor's name and its kind."""

    def name(self, key: str) -> str:
        return self.tensors[key][0]

    def experts(self, key: str) -> int:
        return (self.tensors[key][1].matrix or [1])[0]

    def outputs(self, key: str) -> int:
        matrix = self.tensors[key][1].matrix
        assert matrix
        return matrix[1]

    def load(self, plan: Plan, tensors: Mapping[str, Tensor]) -> Model:
        backend = CPU if jax.default_backend() == "cpu" and native.available() else XLA
        matrices, arrays = {}, {}
        for key, (name, spec) in self.tensors.items():
            if spec.matrix:
                matrices[key] = pack_stack([tensors[name]], spec.matrix, backend.tiled)
            else:
                arrays[key] = jnp.asarray(tensors[name].values().reshape(1, -1))
        return Model(matrices, arrays, replace(plan, trunk=()), backend, "f32", Lexicon({}, plan.vocab))


class Section(NamedTuple):
    whole: Part
    parts: list[Part]
    """The same steps, cut before each that has a matrix to round. Keys are those of `whole`."""


def sections_of(plan: Plan, rounded: Container[str]) -> list[Section]:
    """The embed section, each block and the head."""
    sections, read = list[Section](), frozenset(["logits"])
    for steps in reversed(plan.sections):
        after = [read]
        for step in reversed(steps):
            after.insert(0, read := read.difference(step.outputs).union(step.node.inputs))
        starts = [
            at for at in range(len(steps)) if not at or _part(plan, steps, at, at + 1, read, rounded).watched
        ]
        cuts = [(0, len(steps)), *pairwise([*starts, len(steps)])]
        whole, *parts = (_part(plan, steps, start, end, after[end], rounded) for start, end in cuts)
        sections.insert(0, Section(whole, parts))
    return sections


def _part(
    plan: Plan, steps: Sequence[Step], start: int, end: int, kept: frozenset[str], rounded: Container[str]
) -> Part:
    own, tensors, watched = [], {}, []
    for number, step in enumerate(steps[start:end], start):
        places = {}
        for role, (name, member) in step.places.items():
            if role not in ("state", "table"):
                assert isinstance(member, int)
                spec, name = plan.stacks[name], f"{number}.{role}"
                tensors[name] = spec.tensors[member], spec
            places[role] = Place(name, 0)
        own.append(replace(step, places=Frozen(places)))
        keys = (places[role].name for role in MATRICES.get(step.node.op, ()) if role in places)
        watched += [key for key in keys if tensors[key][0] in rounded]
    return Part(tuple(own), kept - {"tokens", "pos"}, tuple(watched), tensors)


def run_part(
    part: Part, model: Model, window: Windows, stream: Stream, probes: Mapping[str, Array] = Frozen()
) -> tuple[Stream, dict[str, Product]]:
    """On one window. Each probe is added to its product, so that a gradient can be taken there."""
    state = init_state(model, 1, len(window.tokens))
    rows = next_rows(state, window.tokens[None], window.lengths[None])
    state = replace(state.with_tokens(rows), pools={}, recurrent={}, depths=stream.get(_DEPTHS, state.depths))
    frame = _Watching.over(model, state, rows)
    frame.watched, frame.probes = part.watched, probes
    frame.choice, frame.level = stream.get(_CHOICE, frame.choice), stream.get(_LEVEL)
    values: Values = {"tokens": window.tokens, "pos": rows.positions.ravel()}
    values |= {
        name: Bank(x, stream[name + _FILLED]) if name + _FILLED in stream else x for name, x in stream.items()
    }
    values = run_steps(frame, part.steps, values)

    stream = {}
    for name in part.kept:
        value = values[name]
        stream |= (
            {name: value.entries, name + _FILLED: value.filled} if isinstance(value, Bank) else {name: value}
        )
    if frame.level is not None:
        stream |= {_CHOICE: frame.choice, _DEPTHS: frame.state.depths, _LEVEL: jnp.int32(frame.level)}
    return stream, frame.seen


@dataclass
class _Watching(Frame):
    watched: tuple[str, ...] = ()
    probes: Mapping[str, Array] = field(default_factory=dict)
    seen: dict[str, Product] = field(default_factory=dict)

    def look_up(self, step: Step, role: str, ids: Int[Array, " rows"]) -> Value:
        return self._watch(
            step.places[role].name, Product(None, super().look_up(step, role, ids), self.choice)
        )

    def products(
        self,
        x: Value,
        steps: Sequence[Step],
        role: str,
        choice: Int[Array, " rows"],
        residual: Value | None = None,
    ) -> Products:
        (y,) = super().products(x, steps, role, choice, residual)
        return (self._watch(steps[0].places[role].name, Product(x, y, choice)),)

    def _watch(self, key: str, product: Product) -> Value:
        if key in self.watched:
            self.seen[key] = product
        return product.y + self.probes[key] if key in self.probes else product.y
