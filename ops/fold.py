"""Recurrences that have a kernel, which updates one layer of the state in place."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxir.ops import native
from jaxir.ops.mode import Mode, with_gradient_of
from jaxir.ops.packed import Index

States = Float[Array, "batch layers ..."]
Result = tuple[States, Float[Array, "rows ..."]]
Arrays = tuple[Float[Array, "..."], ...]


def fold(
    handler: str,
    update: Callable[..., Any],
    states: States,
    layer: Index,
    sequence: Int[Array, " rows"],
    rows: Arrays,
    weights: Arrays,
    mode: Mode,
    apart: bool,
) -> Result:
    """Fold each row, in order, into its sequence's state. A sequence of -1 is padding, and gives zeros.

    `update(state, *row, *weights)` defines the handler: it gives the next state and a row of output, which
    has the shape of the first input's.

    XLA copies all layers before the kernel runs if the old state is needed too. So `apart` is for a caller
    that drops one of the two results: each then comes from a call of its own.
    """
    definition = partial(_definition, update)
    compute = with_gradient_of(definition, partial(_kernel, handler, apart)) if mode.native else definition
    return compute(states, jnp.int32(layer), sequence.astype(jnp.int32), rows, weights)


def _definition(
    update: Callable[..., Any], states: States, layer: Index, sequence: Array, rows: Arrays, weights: Arrays
) -> Result:
    def step(batch: Array, row: tuple[Array, Arrays]) -> tuple[Array, Array]:
        own, inputs = row
        new, out = update(batch[own], *inputs, *weights)
        return batch.at[own].set(jnp.where(own >= 0, new, batch[own])), jnp.where(own >= 0, out, 0)

    batch, out = jax.lax.scan(step, states[:, layer], (sequence, rows))
    return states.at[:, layer].set(batch), out


def _kernel(
    handler: str, apart: bool, states: States, layer: Index, sequence: Array, rows: Arrays, weights: Arrays
) -> Result:
    results = [jax.ShapeDtypeStruct(each.shape, jnp.float32) for each in (rows[0], states)]
    operands = states, layer, sequence, *rows, *weights
    out, updated = native.call(handler, results, {0: 1})(*operands)
    return updated, native.call(handler, results[:1])(*operands)[0] if apart else out
