"""The generalised delta rule, which covers gated DeltaNet, RWKV-7 and linear attention with decay."""

import math
from typing import NamedTuple

from jaxtyping import Array, Float, Int

from jaxir.ops.backend import Backend
from jaxir.ops.fold import Result, States, fold
from jaxir.ops.packed import Index


class Terms(NamedTuple):
    """A row turns each head's matrix S into `diag(decay) S + erase (probe S) + key value`.

    It then recalls `query S`.
    """

    value: Float[Array, "*rows heads values"]
    decay: Float[Array, "*rows heads keys"]
    probe: Float[Array, "*rows heads keys"]
    erase: Float[Array, "*rows heads keys"]
    key: Float[Array, "*rows heads keys"]
    query: Float[Array, "*rows heads keys"]


def delta_rule(
    states: States,
    layer: Index,
    sequence: Int[Array, " rows"],
    terms: Terms,
    backend: Backend,
    apart: bool = False,
) -> Result:
    """See `fold`. The heads may take any number of axes, since XLA would copy `states` to reshape it."""
    *heads, keys, values = states.shape[2:]
    shapes = [term.shape for term in terms]
    if shapes != [(len(sequence), math.prod(heads), size) for size in (values, *[keys] * 5)]:
        raise ValueError(f"terms of shapes {shapes} do not fit states of shape {states.shape}")
    return fold(backend.kernels.delta_rule, _update, states, layer, sequence, terms, (), backend, apart)


def _update(state: Array, *row: Array) -> tuple[Array, Array]:
    t, old = Terms(*row), state.reshape(-1, *state.shape[-2:])
    held = (t.probe[..., None] * old).sum(1, keepdims=True)
    new = t.decay[..., None] * old + t.erase[..., None] * held + t.key[..., None] * t.value[:, None]
    return new.reshape(state.shape), (t.query[..., None] * new).sum(1)
