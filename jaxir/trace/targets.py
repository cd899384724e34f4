"""The head as a loss: the log-probabilities of given targets, from a few rows' logits at a time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxir.ops.differentiation import instantiated, is_constant
from jaxir.ops.log_probabilities import log_probabilities
from jaxir.trace.frame import Frame
from jaxir.trace.model import Model
from jaxir.trace.plan import Step
from jaxir.trace.step import Hidden, run_steps

_HEAD_ROWS = 256


def score(
    model: Model, steps: Sequence[Step], hidden: Hidden, targets: Int[Array, "batch span"]
) -> Float[Array, "batch span"]:
    """A few positions of every sequence at a time, so that on a mesh the rows stay where they are."""
    batch, span = targets.shape
    chunks = min(-(-batch * span // _HEAD_ROWS), span)
    size = -(-span // chunks)

    def split(x: Array, fill: int = 0) -> Array:
        padding = [(0, 0), (0, chunks * size - span), *[(0, 0)] * (x.ndim - 1)]
        padded = jnp.pad(x.reshape(batch, span, *x.shape[1:]), padding, constant_values=fill)
        return padded.reshape(batch, chunks, -1).swapaxes(0, 1).reshape(chunks, batch * size, *x.shape[1:])

    function = jax.custom_jvp(partial(_score_rows, steps))
    function.defjvp(partial(_score_jvp, steps), symbolic_zeros=True)
    run = partial(function, _only(model, steps))
    scores = jax.lax.map(lambda chunk: run(*chunk), (jax.tree.map(split, hidden), split(targets.ravel(), -1)))
    return scores.reshape(chunks, batch, size).swapaxes(0, 1).reshape(batch, -1)[:, :span]


def _only(model: Model, steps: Sequence[Step]) -> Model:
    """Without the weights that the steps do not read."""
    roles = [(each, role) for step in steps for each in (step, *step.siblings) for role in each.places]
    names = {step.places[role].name for step, role in roles}
    keys = {step.adapter_key(role) for step, role in roles}
    return replace(
        model,
        matrices={name: stack for name, stack in model.matrices.items() if name in names},
        arrays={name: array for name, array in model.arrays.items() if name in names},
        adapters={key: factors for key, factors in model.adapters.items() if key in keys},
        edits=(),
    )


def _score_rows(
    steps: Sequence[Step], model: Model, hidden: Hidden, ids: Int[Array, " rows"]
) -> Float[Array, " rows"]:
    frame = Frame(model, jnp.where(ids >= 0, hidden.choice, -1), hidden.extent)
    logits = run_steps(frame, steps, hidden.values)["logits"][:, : model.plan.vocab]
    return log_probabilities(logits, ids, model.backend)


def _score_jvp(
    steps: Sequence[Step], operands: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    """A score depends only on its own row. So unless the head's weights have tangents, its gradient is taken
    while the logits are at hand, and the head need not run again."""
    if not is_constant(tangents[0]):
        score = jax.checkpoint(partial(_score_rows, steps), prevent_cse=False)
        return jax.jvp(score, operands, instantiated(tangents))
    model, hidden, ids = operands
    scores, backward = jax.vjp(lambda hidden: _score_rows(steps, model, hidden, ids), hidden)
    pairs = zip(
        *map(jax.tree.leaves, (backward(jnp.ones_like(scores)), instantiated(tangents[1]))), strict=True
    )
    terms = [
        (slope * tangent).reshape(len(ids), -1).sum(1)
        for slope, tangent in pairs
        if slope.dtype != jax.float0
    ]
    return scores, sum(terms, jnp.zeros_like(scores))
