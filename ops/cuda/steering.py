"""Launches the kernels that choose a token: the grammar's, and the sampler's searches."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxir.ops.cuda.launch import WARP, Out, launch, replicated, template
from jaxir.ops.grammar import Tables
from jaxir.ops.grammar.masks import Mask
from jaxir.ops.grammar.walk import State
from jaxir.ops.sampling import Logits

_MASK_THREADS, _SEARCH_THREADS = 256, 1024


@replicated
def mask(tables: Tables, state: State) -> Mask:
    rows, vocab = len(state), len(tables.tokens.kinds)
    out, grid = Out((rows, vocab), jnp.bool_), (-(-vocab // _MASK_THREADS), rows)
    kernel = template("Mask", _MASK_THREADS)
    launch("grammar", kernel, grid, _MASK_THREADS, tables=_tables(tables), states=state, allowed=out)
    return out.value


@replicated
def advance(tables: Tables, state: State, tokens: Int[Array, " batch"]) -> State:
    rows, out = len(state), Out(state.shape, jnp.int32)
    members = {"tables": _tables(tables), "states": state, "tokens": tokens.astype(jnp.int32), "rows": rows}
    launch("grammar", template("Advance", WARP), (-(-rows // WARP),), WARP, **members, out=out)
    return out.value


def _tables(tables: Tables) -> list[Any]:
    return [[leaf, leaf.size] for leaf in map(jnp.asarray, jax.tree.leaves(tables))]


@replicated
def cut(
    scaled: Logits,
    weights: Int[Array, "batch vocab"] | None,
    needed: Int[Array, " batch"],
    rows: Bool[Array, " batch"],
) -> Int[Array, "batch 1"]:
    (batch, vocab), out = scaled.shape, Out((len(scaled), 1), jnp.int32)
    members = {"scaled": scaled, "weights": weights, "needed": needed, "wanted": rows, "vocab": vocab}
    launch("sampling", template("Cut", _SEARCH_THREADS), (batch,), _SEARCH_THREADS, **members, out=out)
    return out.value


@replicated
def top_ids(logits: Logits, wanted: Bool[Array, ""], count: int) -> Int[Array, "batch count"]:
    (batch, vocab), out = logits.shape, Out((len(logits), count), jnp.int32)
    members = {"logits": logits, "wanted": wanted, "vocab": vocab, "count": count}
    launch("sampling", template("TopIds", _SEARCH_THREADS), (batch,), _SEARCH_THREADS, **members, out=out)
    return out.value
