"""The generalised delta rule, which covers gated DeltaNet, RWKV-7, Mamba-2 and decayed linear attention."""

import math
from typing import NamedTuple

import jax
from jaxtyping import Array, Float, Int

from jaxir.ops.backend import Backend
from jaxir.ops.fold import Result, States, fold
from jaxir.ops.packed import Index


class Terms(NamedTuple):
    """A row turns each head's matrix S into `diag(decay) S + erase (probe S) + key value`.

    It then recalls `query S`. All but `value` may have fewer heads, each for a run of neighbouring ones.
    `decay` may be one number for all keys, and `probe` and `erase` may both be None.
    """

    value: Float[Array, "*rows heads values"]
    decay: Float[Array, "*rows _ #keys"]
    probe: Float[Array, "*rows _ keys"] | None
    erase: Float[Array, "*rows _ keys"] | None
    key: Float[Array, "*rows _ keys"]
    query: Float[Array, "*rows _ keys"]


def delta_rule(
    states: States,
    layer: Index,
    sequence: Int[Array, " rows"],
    terms: Terms,
    backend: Backend,
    apart: bool = False,
) -> Result:
    """See `fold`. The heads may take any number of axes, since XLA would copy `states` to reshape it."""
    if not _fit(terms, len(sequence), math.prod(states.shape[2:-2]), *states.shape[-2:]):
        shapes = [term.shape for term in jax.tree.leaves(terms)]
        raise ValueError(f"terms of shapes {shapes} do not fit states of shape {states.shape}")
    return fold(backend.kernels.delta_rule, _update, states, layer, sequence, terms, (), backend, apart)


def _fit(terms: Terms, rows: int, heads: int, keys: int, values: int) -> bool:
    def serves(term: Array, *widths: int) -> bool:
        return term.ndim == 3 and len(term) == rows and heads % term.shape[1] == 0 and term.shape[2] in widths

    return (
        terms.value.shape == (rows, heads, values)
        and serves(terms.decay, 1, keys)
        and all(serves(term, keys) for term in jax.tree.leaves(terms[2:]))
        and (terms.probe is None) == (terms.erase is None)
    )


def _update(state: Array, *row: Array | None) -> tuple[Array, Array]:
    old = state.reshape(-1, *state.shape[-2:])
    t = Terms(*jax.tree.map(lambda term: term.repeat(len(old) // len(term), 0), row))
    new = t.decay[..., None] * old
    if t.probe is not None and t.erase is not None:
        new += t.erase[..., None] * (t.probe[..., None] * old).sum(1, keepdims=True)
    new += t.key[..., None] * t.value[:, None]
    return new.reshape(state.shape), (t.query[..., None] * new).sum(1)
