"""The stochastic duration predictor: a flow that turns noise into the length of each phoneme."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxir.media.layers import ACTIVATIONS, LayerNorm, Linear
from jaxir.media.speak.convolution import Live, Rows, Steps, backwards, numbered, padded_taps, sizes, step_of
from jaxir.media.speak.text_encoder import EPS
from jaxir.media.weights import Weights
from jaxir.ops.packed import Index

_BOUND = 5.0
"""Beyond this, the spline changes nothing."""
_LEAST = 1e-3
"""The least slope at a knot, and the least share of a bin."""


class SeparableLayer(nnx.Module):
    """A convolution of each channel alone, then a product."""

    def __init__(self, weights: Weights, steps: Steps, number: int, width: int) -> None:
        name = f"convs.convs_sep.{number}"
        self.taps, self.dilation = sizes(weights, f"{name}.weight", 3)[1], step_of(weights, steps, name)
        self.kernel = nnx.Param(
            jax.device_put(weights.arrays(f"{name}.weight", width, self.taps).swapaxes(1, 2))
        )
        self.bias = nnx.Param(jax.device_put(weights.arrays(f"{name}.bias", width)))
        self.mix = Linear(weights, f"convs.convs_1x1.{number}", width, width)
        self.first, self.second = (LayerNorm(weights, f"convs.norms_{n}.{number}", width, EPS) for n in "12")

    def __call__(self, x: Rows, live: Live, layer: Index) -> Rows:
        gelu, y = ACTIVATIONS["gelu"], self.bias[...][layer][None]
        for tap, seen in enumerate(padded_taps(x, live, self.taps, self.dilation)):
            y = y + seen * self.kernel[...][layer, tap][None]
        return x + gelu(self.second(self.mix(gelu(self.first(y, layer)), layer, live), layer))


class Separable(nnx.Module):
    def __init__(self, weights: Weights, steps: Steps, inputs: int, width: int, outputs: int) -> None:
        self.before = Linear(weights, "pre", inputs, width)
        numbers = numbered(weights, "convs.convs_sep.{}.weight")
        self.layers = nnx.List([SeparableLayer(weights, steps, number, width) for number in numbers])
        self.after = Linear(weights, "proj", width, outputs)

    def __call__(self, x: Rows, live: Live, layer: Index = 0, context: Rows | float = 0.0) -> Rows:
        x = self.before(x, layer, live) + context
        for each in self.layers:
            x = each(x, live, layer)
        return self.after(x, layer, live)


class DurationPredictor(nnx.Module):
    def __init__(self, weights: Weights, steps: Steps, inputs: int) -> None:
        self.width = sizes(weights, "dp.pre.weight", 3)[0]
        self.context = Separable(weights.within("dp."), steps, inputs, self.width, self.width)
        # Number 1 changes only the channel that is thrown away.
        flows = backwards(weights, "dp.flows.{}.", numbered(weights, "dp.flows.{}.pre.weight", 3, 2))
        self.flows, self.bins = len(flows.prefixes), sizes(flows, "proj.weight", 3)[0] // 3 + 1
        self.splines = Separable(flows, steps, 1, self.width, 3 * self.bins - 1)
        self.shift, self.log_scale = (
            nnx.Param(jax.device_put(weights.array(f"dp.flows.0.{name}", 2)[0]))
            for name in ("m", "log_scale")
        )

    def __call__(self, x: Rows, live: Live, noise: Float[Array, "rows 2"]) -> Float[Array, " rows"]:
        """In frames, before rounding."""
        context = self.context(x, live)

        def undo(layer: Index, z: Float[Array, "rows 2"]) -> Float[Array, "rows 2"]:
            shape = self.splines(z[:, 1:], live, layer, context)
            widths, heights, slopes = jnp.split(shape, (self.bins, 2 * self.bins), 1)
            xs, ys = (_knots(each * self.width**-0.5) for each in (widths, heights))
            slopes = jnp.pad(_LEAST + jax.nn.softplus(slopes), ((0, 0), (1, 1)), constant_values=1)
            return jnp.stack([z[:, 1], jax.vmap(_invert_spline)(z[:, 0], xs, ys, slopes)], 1)

        z = jax.lax.fori_loop(0, self.flows, undo, noise)
        return jnp.exp((z[:, 1] - self.shift[...]) * jnp.exp(self.log_scale[...]))


def _knots(logits: Float[Array, "rows bins"]) -> Float[Array, "rows bins+1"]:
    shares = _LEAST + (1 - _LEAST * logits.shape[1]) * jax.nn.softmax(logits)
    inner = 2 * _BOUND * jnp.cumsum(shares[:, :-1], 1) - _BOUND
    return jnp.pad(inner, ((0, 0), (1, 1)), constant_values=(-_BOUND, _BOUND))


def _invert_spline(
    y: Float[Array, ""],
    xs: Float[Array, " knots"],
    ys: Float[Array, " knots"],
    slopes: Float[Array, " knots"],
) -> Float[Array, ""]:
    """Where the rational quadratic spline with these slopes at these knots takes the value `y`."""
    left = (y >= ys[1:-1]).sum()
    width, height, rise = xs[left + 1] - xs[left], ys[left + 1] - ys[left], y - ys[left]
    chord = height / width
    bend = rise * (slopes[left] + slopes[left + 1] - 2 * chord)
    a, b, c = bend + height * (chord - slopes[left]), height * slopes[left] - bend, -chord * rise
    share = 2 * c / (-b - jnp.sqrt(jnp.maximum(b * b - 4 * a * c, 0)))
    return jnp.where(jnp.abs(y) <= _BOUND, xs[left] + share * width, y)
