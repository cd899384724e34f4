"""Rolls a list of layers into a few loops, so that compile time does not grow with depth."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxir.ir import Frozen, PerLayer
from jaxir.trace.fusion import defer
from jaxir.trace.plan import Loop, Place, StackSpec, Step

MAX_PERIOD = 16
NUMBERS = frozenset(
    {"eps", "weight_offset", "scale", "shift", "theta", "freq_scale", "attn_factor", "window", "sinks"}
    | {"softcap", "den_floor", "step", "routes", "opens", "closes", "start", "edit", "capture"}
)
"""The attributes that can differ between the iterations of a loop. Any other difference is structure."""

Layer = Sequence[Step]


def roll(layers: Sequence[Layer], read_after: Iterable[str], stacks: Mapping[str, StackSpec]) -> list[Loop]:
    """Loops that run the layers in order, after which the values `read_after` are still there."""
    numbered: dict[Hashable, int] = {}
    forms = [numbered.setdefault(tuple(map(_form, layer)), len(numbered)) for layer in layers]
    loops: list[Loop] = []
    live = set(read_after)
    for start, period, count in reversed(list(_repeats(forms))):
        iterations = [
            [step for layer in layers[at : at + period] for step in layer]
            for at in range(start, start + period * count, period)
        ]
        steps = share_inputs([_merge(same) for same in zip(*iterations, strict=True)], stacks)
        written = {name: kind for step in steps for name, kind in step.outputs.items()}
        read = read_before_written(steps)
        kept = live | read.keys() if count > 1 else live
        loops.append(Loop(defer(steps, kept), count, Frozen({n: k for n, k in written.items() if n in kept})))
        live = (live - written.keys()) | read.keys()
    return loops[::-1]


def read_before_written(steps: Iterable[Step]) -> dict[str, Any]:
    """The kinds of the values that come from outside these steps."""
    read: dict[str, Any] = {}
    written: set[str] = set()
    for step in steps:
        read |= {n: k for n, k in zip(step.node.inputs, step.reads, strict=True) if n not in written}
        written |= step.outputs.keys()
    return read


def share_inputs(steps: Iterable[Step], stacks: Mapping[str, StackSpec]) -> tuple[Step, ...]:
    """Join neighbouring projections of one value, such as q, k and v, into one call."""

    def call(step: Step) -> Hashable:
        name, index = step.places["weight"]
        return step.node.inputs, index, len(stacks[name].tensors)

    joined: list[Step] = []
    for step in steps:
        if (
            joined
            and (first := joined[-1]).node.op == step.node.op == "linear"
            and call(first) == call(step)
            and first.outputs.keys().isdisjoint(step.node.inputs + step.node.outputs)
        ):
            joined[-1] = replace(first, siblings=(*first.siblings, step))
        else:
            joined.append(step)
    return tuple(joined)


def _form(step: Step) -> Hashable:
    """Equal for steps that one traced step can stand for."""
    node = step.node
    structure = tuple(value for name, value in node.attributes.items() if name not in NUMBERS)
    return node.where, node.op, structure, step.reads, tuple(place.name for place in step.places.values())


def _repeats(forms: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Cover the forms with repeats: the start, period and count of each, every time the longest."""

    def count(start: int, period: int) -> int:
        end = start + period
        while end < len(forms) and forms[end] == forms[end - period]:
            end += 1
        return (end - start) // period

    start = 0
    while start < len(forms):
        counts = {period: count(start, period) for period in range(1, MAX_PERIOD + 1)}
        period = max(counts, key=lambda p: p * (counts[p] - 1))
        yield start, period, counts[period]
        start += period * counts[period]


def _merge(steps: Sequence[Step]) -> Step:
    def varying(values: Iterable[Any]) -> Any:
        values = tuple(values)
        return values[0] if len(set(values)) == 1 else PerLayer(values)

    first = steps[0]
    attributes = {name: varying(step.node[name] for step in steps) for name in first.node.attributes}
    places = {
        role: Place(place.name, varying(step.places[role].member for step in steps))
        for role, place in first.places.items()
    }
    return replace(first, node=replace(first.node, attributes=Frozen(attributes)), places=Frozen(places))
