"""Rotary position embedding."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxir.ops.backend import Backend, with_gradient_of

Queries = Float[Array, "rows heads head_dim"]
Keys = Float[Array, "rows kv_heads head_dim"]
Frequencies = Float[Array, "#rows pairs"]


def rope(
    q: Queries,
    k: Keys,
    positions: Int[Array, " rows"],
    frequencies: Frequencies,
    magnitude: Float[Array, ""] | float,
    interleaved: bool,
    backend: Backend,
) -> tuple[Queries, Keys]:
    """Turn pair j of each head by `position * frequencies[j]`, and stretch it by `magnitude`.

    A pair is (2j, 2j + 1) if `interleaved`, else (j, j + pairs). Later dimensions pass through.
    """
    if 2 * frequencies.shape[1] > q.shape[2] or q.shape[::2] != k.shape[::2]:
        raise ValueError(f"{frequencies.shape[1]} pairs do not fit heads of shapes {q.shape} and {k.shape}")
    compute = with_gradient_of(_definition, backend.kernels.rope, backend.training, interleaved=interleaved)
    return compute(q, k, positions.astype(jnp.int32), frequencies, jnp.float32(magnitude))


def _definition(
    q: Queries,
    k: Keys,
    positions: Int[Array, " rows"],
    frequencies: Frequencies,
    magnitude: Float[Array, ""],
    interleaved: bool,
) -> tuple[Queries, Keys]:
    angles = (positions[:, None].astype(jnp.float32) * frequencies)[:, None]
    cos, sin = jnp.cos(angles) * magnitude, jnp.sin(angles) * magnitude
    pairs = frequencies.shape[1]

    def turn(x: Float[Array, "rows n head_dim"]) -> Float[Array, "rows n head_dim"]:
        turning, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
        a, b = (turning[..., ::2], turning[..., 1::2]) if interleaved else jnp.split(turning, 2, -1)
        turned = jnp.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
        return jnp.concatenate([turned.reshape(turning.shape), rest], -1)

    return turn(q), turn(k)
