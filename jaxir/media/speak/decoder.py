"""HiFi-GAN, from frames to samples.

It runs on a window of a sentence with a margin at each end. No convolution pads, so each uses up some of
the margin, and little is left of it in the late stages, where rows are many.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxir.media.speak.convolution import InnerConvolution, Live, Rows, Steps, numbered, step_of
from jaxir.media.speak.graph import LAST_SLOPE, SLOPE
from jaxir.media.weights import Weights


class Block(nnx.Module):
    """Residual branches in a row: of two convolutions each in high-quality voices, and of one in others."""

    def __init__(self, weights: Weights, steps: Steps, width: int) -> None:
        kinds = ("convs1", "convs2") if weights.has("convs1.0.weight") else ("convs",)
        names = [f"{kind}.{n}" for n in numbered(weights, kinds[0] + ".{}.weight") for kind in kinds]
        self.depth = len(kinds)
        self.convolutions = nnx.List(
            [InnerConvolution(weights, name, width, width, step_of(weights, steps, name)) for name in names]
        )
        self.span = sum(each.span for each in self.convolutions)

    def __call__(self, x: Rows, live: Live) -> Rows:
        y = x
        for number, convolution in enumerate(self.convolutions, 1):
            y = convolution(_leaky(y), _middle(live, len(y)))
            if number % self.depth == 0:
                x = y = y + _middle(x, len(y))
        return x


class Stage(nnx.Module):
    """Multiplies the rows by `stride`, then takes the mean of several blocks."""

    def __init__(self, weights: Weights, steps: Steps, number: int, blocks: int, inputs: int) -> None:
        self.stride = step_of(weights, steps, f"dec.ups.{number}")
        self.up = InnerConvolution(weights, f"dec.ups.{number}", inputs)
        self.width = self.up.outputs // self.stride
        numbers = range(number * blocks, (number + 1) * blocks)
        self.blocks = nnx.List(
            [Block(weights.within(f"dec.resblocks.{n}."), steps, self.width) for n in numbers]
        )
        self.span = max(block.span for block in self.blocks)

    def needs(self, rows: int) -> int:
        """The rows that must go in for this many to come out. Both numbers are even."""
        return 2 * math.ceil(((rows + self.span) / self.stride + self.up.span) / 2)

    def __call__(self, x: Rows, live: Live, rows: int) -> tuple[Rows, Live]:
        x = self.up(_leaky(x), _middle(live, len(x))).reshape(-1, self.width)
        live = jnp.repeat(live, self.stride)
        ys = [block(_middle(x, rows + block.span), live) for block in self.blocks]
        return sum(ys[1:], ys[0]) / len(ys), live


class Decoder(nnx.Module):
    def __init__(self, weights: Weights, steps: Steps, channels: int) -> None:
        self.first = InnerConvolution(weights, "dec.conv_pre", channels)
        stages = numbered(weights, "dec.ups.{}.weight")
        blocks = {name.split(".")[2] for name in weights.tensors if name.startswith("dec.resblocks.")}
        self.stages, width = nnx.List[Stage](), self.first.outputs
        for number in stages:
            self.stages.append(Stage(weights, steps, number, max(len(blocks) // len(stages), 1), width))
            width = self.stages[-1].width
        self.last = InnerConvolution(weights, "dec.conv_post", width, 1)
        self.hop = math.prod(stage.stride for stage in self.stages)
        self.margin = (self._rows(0)[0] + self.first.span) // 2

    def __call__(self, z: Rows, live: Live) -> Float[Array, " samples"]:
        """`hop` samples for each frame but the `margin` at each end. The frames are an even number."""
        x = self.first(z, live)
        for stage, rows in zip(self.stages, self._rows(len(z) - 2 * self.margin)[1:], strict=True):
            x, live = stage(x, live, rows)
        return jnp.tanh(self.last(_leaky(x, negative_slope=LAST_SLOPE), _middle(live, len(x))))[:, 0]

    def _rows(self, frames: int) -> list[int]:
        """How many go into each stage, and come out of the last."""
        rows = [frames * self.hop + self.last.span]
        for stage in reversed(self.stages):
            rows.insert(0, stage.needs(rows[0]))
        return rows


_leaky = partial(jax.nn.leaky_relu, negative_slope=SLOPE)


def _middle(x: Array, rows: int) -> Array:
    return x[(len(x) - rows) // 2 :][:rows]
