"""Reads what a compiled program would do on a GPU from the text of its HLO."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:.*\n)*?)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^ +(ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(, .*)?$", re.MULTILINE)
_ARRAY = re.compile(r"([a-z]\w*)\[([\d,]*)\]")

# These only name memory.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "add-dependency"}
_CONTROL = {"while", "conditional", "call"}
_COLLECTIVES = {"all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter"}
_IN_PLACE = {"dynamic-update-slice", "scatter"}


class Buffer(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass
class Instruction:
    name: str
    opcode: str
    results: list[Buffer]
    arguments: str
    attributes: str
    is_root: bool

    def find(self, pattern: str) -> str:
        return match[1] if (match := re.search(pattern, self.attributes)) else ""

    def called(self, *keys: str) -> list[str]:
        lists = [self.find(rf"\b{key}=(\{{.*?\}}|%[^,\s]+)") for key in keys]
        return re.findall(r"%([^,\s}]+)", " ".join(lists))

    @property
    def source(self) -> str:
        """The JAX operation that it came from, under its scopes."""
        return self.find(r'op_name="(.*?)"')


class Event(NamedTuple):
    """A launch, or a loop or branch with the events of one pass through it: of its longest arm."""

    instruction: Instruction
    written: list[Buffer]
    """What it fills anew, and so not what it updates in place."""
    weights: list[Buffer]
    """Those of them that hold a matrix or a part of one, copied or decoded."""
    inner: "list[Event] | None" = None

    @property
    def trips(self) -> int | None:
        count = self.instruction.find(r'"known_trip_count":\{"n":"(\d+)"')
        return int(count) if count else None

    @property
    def waits(self) -> bool:
        """Whether the host has to read a value before it can launch what comes next."""
        return self.instruction.opcode in ("while", "conditional") and self.trips is None


def walk(events: list[Event], times: int = 1) -> Iterator[tuple[Event, int]]:
    """Every event and how often it happens. A loop of unknown length counts as one pass."""
    for event in events:
        yield event, times
        yield from walk(event.inner or [], times * (event.trips or 1))


def launches(events: list[Event]) -> int:
    return sum(times for event, times in walk(events) if event.inner is None)


def waits(events: list[Event]) -> int:
    return sum(times for event, times in walk(events) if event.waits)


def weight_bytes(events: list[Event], dtypes: Collection[str] | None = None) -> int:
    return sum(
        times * each.nbytes
        for event, times in walk(events)
        for each in event.weights
        if dtypes is None or each.dtype in dtypes
    )


def exchanges(events: list[Event]) -> list[tuple[list[Buffer], int]]:
    """The results of each collective, and how often it runs."""
    instructions = ((event.instruction, times) for event, times in walk(events))
    return [(each.results, times) for each, times in instructions if each.opcode in _COLLECTIVES]


class _Value(NamedTuple):
    is_weight: bool = False
    in_place: bool = False


def _leaves(value: Any) -> list[_Value]:
    return [value] if isinstance(value, _Value) else [leaf for each in value for leaf in _leaves(each)]


def read_events(
    text: str, is_matrix: Callable[[str], bool], matrix_shapes: Collection[tuple[int, ...]] = ()
) -> list[Event]:
    """Weights are followed from the arguments whose name `is_matrix` accepts, up to the sum that takes them.

    A custom call is opaque: its result counts as weights if it has one of the `matrix_shapes`.
    """
    computations, entry = {}, ""
    for is_entry, name, body in _COMPUTATION.findall(text):
        entry = name if is_entry else entry
        computations[name] = _synchronous([_instruction(*each) for each in _INSTRUCTION.findall(body)])
        for each in (each for each in computations[name] if each.opcode == "async"):
            if (wrapped := computations[each.called("calls")[0]][-1].opcode) in _COLLECTIVES:
                each.opcode = wrapped

    def run(name: str, arguments: list[Any] | None) -> tuple[Any, list[Event]]:
        values: dict[str, Any] = {}
        events = []
        for each in computations[name]:
            operands = [values[operand] for operand in re.findall(r"%([^,\s]+)", each.arguments)]
            if each.opcode == "parameter":
                value = arguments[int(each.arguments)] if arguments else _Value(is_matrix(each.source))
            elif each.opcode in _CONTROL:
                value, inner = control(each, operands)
                events.append(Event(each, [], [], inner))
            else:
                value = result(each, operands)
            values[each.name] = value
            if each.is_root:
                root = value
            if each.opcode not in _FREE | _CONTROL and any(buffer.nbytes for buffer in each.results):
                fresh = [p for p in zip(each.results, _leaves(value), strict=False) if not p[1].in_place]
                events.append(Event(each, [b for b, _ in fresh], [b for b, v in fresh if v.is_weight]))
        return root, events

    def control(each: Instruction, operands: list[Any]) -> tuple[Any, list[Event]]:
        if each.opcode == "call":
            return run(*each.called("to_apply"), operands)
        if each.opcode == "while":  # with a known count, the condition is never run
            parts = (
                each.called("body")
                if "known_trip_count" in each.attributes
                else each.called("condition", "body")
            )
            return operands[0], [event for part in parts for event in run(part, operands)[1]]
        arms = each.called("branch_computations", "true_computation", "false_computation")
        outcomes = [run(arm, [operand]) for arm, operand in zip(arms, operands[1:], strict=True)]
        return max(outcomes, key=lambda outcome: (weight_bytes(outcome[1]), launches(outcome[1])))

    def result(each: Instruction, operands: list[Any]) -> Any:
        if each.opcode == "tuple":
            return operands
        if each.opcode == "get-tuple-element":
            whole = operands[0]
            return whole if isinstance(whole, _Value) else whole[int(each.find(r"index=(\d+)"))]
        if each.opcode == "bitcast":
            return operands[0]
        if each.opcode in ("fusion", "async"):
            given = [_Value(any(leaf.is_weight for leaf in _leaves(operand))) for operand in operands]
            return run(*each.called("calls"), given)[0]
        reads = any(leaf.is_weight for leaf in _leaves(operands))
        opaque = each.opcode == "custom-call"
        aliased = re.findall(r"\{(\d*)\}: \(", each.find(r"output_to_operand_aliasing=(\{.*?\)\})"))
        values = [
            _Value(
                reads
                and (buffer.shape[-2:] in matrix_shapes if opaque else each.opcode not in ("dot", "reduce")),
                each.opcode in _IN_PLACE or index in [int(place or 0) for place in aliased],
            )
            for index, buffer in enumerate(each.results)
        ]
        return values[0] if len(values) == 1 else values

    return run(entry, None)[1]


def _synchronous(instructions: list[Instruction]) -> list[Instruction]:
    """A `-start` becomes the plain instruction, and its `-done` only another name for the result."""
    named = {f"%{each.name}": each for each in instructions}
    for done in instructions:
        if done.opcode.endswith("-done"):
            start = named[done.arguments]
            start.opcode, start.results = start.opcode.removesuffix("-start"), done.results
            done.opcode = "bitcast"
    return instructions


def _instruction(root: str, name: str, type: str, opcode: str, arguments: str, rest: str) -> Instruction:
    results = [
        Buffer(dtype, tuple(map(int, filter(None, sizes.split(",")))))
        for dtype, sizes in _ARRAY.findall(type)
    ]
    return Instruction(name, opcode, results, arguments, rest, bool(root))
