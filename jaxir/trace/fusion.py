"""Finds the steps that a neighbouring product can take over.

They stay in the plan, marked as deferred. Where the back end fuses, such a step hands its operands to its
only reader, so a norm or a SiLU gate runs within the next product, and a product within the sum that follows.
"""

from collections.abc import Container, Sequence
from dataclasses import replace

from jaxir.trace.plan import Step


def defer(steps: Sequence[Step], kept: Container[str]) -> tuple[Step, ...]:
    """`kept` names the values that are read after the last step."""
    readers = [_only_reader(steps, index, kept) for index in range(len(steps))]

    def feeds(index: int, op: str) -> bool:
        reader = readers[index]
        return reader is not None and steps[reader].node.op == op and len(set(steps[reader].reads)) == 1

    deferred: set[int] = set()
    for index, step in enumerate(steps):
        op, reader = step.node.op, readers[index]
        if (op == "rmsnorm" and "bias" not in step.places and feeds(index, "linear")) or (
            op == "linear" and "bias" not in step.places and feeds(index, "add")
        ):
            deferred.add(index)
        elif op == "silu" and feeds(index, "mul") and reader not in deferred:
            assert reader is not None
            if feeds(reader, "linear"):
                deferred |= {index, reader}
    return tuple(replace(step, deferred=index in deferred) for index, step in enumerate(steps))


def _only_reader(steps: Sequence[Step], index: int, kept: Container[str]) -> int | None:
    """The step that reads this one's result, if it has one result and that is read just once."""
    if steps[index].siblings or len(steps[index].outputs) != 1:
        return None
    (name,) = steps[index].outputs
    readers = []
    for later in range(index + 1, len(steps)):
        readers += [later] * steps[later].node.inputs.count(name)
        if name in steps[later].outputs:
            break
    else:
        if name in kept:
            return None
    return readers[0] if len(readers) == 1 else None
