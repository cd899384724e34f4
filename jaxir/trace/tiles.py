"""How the steps that keep state run over a ragged batch.

Its rows lie flat, so that no product is padded. The CPU's kernels take them as they are. All else wants a
sequence's rows together, to fetch its pages or its state once for them, and so gets them in tiles: each
holds consecutive rows of one sequence, then -1.
"""

from dataclasses import replace

import jax.numpy as jnp

from jaxir.trace import attention, recurrent
from jaxir.trace.frame import Frame, Rule, Value
from jaxir.trace.model import Model
from jaxir.trace.plan import Step
from jaxir.trace.state import Rows


def needs_tiles(model: Model) -> bool:
    def has_kernel(step: Step) -> bool:
        if step.node.op in attention.RULES:
            return not attention.reads_history(model.plan, step)
        return recurrent.has_kernel(model.backend, step)

    stateful = (step for step, _ in model.plan.steps() if "state" in step.places)
    return model.backend.name != "cpu" or not all(map(has_kernel, stateful))


def over_tiles(rule: Rule, frame: Frame, step: Step, *inputs: Value) -> Value:
    rows, live = frame.rows, frame.rows.tiles >= 0
    index = jnp.maximum(rows.tiles, 0)
    tiled = Rows(
        tokens=rows.tokens[index, 0],
        positions=jnp.where(live, rows.positions[index, 0], -1),
        sequence=rows.sequence[index[:, 0]],
        extent=rows.extent,
        slot=rows.slot[index[:, 0]],
    )
    choice, extent = jnp.where(live, frame.choice[index], -1), frame.extent[index]
    inner = replace(frame, rows=tiled, choice=choice.ravel(), extent=extent.ravel())
    inner.adapter = None if frame.adapter is None else frame.adapter[index.ravel()]
    out = rule(inner, step, *(x[index.ravel()] for x in inputs))
    frame.state = inner.state
    blank = jnp.zeros((len(frame.choice), out.shape[1]), out.dtype)
    return blank.at[rows.tiles.ravel()].set(out, mode="drop", wrap_negative_indices=False)
