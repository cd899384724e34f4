"""Matrices and norms. A module holds its weights for all of a model's layers, and is told which to use."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from jaxir.media.weights import Weights
from jaxir.ops.linear import linear
from jaxir.ops.norm import norm
from jaxir.ops.packed import Index

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {  # by transformers' names
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_new": partial(jax.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


class Linear(nnx.Module):
    """Reads `NAME.weight`, and `NAME.bias` if there is one."""

    def __init__(self, weights: Weights, name: str, inputs: int, outputs: int) -> None:
        self.backend = weights.backend
        self.matrix = nnx.Param(weights.matrices(f"{name}.weight", outputs, inputs))
        has_bias = weights.has(f"{name}.bias")
        self.bias = nnx.Param(jnp.asarray(weights.arrays(f"{name}.bias", outputs))) if has_bias else None

    def __call__(
        self, x: Float[Array, "*rows inputs"], layer: Index = 0, live: Bool[Array, "*rows"] | None = None
    ) -> Float[Array, "*rows outputs"]:
        """Rows that are not live cost the kernels nothing."""
        rows = x.reshape(-1, x.shape[-1])
        choice = jnp.zeros(len(rows), jnp.int32) if live is None else jnp.where(live.ravel(), 0, -1)
        (y,) = linear(rows, (self.matrix.get_value(),), layer, choice, self.backend)
        y = y if self.bias is None else y + self.bias[...][layer][None]
        return y.reshape(*x.shape[:-1], -1)


class LayerNorm(nnx.Module):
    def __init__(self, weights: Weights, name: str, width: int, eps: float) -> None:
        self.backend, self.eps = weights.backend, eps
        self.gain = nnx.Param(jnp.asarray(weights.arrays(f"{name}.weight", width)))
        self.bias = nnx.Param(jnp.asarray(weights.arrays(f"{name}.bias", width)))

    def __call__(self, x: Float[Array, "*rows width"], layer: Index = 0) -> Float[Array, "*rows width"]:
        gain, bias = self.gain[...][layer], self.bias[...][layer]
        return norm(x.reshape(-1, len(gain)), gain, bias, self.eps, self.backend).reshape(x.shape)
