"""A causal convolution of each channel with its own short filter."""

from jaxtyping import Array, Float, Int

from jaxir.ops.backend import Backend
from jaxir.ops.fold import Result, fold
from jaxir.ops.packed import Index
from jaxir.ops.recurrent import causal_convolution


def convolve(
    states: Float[Array, "batch layers past channels"],
    layer: Index,
    sequence: Int[Array, " rows"],
    x: Float[Array, "rows channels"],
    weight: Float[Array, " _"],
    backend: Backend,
    apart: bool = False,
) -> Result:
    """See `fold`. The state holds the latest inputs, and `weight` is [channels, past + 1], flattened."""
    past, channels = states.shape[2:]
    if x.shape != (len(sequence), channels) or len(weight) != channels * (past + 1):
        raise ValueError(f"rows of shape {x.shape} and {len(weight)} weights do not fit {states.shape}")
    return fold(
        backend.kernels.convolution, _update, states, layer, sequence, (x,), (weight,), backend, apart
    )


def _update(state: Array, x: Array, weight: Array) -> tuple[Array, Array]:
    after, y = causal_convolution(weight, None, {"x": state}, x)
    return after["x"], y
