"""RMS norm and layer norm."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxir.ops.backend import Backend, with_gradient_of


def norm(
    x: Float[Array, "rows width"],
    gain: Float[Array, " group"],
    bias: Float[Array, " group"] | None,
    eps: Float[Array, ""] | float,
    backend: Backend,
) -> Float[Array, "rows width"]:
    """Normalise each group of columns: layer norm if there is a `bias`, RMS norm if not."""
    if x.shape[1] % len(gain) or (bias is not None and bias.shape != gain.shape):
        raise ValueError(f"rows of shape {x.shape} do not fit a gain of {len(gain)}")
    compute = with_gradient_of(_definition, backend.kernels.norm, backend.training)
    return compute(x, gain, bias, jnp.float32(eps))


def _definition(
    x: Float[Array, "rows width"],
    gain: Float[Array, " group"],
    bias: Float[Array, " group"] | None,
    eps: Float[Array, ""],
) -> Float[Array, "rows width"]:
    groups = x.reshape(-1, len(gain))
    if bias is not None:
        groups -= groups.mean(1, keepdims=True)
    y = groups / jnp.sqrt(jnp.square(groups).mean(1, keepdims=True) + eps) * gain[None]
    return (y if bias is None else y + bias[None]).reshape(x.shape)
