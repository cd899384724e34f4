"""Whole sequences with no cache: for training, and for looking inside."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxir.checks import shown
from jaxir.errors import JaxirError
from jaxir.trace.adapter import Adapter, with_adapter
from jaxir.trace.edits import Functions
from jaxir.trace.model import Model
from jaxir.trace.sites import matching, sites
from jaxir.trace.taps import tapped
from jaxir.trace.whole import Seen, run_head, run_trunk


def apply(
    model: Model,
    tokens: Int[ArrayLike, "batch rows"],
    lengths: Int[ArrayLike, " batch"] | None = None,
    adapter: Adapter | None = None,
    *,
    targets: Int[ArrayLike, "batch rows"] | None = None,
    capture: str | Iterable[str] | None = None,
    edit: Functions | None = None,
) -> Any:
    """The logits of whole sequences, as [batch, rows, vocab]. A gradient runs each layer again.

    An id out of range raises. Under `jit`, where nothing can, it makes its sequence's results NaN.

    Args:
        lengths: How many of each sequence's tokens count. The results for the rest mean nothing.
        adapter: From `init_adapter` or `load_adapter`.
        targets: Gives, in place of a row's logits, the log-probability that they give its target, as
            [batch, rows]. Logits then exist for few rows at a time. Padding and a negative target give 0.
        capture: Names of values, such as "block.3.x", or patterns such as "block.*.x". The result is then
            a pair, whose second part maps each name to its value.
        edit: For a name or pattern, a function from the value to what replaces it.
    """
    tokens, plan = _integers("tokens", tokens), model.plan
    if tokens.ndim != 2 or not tokens.size:
        raise JaxirError(f"tokens must have the shape [batch, rows], not {list(tokens.shape)}")
    batch, span = tokens.shape
    if span > plan.ctx:
        raise JaxirError(f"a sequence of {span:,} tokens is longer than the model's context of {plan.ctx:,}")
    lengths = _integers("lengths", np.full(batch, span) if lengths is None else lengths, (batch,))
    targets = None if targets is None else _integers("targets", targets, tokens.shape)
    _check_values(model, tokens, lengths, targets)

    if not isinstance(capture, Iterable | None):
        raise JaxirError(f"capture must be names of values, not {shown(capture)}")
    patterns = [capture] if isinstance(capture, str) else capture
    names = [] if patterns is None else list(matching(sites(plan), patterns))
    model = replace(with_adapter(model, adapter), backend=replace(model.backend, training=True))
    model = tapped(model, edit, jnp.zeros(batch, jnp.int32), rows=span, ctx=span, captures=names)
    result, seen = _apply(model, *jax.tree.map(lambda a: a.astype(np.int32), (tokens, lengths, targets)))
    return result if capture is None else (result, {name: seen[name] for name in names})


def _integers(name: str, given: Any, shape: tuple[int, ...] | None = None) -> Any:
    """On the host where the values are known, so that they can be checked under `jit` too."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(given))
    try:
        array = given if isinstance(given, jax.Array) else jnp.asarray(given) if traced else np.asarray(given)
    except (TypeError, ValueError):
        raise JaxirError(f"{name} must be an array of integers, with rows of one length") from None
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise JaxirError(f"{name} must be integers, not {array.dtype}")
    if shape and array.shape != shape:
        raise JaxirError(f"{name} must have the shape {list(shape)}, not {list(array.shape)}")
    return array


def _check_values(model: Model, tokens: Any, lengths: Any, targets: Any) -> None:
    def known(array: Any) -> bool:
        return isinstance(array, np.ndarray) or not (
            array is None or isinstance(array, jax.core.Tracer) or not array.is_fully_addressable
        )

    if not known(lengths):
        return
    lengths, span, vocab = np.asarray(lengths), tokens.shape[1], model.plan.vocab
    if ((lengths < 0) | (lengths > span)).any():
        raise JaxirError(f"lengths must be from 0 to the {span} rows given, not {shown(lengths.tolist())}")
    given = np.arange(span)[None] < lengths[:, None]
    for name, ids, least, end in (
        ("tokens", tokens, 0, vocab + model.plan.state_tokens),
        ("targets", targets, -np.inf, vocab),
    ):
        if known(ids) and (bad := given & ((np.asarray(ids) < least) | (np.asarray(ids) >= end))).any():
            row, column = np.argwhere(bad)[0]
            value = np.asarray(ids)[row, column]
            raise JaxirError(f"{name}[{row}, {column}] is {value}, but the model's ids are 0 to {end - 1:,}")


@partial(jax.jit, inline=True)
def _apply(
    model: Model,
    tokens: Int[Array, "batch rows"],
    lengths: Int[Array, " batch"],
    targets: Int[Array, "batch rows"] | None,
) -> tuple[Float[Array, "batch rows ..."], Seen]:
    plan, span = model.plan, tokens.shape[1]
    given = jnp.arange(span)[None] < lengths[:, None]
    bad = (tokens < 0) | (tokens >= plan.vocab + plan.state_tokens)
    hidden, seen = run_trunk(model, jnp.where(given & ~bad, tokens, 0), jnp.clip(lengths, 0, span))
    if targets is not None:
        targets = jnp.where(given, targets, -1)
        bad |= targets >= plan.vocab
    result, more = run_head(model, hidden, tokens.shape, targets)
    seen = {name: x.reshape(*tokens.shape, *x.shape[1:]) for name, x in (seen | more).items()}
    known = sites(plan) if seen else {}
    seen = {name: x if known[name].value else x.swapaxes(1, 2) for name, x in seen.items()}
    return jax.tree.map(partial(_spoil, (given & bad).any(1)), (result, seen))


def _spoil(failed: Bool[Array, " batch"], x: Float[Array, "batch ..."]) -> Float[Array, "batch ..."]:
    return jnp.where(failed.reshape(-1, *[1] * (x.ndim - 1)), jnp.nan, x)
