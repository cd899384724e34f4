"""A ResNet as a backbone: from pixels to the features of its last stage."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxir.convert.architectures.config import Config
from jaxir.convert.checkpoint import Tensor
from jaxir.errors import JaxirError
from jaxir.media.weights import Weights
from jaxir.ops.conv2d import Grid, Window, conv2d, max_pool
from jaxir.ops.packed import Index

MAX_STAGES = 6
_BATCH_NORM_EPS = 1e-5


class Unit(NamedTuple):
    """The names of a convolution and of its batch norm."""

    convolution: str
    norm: str


class Names(NamedTuple):
    stem: Unit
    stages: tuple[str, ...]
    """Each is followed by a block's number."""
    path: tuple[Unit, ...]
    shortcut: Unit


class Layout(NamedTuple):
    depths: tuple[int, ...]
    bottleneck: bool


_TIMM_NAMES = Names(
    Unit("conv1", "bn1"),
    tuple(f"layer{n}." for n in (1, 2, 3, 4)),
    tuple(Unit(f"conv{n}", f"bn{n}") for n in (1, 2, 3)),
    Unit("downsample.0", "downsample.1"),
)
_TRANSFORMERS_NAMES = Names(
    Unit("embedder.embedder.convolution", "embedder.embedder.normalization"),
    tuple(f"encoder.stages.{n}.layers." for n in range(MAX_STAGES)),
    tuple(Unit(f"layer.{n}.convolution", f"layer.{n}.normalization") for n in range(3)),
    Unit("shortcut.convolution", "shortcut.normalization"),
)
_TIMM_LAYOUTS = {
    "resnet18": Layout((2, 2, 2, 2), False),
    "resnet34": Layout((3, 4, 6, 3), False),
    "resnet50": Layout((3, 4, 6, 3), True),
    "resnet101": Layout((3, 4, 23, 3), True),
    "resnet152": Layout((3, 8, 36, 3), True),
}


def read_layout(config: Config) -> Layout:
    """From the settings of the model that has the backbone."""
    config.require("dilation", False)
    own = config.section("backbone_config").with_defaults(config.section("backbone_kwargs").values)
    own.require("model_type", "resnet", "timm_backbone")
    own.require("num_channels", 3)
    own.require("output_stride", 32)
    if own.text("model_type", "") != "resnet":
        name = own.text("backbone", config.text("backbone", "resnet50"))
        # A dot is followed by the name of a training run.
        plain = name.removeprefix("microsoft/").replace("resnet-", "resnet").partition(".")[0]
        config.replacing({"backbone": plain}).require("backbone", *_TIMM_LAYOUTS)
        return _TIMM_LAYOUTS[plain]
    own.require("layer_type", "bottleneck", "basic")
    own.require("hidden_act", "relu")
    own.require("downsample_in_first_stage", False)
    own.require("downsample_in_bottleneck", False)
    depths = own.numbers("depths") if own.has("depths") else np.array(_TIMM_LAYOUTS["resnet50"].depths)
    if not 1 <= len(depths) <= MAX_STAGES or not all(1 <= depth < 2**16 for depth in depths):
        raise JaxirError(f"depths in {config.path} must give from 1 to {MAX_STAGES} counts of blocks")
    if own.has("out_features") and own.texts("out_features")[-1:] != [last := f"stage{len(depths)}"]:
        raise JaxirError(f"out_features in {config.path} must end with the last stage, {last!r}")
    return Layout(tuple(map(int, depths)), own.text("layer_type", "bottleneck") == "bottleneck")


class Convolution(nnx.Module):
    """With its batch norm folded in."""

    def __init__(self, weights: Weights, unit: Unit, inputs: int, window: Window, relu: bool = True) -> None:
        self.backend, self.window, self.relu = weights.backend, window, relu
        name = f"{unit.convolution}.weight"
        self.outputs = outputs = (*weights.shape(name), 1)[0]
        gain, bias, mean, variance = (
            weights.arrays(f"{unit.norm}.{part}", outputs)
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gain / np.sqrt(variance + _BATCH_NORM_EPS)
        filters = weights.arrays(name, outputs, inputs, window.side**2) * scale[:, :, None, None]
        folded = {
            prefix + name: Tensor.of(each.transpose(0, 2, 1).reshape(outputs, -1))
            for prefix, each in zip(weights.prefixes, filters, strict=True)
        }
        self.filters = nnx.Param(replace(weights, tensors=folded).matrices(name, outputs, filters[0, 0].size))
        self.bias = nnx.Param(jnp.asarray(bias - mean * scale))

    def __call__(
        self, x: Grid, layer: Index = 0, residual: Float[Array, "room outputs"] | None = None
    ) -> Grid:
        filters, bias = self.filters.get_value(), self.bias[...][layer]
        return conv2d(x, filters, layer, bias, residual, self.window, self.relu, self.backend)


class Run(nnx.Module):
    """Residual blocks of one shape. One that changes the shape of its input is a run by itself."""

    def __init__(self, weights: Weights, names: Names, bottleneck: bool, inputs: int, stride: int) -> None:
        self.blocks, self.outputs = len(weights.prefixes), inputs
        self.path = nnx.List[Convolution]()
        windows = (Window(1), Window(3, stride), Window(1)) if bottleneck else (Window(3, stride), Window(3))
        for unit, window in zip(names.path, windows, strict=False):
            self.path.append(Convolution(weights, unit, self.outputs, window))
            self.outputs = self.path[-1].outputs
        self.shortcut = (
            Convolution(weights, names.shortcut, inputs, Window(1, stride), relu=False)
            if stride > 1 or self.outputs != inputs
            else None
        )

    def __call__(self, x: Grid) -> Grid:
        if self.blocks == 1:
            return self._block(0, x)
        return jax.lax.fori_loop(0, self.blocks, self._block, x)

    def _block(self, layer: Index, x: Grid) -> Grid:
        residual = x if self.shortcut is None else self.shortcut(x, layer)
        *inner, last = self.path
        for convolution in inner:
            x = convolution(x, layer)
        return last(x, layer, residual.cells)


class ResNet(nnx.Module):
    def __init__(self, weights: Weights, layout: Layout) -> None:
        names = _TIMM_NAMES if weights.has("conv1.weight") else _TRANSFORMERS_NAMES
        self.stride = 2 ** (len(layout.depths) + 1)
        self.stem = Convolution(weights, names.stem, 3, Window(7, 2))
        self.outputs = self.stem.outputs
        self.runs = nnx.List[Run]()
        for stage, (prefix, depth) in enumerate(zip(names.stages, layout.depths, strict=False)):
            blocks = weights.layers(prefix + "{}.", depth)
            for prefixes, stride in ((blocks.prefixes[:1], 2 if stage else 1), (blocks.prefixes[1:], 1)):
                if prefixes:
                    own = replace(blocks, prefixes=prefixes)
                    self.runs.append(Run(own, names, layout.bottleneck, self.outputs, stride))
                    self.outputs = self.runs[-1].outputs

    def __call__(self, pixels: Grid) -> Grid:
        x = max_pool(self.stem(pixels), Window(3, 2))
        for run in self.runs:
            x = run(x)
        return x
