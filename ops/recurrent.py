"""Recurrences: the loop over rows, and one token's update for each built-in op."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxir.ops.backend import Backend

Tensors = dict[str, Float[Array, "..."]]
Row = Float[Array, " _"]
Update = Callable[..., tuple[Tensors, Row]]
"""(the state, a row of each input) -> (the next state, a row of output)."""


def recur(
    update: Update,
    states: Tensors,
    inputs: tuple[Float[Array, "groups span _"], ...],
    sequence: Int[Array, " groups"],
    live: Bool[Array, "groups span"],
    backend: Backend,
) -> tuple[Tensors, Float[Array, "groups span width"]]:
    """Fold each sequence's rows, in order, into its entry of `states`. Padding changes nothing.

    A sequence may have several groups, unless they are single rows.
    """
    width = jax.eval_shape(update, *jax.tree.map(lambda a: a[0], (states, *(x[0] for x in inputs))))[1].size

    def skip(state: Tensors, *_: Row) -> tuple[Tensors, Row]:
        return state, jnp.zeros(width, jnp.float32)

    def fold(state: Tensors, rows: tuple[Array, ...]) -> tuple[Tensors, Array]:
        return backend.scan(lambda s, row: jax.lax.cond(row[0], update, skip, s, *row[1:]), state, rows)

    def advance(states: Tensors, group: tuple[Array, ...]) -> tuple[Tensors, Array]:
        index, *rows = group
        state, out = fold(jax.tree.map(lambda a: a[index], states), tuple(rows))
        return jax.tree.map(lambda a, new: a.at[index].set(new), states, state), out

    if backend.batch_invariant or live.shape[1] > 1:
        return jax.lax.scan(advance, states, (sequence, live, *inputs))
    updated, out = jax.vmap(fold)(jax.tree.map(lambda a: a[sequence], states), (live, *inputs))
    return jax.tree.map(lambda a, new: a.at[sequence].set(new), states, updated), out


def linear_attention(
    floor: Float[Array, ""] | float, state: Tensors, q: Row, k: Row, v: Row
) -> tuple[Tensors, Row]:
    def feature(x: Row) -> Row:
        return jnp.where(x > 0, x + 1, jnp.exp(jnp.where(x > 0, 0, x)))

    shape = state["num"].shape
    num, den = state["num"].ravel() + feature(k) * v, state["den"].ravel() + feature(k)
    return {"num": num.reshape(shape), "den": den.reshape(shape)}, feature(q) * num / jnp.maximum(den, floor)


def ssm_scan(a: Row, b: Row, c: Row, d: Row, state: Tensors, u: Row) -> tuple[Tensors, Row]:
    s = (a.reshape(len(u), len(u)) * state["s"][None]).sum(1) + b * u
    return {"s": s}, c * s + d * u


def causal_convolution(weight: Row, bias: Row | None, state: Tensors, x: Row) -> tuple[Tensors, Row]:
    window = jnp.concatenate([state["x"], x[None]])
    y = (weight.reshape(len(x), -1).T * window).sum(0)
    return {"x": window[1:]}, y if bias is None else y + bias


def selective_scan(
    a: Row, d: Row | None, softplus: bool, state: Tensors, x: Row, dt: Row, b: Row, c: Row
) -> tuple[Tensors, Row]:
    delta = (jax.nn.softplus(dt) if softplus else dt)[:, None]
    s = state["s"] * jnp.exp(delta * a.reshape(len(x), -1)) + b[None] * (x[:, None] * delta)
    y = (s * c[None]).sum(1)
    return {"s": s}, y if d is None else y + d * x
