"""Traces the bodies of `expr` and `recurrence` nodes."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxir.ir import Assignment, Call, Chain, Expression, Index, Input, Number, Read, Sum

Tensor = Float[Array, "..."]


def _row_sum(x: Float[Array, "rows width"]) -> Float[Array, "rows 1"]:
    """In ascending order, which the IR's tolerance needs: 0.1 added 2,048 times is 204.8033."""
    total, _ = jax.lax.scan(lambda total, column: (total + column, None), jnp.zeros_like(x[:, 0]), x.T)
    return total[:, None]


# Selections are spelt with `where`, which gives the NaN results and the gradients that the IR defines.
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "neg": operator.neg,
    "pow": jnp.power,
    "exp": jnp.exp,
    "log": jnp.log,
    "sqrt": jnp.sqrt,
    "tanh": jnp.tanh,
    "erf": jax.lax.erf,
    "sigmoid": jax.nn.sigmoid,
    "abs": lambda x: x * jnp.sign(x),
    "relu": lambda x: jnp.where(x > 0, x, 0),
    "max": lambda a, b: jnp.where(a >= b, a, b),
    "min": lambda a, b: jnp.where(a <= b, a, b),
    "where": lambda condition, a, b: jnp.where(condition > 0, a, b),
}
_ROW_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "rowsum": _row_sum,
    "rowmean": lambda x: _row_sum(x) / x.shape[1],
    "rowmax": lambda x: jnp.take_along_axis(x, x.argmax(1, keepdims=True), 1),
}


def keeping_nan(result: Tensor, sources: Iterable[Tensor]) -> Tensor:
    """The IR's selections drop a NaN, and so would hide a damaged weight behind plausible logits."""
    for source in sources:
        result = jnp.where(jnp.isnan(source), jnp.nan, result)
    return result


def evaluate_rows(
    expression: Expression, inputs: Sequence[Float[Array, "rows width"]]
) -> Float[Array, "rows width"]:
    def other(node: Expression) -> Tensor:
        if isinstance(node, Input):
            return inputs[node.position]
        assert isinstance(node, Call)
        return _ROW_REDUCTIONS[node.function](evaluate_rows(node.arguments[0], inputs))

    return jnp.broadcast_to(_evaluate(expression, other), inputs[0].shape)


def evaluate_assignment(
    assignment: Assignment, tensors: Mapping[str, Tensor], sizes: Mapping[str, int]
) -> Tensor:
    """The assigned tensor, whole. Each index in scope is an axis, of size 1 where a term ignores it."""

    def within(scope: tuple[str, ...], expression: Expression) -> Tensor:
        def other(node: Expression) -> Tensor:
            if isinstance(node, Index):
                return jnp.asarray(_coordinates(node.name, scope, sizes), jnp.float32)
            if isinstance(node, Sum):
                return within((*scope, node.index), node.body).sum(-1)
            assert isinstance(node, Read)
            return _read(tensors[node.tensor], node, scope, sizes)

        return jnp.broadcast_to(_evaluate(expression, other), [sizes[index] for index in scope])

    return within(assignment.target.indices, assignment.body)


def _evaluate(expression: Expression, other: Callable[[Expression], Tensor]) -> Tensor:
    """What the two languages share; `other` traces the rest."""
    match expression:
        case Number(value):
            return jnp.float32(value)
        case Call(function, arguments) if function in FUNCTIONS:
            return FUNCTIONS[function](*(_evaluate(argument, other) for argument in arguments))
        case Chain(first, rest):
            result = _evaluate(first, other)
            for symbol, operand in rest:
                result = FUNCTIONS[symbol](result, _evaluate(operand, other))
            return result
    return other(expression)


def _coordinates(index: str | None, scope: tuple[str, ...], sizes: Mapping[str, int]) -> np.ndarray:
    """An index's values along its own axis; 0 for a subscript that is only a number."""
    return np.arange(sizes[index] if index else 1).reshape([-1 if name == index else 1 for name in scope])


def _read(tensor: Tensor, read: Read, scope: tuple[str, ...], sizes: Mapping[str, int]) -> Tensor:
    """Subscripts are shifts, so a read is a slice, padded with zeros, and a move of its axes."""
    edges = []
    for (index, offset), length in zip(read.subscripts, tensor.shape, strict=True):
        wanted = sizes[index] if index else 1
        start = min(max(offset, -wanted), length)
        edges.append((-start, start + wanted - length, 0))
    window = jax.lax.pad(tensor, jnp.float32(0), edges)
    named = [index for index, _ in read.subscripts if index]
    if len(set(named)) < len(named):  # a diagonal
        return window[tuple(_coordinates(index, scope, sizes) for index, _ in read.subscripts)]
    ordered = window.reshape([sizes[n] for n in named]).transpose(
        [named.index(n) for n in scope if n in named]
    )
    return ordered.reshape([sizes[name] if name in named else 1 for name in scope])
