"""The generalised delta rule, which covers gated DeltaNet, RWKV-7 and linear attention with decay."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxir.ops import native
from jaxir.ops.mode import Mode, with_gradient_of
from jaxir.ops.packed import Index

States = Float[Array, "batch layers heads keys values"]
Recalled = Float[Array, "rows heads values"]


class Terms(NamedTuple):
    """A row turns each head's matrix S into `diag(decay) S + erase (probe S) + key value`.

    It then recalls `query S`.
    """

    decay: Float[Array, "*rows heads keys"]
    probe: Float[Array, "*rows heads keys"]
    erase: Float[Array, "*rows heads keys"]
    key: Float[Array, "*rows heads keys"]
    value: Float[Array, "*rows heads values"]
    query: Float[Array, "*rows heads keys"]


def delta_rule(
    states: States, layer: Index, terms: Terms, sequence: Int[Array, " rows"], mode: Mode, apart: bool = False
) -> tuple[States, Recalled]:
    """Fold each row, in order, into one layer of its sequence's state. A sequence of -1 is padding.

    The kernel updates `states` in place, so XLA first copies all layers if the old ones are needed too.
    `apart` is for a caller that drops one of the two results: each then comes from a call of its own.
    """
    heads, keys, values = states.shape[2:]
    shapes = [(len(sequence), heads, values if name == "value" else keys) for name in Terms._fields]
    if [term.shape for term in terms] != shapes:
        raise ValueError(
            f"terms of shapes {[term.shape for term in terms]} do not fit states of {states.shape}"
        )
    compute = with_gradient_of(_definition, partial(_kernel, apart=apart)) if mode.native else _definition
    return compute(states, jnp.int32(layer), terms, sequence)


def _definition(
    states: States, layer: Int[Array, ""], terms: Terms, sequence: Int[Array, " rows"]
) -> tuple[States, Recalled]:
    def fold(matrices: Array, row: tuple[Terms, Array]) -> tuple[Array, Array]:
        t, own = row
        old = matrices[own]
        held = (t.probe[..., None] * old).sum(1, keepdims=True)
        new = t.decay[..., None] * old + t.erase[..., None] * held + t.key[..., None] * t.value[:, None]
        recalled = (t.query[..., None] * new).sum(1)
        return matrices.at[own].set(jnp.where(own >= 0, new, old)), jnp.where(own >= 0, recalled, 0)

    matrices, recalled = jax.lax.scan(fold, states[:, layer], (terms, sequence))
    return states.at[:, layer].set(matrices), recalled


def _kernel(
    states: States, layer: Int[Array, ""], terms: Terms, sequence: Int[Array, " rows"], apart: bool
) -> tuple[States, Recalled]:
    out, after = (jax.ShapeDtypeStruct(each.shape, jnp.float32) for each in (terms.value, states))
    operands = states, layer, sequence.astype(jnp.int32), *terms
    recalled, updated = native.call("delta_rule", [out, after], {0: 1})(*operands)
    return updated, native.call("delta_rule", [out])(*operands)[0] if apart else recalled
