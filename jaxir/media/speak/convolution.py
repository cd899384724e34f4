"""Convolutions over time, and how their sizes are read from the weights."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from jaxir.errors import JaxirError
from jaxir.media.layers import Linear
from jaxir.media.weights import Weights
from jaxir.ops.packed import Index

Rows = Float[Array, "rows channels"]
Live = Bool[Array, " rows"]
Steps = Mapping[str, int]


class Convolution(nnx.Module):
    """A product with what the taps see. Rows that are not live count as zeros, and are skipped."""

    def __init__(
        self, weights: Weights, name: str, inputs: int, outputs: int | None = None, dilation: int = 1
    ) -> None:
        stored, self.taps, _ = sizes(weights, f"{name}.weight", 3)
        self.outputs = outputs or stored
        self.dilation, self.span = dilation, dilation * (self.taps - 1)
        self.product = Linear(weights, name, self.taps * inputs, self.outputs)

    def __call__(self, x: Rows, live: Live, layer: Index = 0) -> Rows:
        """As many rows as went in."""
        return self.product(jnp.concatenate(padded_taps(x, live, self.taps, self.dilation), 1), layer, live)


class InnerConvolution(nnx.Module):
    """XLA's own, which is faster where rows are many and narrow. Rows that are not live count as zeros."""

    def __init__(
        self, weights: Weights, name: str, inputs: int, outputs: int | None = None, dilation: int = 1
    ) -> None:
        stored, taps, _ = sizes(weights, f"{name}.weight", 3)
        self.outputs, self.dilation, self.span = outputs or stored, dilation, dilation * (taps - 1)
        kernel = weights.array(f"{name}.weight", self.outputs, taps, inputs).transpose(1, 2, 0)
        self.kernel = nnx.Param(jax.device_put(kernel[None]))
        has_bias, self.backend = weights.has(f"{name}.bias"), weights.backend
        self.bias = (
            nnx.Param(jax.device_put(weights.arrays(f"{name}.bias", self.outputs))) if has_bias else None
        )

    def __call__(self, x: Rows, live: Live) -> Rows:
        """Only the rows that see nothing beyond `x`, which are fewer by `span`."""
        exact = self.backend.activations != "bf16"
        y = jax.lax.conv_general_dilated(
            jnp.where(live[:, None], x, 0)[None, None],
            self.kernel[...],
            (1, 1),
            "VALID",
            rhs_dilation=(1, self.dilation),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision="highest" if exact else "default",
        )[0, 0]
        return y if self.bias is None else y + self.bias[...]


def padded_taps(x: Rows, live: Live, taps: int, dilation: int) -> list[Rows]:
    """What each tap sees."""
    reach = dilation * (taps // 2)
    padded = jnp.pad(jnp.where(live[:, None], x, 0), ((reach, reach), (0, 0)))
    return [padded[tap * dilation :][: len(x)] for tap in range(taps)]


def step_of(weights: Weights, steps: Steps, name: str) -> int:
    """A convolution's dilation or stride, which the layers of a loop must share."""
    found = {steps.get(prefix + name, 0) for prefix in weights.prefixes}
    if len(found) > 1 or 0 in found:
        raise JaxirError(f"{weights.path} lacks the convolution {name}, or dilates it differently by layer")
    return found.pop()


def sizes(weights: Weights, name: str, rank: int) -> tuple[int, ...]:
    if len(shape := weights.shape(name)) != rank:
        raise JaxirError(f"tensor {name!r} in {weights.path} has the shape {list(shape)}, not {rank} axes")
    return shape


def numbered(weights: Weights, pattern: str, first: int = 0, step: int = 1) -> range:
    """The numbers for which there is a tensor of this pattern. The first always counts."""
    stop = first + step
    while weights.has(pattern.format(stop)):
        stop += step
    return range(first, stop, step)


def backwards(weights: Weights, pattern: str, numbers: range) -> Weights:
    """A flow's layers, in the order in which they are undone."""
    return replace(weights, prefixes=tuple(pattern.format(number) for number in reversed(numbers)))
