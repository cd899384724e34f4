"""The log-probabilities of given tokens, with the bits that scoring gives, and with a gradient."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxir.ops.backend import Backend, with_gradient_of
from jaxir.ops.sampling import Logits, log_softmax


def log_probabilities(logits: Logits, ids: Int[Array, " batch"], backend: Backend) -> Float[Array, " batch"]:
    """0 for a negative id."""
    compute = with_gradient_of(_definition, _in_any_order if backend.batch_invariant else None, keep=True)
    return jnp.where(ids >= 0, compute(logits, jnp.clip(ids, 0, logits.shape[1] - 1)), 0)


def _definition(logits: Logits, ids: Int[Array, " batch"]) -> Float[Array, " batch"]:
    chosen = ids[:, None] == jnp.arange(logits.shape[1])[None]
    return jnp.where(chosen, logits, 0).sum(1) - jax.nn.logsumexp(logits, 1)


def _in_any_order(logits: Logits, ids: Int[Array, " batch"]) -> Float[Array, " batch"]:
    """`log_softmax` makes several passes, so it takes one row at a time, which stays in the cache."""
    return jax.lax.map(lambda row: log_softmax(row[0][None])[0, row[1]], (logits, ids))
