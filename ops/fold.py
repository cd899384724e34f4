"""Recurrences that have a kernel, which updates one layer of the state in place."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxir.ops.backend import Backend, Kernel, with_gradient_of
from jaxir.ops.packed import Index

States = Float[Array, "batch layers ..."]
Result = tuple[States, Float[Array, "rows ..."]]
Arrays = tuple[Any, ...]
"""Of floats, or None for an operand that is left out."""


def fold(
    kernel: Kernel | None,
    update: Callable[..., Any],
    states: States,
    layer: Index,
    sequence: Int[Array, " rows"],
    rows: Arrays,
    weights: Arrays,
    backend: Backend,
    apart: bool,
) -> Result:
    """Fold each row, in order, into its sequence's state. A sequence of -1 is padding, and gives zeros.

    `update(state, *row, *weights)` defines the kernel: it gives the next state and a row of output, which
    has the shape of the first input's.

    XLA copies all layers before the kernel runs if the old state is needed too. So `apart` is for a caller
    that drops one of the two results: each then comes from a call of its own.
    """

    def fast(*operands: Any) -> Result:
        assert kernel
        updated, out = kernel(*operands, store=True, backend=backend)
        return updated, kernel(*operands, store=False, backend=backend)[1] if apart else out

    compute = with_gradient_of(partial(_definition, update, backend), kernel and fast, backend.training)
    return compute(states, jnp.int32(layer), sequence.astype(jnp.int32), rows, weights)


def _definition(
    update: Callable[..., Any],
    backend: Backend,
    states: States,
    layer: Index,
    sequence: Array,
    rows: Arrays,
    weights: Arrays,
) -> Result:
    def step(batch: Array, row: tuple[Array, Arrays]) -> tuple[Array, Array]:
        own, inputs = row
        new, out = update(batch[own], *inputs, *weights)
        return batch.at[own].set(jnp.where(own >= 0, new, batch[own])), jnp.where(own >= 0, out, 0)

    batch, out = backend.scan(step, states[:, layer], (sequence, rows))
    return states.at[:, layer].set(batch), out
