"""Launches the recurrences."""

from typing import Any

from jaxtyping import Array, Int

from jaxir.ops.cuda.launch import WARP, Out, launch, replicated, template
from jaxir.ops.delta_rule import Terms
from jaxir.ops.fold import Arrays, Result, States
from jaxir.ops.packed import Index

_THREADS = 128


@replicated
def convolution(
    states: States, layer: Index, sequence: Int[Array, " rows"], rows: Arrays, weights: Arrays, store: bool
) -> Result:
    past, channels = states.shape[2:]
    members = {"x": rows[0], "weight": weights[0], "channels": channels}
    grid = -(-channels // _THREADS), 1
    return _fold(template("Convolution", past), grid, states, layer, sequence, rows, store, members)


@replicated
def delta_rule(
    states: States, layer: Index, sequence: Int[Array, " rows"], rows: Arrays, weights: Arrays, store: bool
) -> Result:
    (keys, values), heads = states.shape[-2:], rows[0].shape[1]
    # With at most four lanes to a column, a warp's neighbouring columns fill a sector of memory.
    lanes = 4 if keys <= 128 else min(1 << (-(-keys // 32) - 1).bit_length(), WARP)
    terms = Terms(*rows)
    members = {name: None if x is None else [x, *x.shape[1:]] for name, x in terms._asdict().items()}
    kernel = template("DeltaRule", keys, lanes, terms.erase is not None)
    grid = -(-values * lanes // _THREADS), heads
    return _fold(
        kernel, grid, states, layer, sequence, rows, store, members | {"heads": heads, "values": values}
    )


def _fold(
    kernel: str,
    grid: tuple[int, int],
    states: States,
    layer: Index,
    sequence: Int[Array, " rows"],
    rows: Arrays,
    store: bool,
    members: dict[str, Any],
) -> Result:
    (batch, layers), after, out = states.shape[:2], Out.over(states), Out(rows[0].shape)
    fold = [*((after, after) if store else (states, None)), layer, sequence, batch, layers, len(sequence)]
    launch("folds", kernel, (*grid, min(batch, len(sequence)) + 1), _THREADS, fold=fold, **members, out=out)
    return after.value, out.value
