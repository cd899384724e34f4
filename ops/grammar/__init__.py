"""Token masks from a pushdown automaton that is data. Each row of a batch has its own."""

from jaxir.ops.grammar.layout import STATE_SIZE
from jaxir.ops.grammar.masks import mask
from jaxir.ops.grammar.walk import Tables, Tokens, advance, initial_state, is_complete

__all__ = ["STATE_SIZE", "Tables", "Tokens", "advance", "initial_state", "is_complete", "mask"]
