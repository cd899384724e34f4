"""From one row of logits to its token, under a request's settings and grammar."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxir.ops import grammar as grammars
from jaxir.ops.backend import Backend
from jaxir.ops.grammar import Tables
from jaxir.ops.sampling import Logits, Sampler, sample
from jaxir.trace.state import State

NO_TOKEN, NO_LEGAL_TOKEN, NON_FINITE_LOGITS = -1, -2, -3

Tokens = Int[Array, " batch"]


class Sampling(NamedTuple):
    """What chooses each sequence's tokens. A batch with no grammar runs a program with no masks."""

    settings: Sampler
    """Its `bias` is a table, which stays on the device, and which most sequences share one row of."""
    bias_rows: Int[Array, " batch"]
    tables: Tables | None

    @property
    def vocab(self) -> int:
        return self.settings.bias.shape[1]

    def sampler(self, grammar: Int[Array, "batch grammar_state"], backend: Backend) -> Sampler:
        bias = self.settings.bias[self.bias_rows]
        if self.tables is not None:
            bias = jnp.where(grammars.mask(self.tables, grammar, backend), bias, -jnp.inf)
        return self.settings._replace(bias=bias)

    def draw(
        self,
        logits: Logits,
        state: State,
        position: Int[Array, " batch"],
        backend: Backend,
        forced: Tokens | None = None,
        amend: Callable[[Logits], Logits] | None = None,
    ) -> tuple[Tokens, State]:
        """The token for each position that is not negative, which the grammar then moves past."""
        sampler = self.sampler(state.grammar, backend)
        tokens = sample(logits, sampler, state.tokens, position, amend, backend, state.slots)
        legal = jnp.take_along_axis(sampler.bias, tokens[:, None], 1)[:, 0] > -jnp.inf
        tokens = jnp.where(legal, tokens, NO_LEGAL_TOKEN)
        tokens = tokens if forced is None else jnp.where(forced >= 0, forced, tokens)
        tokens = jnp.where(jnp.isfinite(logits).all(1), tokens, NON_FINITE_LOGITS)
        tokens = jnp.where(position >= 0, tokens, NO_TOKEN)
        if self.tables is None:
            return tokens, state
        return tokens, replace(state, grammar=grammars.advance(self.tables, state.grammar, tokens, backend))
