"""Captures and edits: how a model gets them, and their rule."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxir.checks import shown
from jaxir.errors import JaxirError
from jaxir.ir import PerLayer
from jaxir.trace.edits import Edit, Functions
from jaxir.trace.frame import Bank, Frame, Rule, Value
from jaxir.trace.model import Model
from jaxir.trace.plan import Step
from jaxir.trace.sites import Site, matching, sites, with_taps


def tapped(
    model: Model,
    edit: Functions | None,
    start: Int[Array, " batch"],
    *,
    rows: int,
    ctx: int,
    last: int | None = None,
    captures: Iterable[str] = (),
) -> Model:
    """The model for a call that adds `rows` at `start`, and runs the head on the `last` of them."""
    edit = {} if edit is None else edit
    if not isinstance(edit, Mapping) or not all(map(callable, edit.values())):
        raise JaxirError(f"edit must map names to functions, not {shown(edit)}")
    if not edit and not captures:
        return model

    def shape(site: Site) -> tuple[int, ...]:
        if site.value is None:
            return len(start), site.kind.width, rows, ctx
        count = last if last and site.section == len(model.plan.sections) - 1 else rows
        return len(start), count, *([site.kind.entries] if site.kind.entries else []), site.kind.width

    known, edits, places, numbers = sites(model.plan), list[Edit](), dict[str, int](), dict[tuple, int]()
    for pattern, function in edit.items():
        for name, site in matching(known, [pattern]).items():
            if name in places:
                raise JaxirError(f"{name!r} has two edits, one of them {pattern!r}: make them one function")
            places[name] = numbers.setdefault((id(function), shape(site)), len(edits))
            if places[name] == len(edits):
                edits.append(Edit.of(function, name, shape(site), start))
    return replace(model, plan=with_taps(model.plan, captures, places), edits=tuple(edits))


def tap(frame: Frame, step: Step, x: Value | Bank) -> tuple[Value | Bank, ...]:
    if isinstance(x, Bank):
        x = x._replace(entries=tap_rows(frame, step, x.entries))
    else:
        x = tap_rows(frame, step, x)
    return (x,) * len(step.writes)


def tap_rows(
    frame: Frame, step: Step, x: Float[Array, "rows ..."], axis: int = 1
) -> Float[Array, "rows ..."]:
    """Edit and capture a value as the step says. An edit sees a sequence's rows along `axis`."""
    if isinstance(number := step.node["edit"], PerLayer):
        used = sorted(set(number.values))
        branch = frame.number(PerLayer(tuple(map(used.index, number.values))))
        x = jax.lax.switch(branch, [partial(_edit, frame, frame.model.edits[n], axis) for n in used], x)
    elif number is not None:
        x = _edit(frame, frame.model.edits[number], axis, x)
    if step.node["capture"] is not None:
        frame.captured.append(x)
    return x


def _edit(frame: Frame, edit: Edit, axis: int, x: Float[Array, "rows ..."]) -> Float[Array, "rows ..."]:
    def run(whole: Array) -> Array:
        return jnp.moveaxis(edit(jnp.moveaxis(whole, 1, axis)), axis, 1)

    shape = edit.shape[0], edit.shape[axis], *x.shape[1:]
    if len(x) == shape[0] * shape[1]:
        return run(x.reshape(shape)).reshape(x.shape)
    # The document runs a row at a time, which the edit sees in its place among zeros.
    sequence = frame.rows.sequence
    at = sequence, frame.rows.positions[:, 0] - edit.start[sequence]
    return run(jnp.zeros(shape, x.dtype).at[at].set(x)).at[at].get(mode="clip")


RULES: dict[str, Rule] = {"tap": tap}
