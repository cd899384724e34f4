"""Recognises a `recurrence` that is a delta rule, by its structure, so that it can run as one kernel.

The state is one tensor s[..., i, j]. With any names and any factors that do not depend on it:

    held[..., j] = sum(i, PROBE * s[..., i, j])                            (a let, and optional)
    s[..., i, j] = DECAY * s[..., i, j] + ERASE * held[..., j] + KEY * VALUE
    y[..., j] = sum(i, QUERY * s[..., i, j])

VALUE alone may vary with j, and it may not with i. The new state and y may be lets, for the readout to
go on from y, and the readout may add other terms to that sum. Mamba-2's scan is the case without `held`.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from jaxir.ir import (
    Assignment,
    Call,
    Chain,
    Declaration,
    Expression,
    Index,
    Number,
    Read,
    Recurrence,
    Subscript,
    Sum,
)

Operands = list[tuple[str, Expression]]
"""Those of a sum or a product, each after its operator."""


class DeltaRule(NamedTuple):
    before: tuple[Assignment, ...]
    """What needs no state: lets, and the terms."""
    terms: dict[str, tuple[str, int]]
    """For each of `Terms` that there is, the tensor that holds it and its width."""
    recalled: Declaration
    after: tuple[Assignment, ...]
    """From y to the readout, unless that is y."""


def as_delta_rule(recurrence: Recurrence) -> DeltaRule | None:
    update = recurrence.update[0]
    state = update.target
    if len(recurrence.update) > 1 or len(state.indices) < 2:
        return None
    *heads, i, j = state.indices
    readout, *addition = _split_off_sum(recurrence.readout, i)
    stateful, lets = {state.name}, []
    for let in recurrence.let:
        if stateful & _names(let.body):
            stateful.add(let.target.name)
            lets.append(let)

    def contraction(lines: list[Assignment], matrix: Declaration) -> tuple[Assignment | None, Operands]:
        """The first line that sums the matrix over i, and the factors that weight it."""
        for line in lines:
            if line.target.indices != (*heads, j) or not isinstance(line.body, Sum) or line.body.index != i:
                continue
            if (weights := _without(_operands(line.body.body, "*/"), matrix)) is not None:
                return line, weights
        return None, []

    new = next(
        (x for x in lets if x.target.indices == state.indices and update.body == _whole(x.target)), update
    )
    held, probe = contraction(lets, state)
    recalled, query = contraction([readout] if new is update else [*lets, readout], new.target)
    terms = dict(found := list(_terms(new.body, state, held.target if held else None)))
    if not recalled or len(terms) < len(found) or not {"decay", "key"} <= terms.keys():
        return None
    terms |= {"query": query, "probe": probe} if "erase" in terms else {"query": query}

    after = tuple(line for line in (*lets, readout, *addition) if line not in (held, new, recalled))
    hidden = {line.target.name for line in (held, new, update) if line}
    if any(hidden & _names(line.body) for line in after):
        return None
    if recalled is readout and after != tuple(addition):
        return None
    before, places = [let for let in recurrence.let if let not in lets], {}
    for name, factors in terms.items():
        own, other = (j, i) if name == "value" else (i, j)
        if (names := _names(product := Chain(Number(1), tuple(factors)))) & {other, *stateful}:
            return None
        varying = [n + 1 for n, head in enumerate(heads) if head in names or name == "value"]
        columns = [own] if own in names or name != "decay" else []
        indices = (*heads[: max(varying, default=0)], *columns)
        shape = tuple(recurrence.sizes[index] for index in indices)
        before.append(Assignment(replace(state, name=f" {name}", indices=indices, shape=shape), product))
        places[name] = f" {name}", shape[-1] if columns else 1
    return DeltaRule(tuple(before), places, recalled.target, after)


def _split_off_sum(line: Assignment, index: str) -> list[Assignment]:
    """If the line adds a sum over the index to other terms, one for that sum and one for the addition."""
    terms = _operands(line.body, "+-")
    found = next((term for _, term in terms if isinstance(term, Sum) and term.index == index), None)
    if found is None or len(terms) == 1:
        return [line]
    summed = replace(line.target, name=" sum")
    (_, first), *rest = [(sign, _whole(summed) if term is found else term) for sign, term in terms]
    return [Assignment(summed, found), Assignment(line.target, Chain(first, tuple(rest)))]


def _terms(body: Expression, state: Declaration, held: Declaration | None) -> Iterator[tuple[str, Operands]]:
    """The factors of each term of the update, under the part that they would play."""
    for sign, term in _operands(body, "+-"):
        factors = [("*", Number(1 if sign == "+" else -1)), *_operands(term, "*/")]
        if (decay := _without(factors, state)) is not None:
            yield "decay", decay
        elif held and (erase := _without(factors, held)) is not None:
            yield "erase", erase
        else:
            yield "key", [each for each in factors if state.indices[-1] not in _names(each[1])]
            yield "value", [each for each in factors if state.indices[-1] in _names(each[1])]


def _operands(expression: Expression, symbols: str) -> Operands:
    if isinstance(expression, Chain) and expression.rest[0][0] in symbols:
        return [(symbols[0], expression.first), *expression.rest]
    return [(symbols[0], expression)]


def _whole(tensor: Declaration) -> Read:
    return Read(tensor.name, tuple(Subscript(index, 0) for index in tensor.indices))


def _without(factors: Operands, tensor: Declaration) -> Operands | None:
    """The other factors, if the tensor is exactly one of them."""
    others = [each for each in factors if each != ("*", _whole(tensor))]
    return others if len(others) == len(factors) - 1 else None


def _names(expression: Expression) -> set[str]:
    """The tensors and indices that it mentions, which never share a name."""
    match expression:
        case Read(tensor, subscripts):
            return {tensor, *(name for name, _ in subscripts if name)}
        case Index(name):
            return {name}
        case Sum(_, body):
            return _names(body)
        case Call(_, arguments):
            return set().union(*map(_names, arguments))
        case Chain(first, rest):
            return _names(first).union(*(_names(operand) for _, operand in rest))
    return set()
