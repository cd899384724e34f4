"""Weighted mixtures, one row at a time: of experts, and of a token's own earlier layers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class Routing(NamedTuple):
    top_k: int
    sigmoid: bool
    renormalise: bool
    groups: int = 1
    kept_groups: int = 1


def choose_experts(
    logits: Float[Array, " experts"], bias: Float[Array, " experts"] | None, routing: Routing
) -> tuple[Int[Array, " top_k"], Float[Array, " top_k"]]:
    """The experts for one row and their gates. `bias` sways the choice alone. Ties go to the lower index."""
    scores = jax.nn.sigmoid(logits) if routing.sigmoid else jax.nn.softmax(logits)
    merit = scores if bias is None else scores + bias
    sound = (jnp.isfinite(logits) & ~jnp.isnan(merit)).all()  # or the fault could pass as an unchosen expert
    if routing.kept_groups < routing.groups:
        grouped = merit.reshape(routing.groups, -1)
        _, kept = jax.lax.top_k(
            jax.lax.top_k(grouped, min(2, grouped.shape[1]))[0].sum(1), routing.kept_groups
        )
        is_kept = (jnp.arange(routing.groups)[:, None] == kept[None]).any(1, keepdims=True)
        merit = jnp.where(is_kept, grouped, -jnp.inf).ravel()
    _, experts = jax.lax.top_k(merit, routing.top_k)
    gates = jnp.where(sound, scores[experts], jnp.nan)
    return experts, gates / gates.sum() if routing.renormalise else gates


def attend_over_depth(
    sources: Float[Array, "sources width"],
    present: Bool[Array, " sources"],
    query: Float[Array, " width"],
    eps: Float[Array, ""] | float,
) -> Float[Array, " width"]:
    """Attention residuals: the sources, weighted by how well each matches the query once normalised."""
    scores = (sources * query[None]).sum(1) / jnp.sqrt(jnp.square(sources).mean(1) + eps)
    return (jax.nn.softmax(jnp.where(present, scores, -jnp.inf))[:, None] * sources).sum(0)
