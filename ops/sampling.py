"""From logits to tokens, on the device.

A draw depends only on its key, position and logits. XLA may sum floats in an order that changes with
the batch, so every sum here is of integers. The vocabulary is never sorted.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from jaxir.ops.backend import XLA, Backend

MAX_ALTERNATIVES = 20
_SHORTLIST = 128
_HISTORY_BLOCK = 256

Logits = Float[Array, "batch vocab"]


class Sampler(NamedTuple):
    """Each row's settings. They are data, so changing them compiles nothing."""

    key: UInt32[Array, "batch 2"]
    temperature: Float[Array, " batch"]
    top_k: Int[Array, " batch"]
    top_p: Float[Array, " batch"]
    min_p: Float[Array, " batch"]
    repeat_penalty: Float[Array, " batch"]
    repeat_window: Int[Array, " batch"]
    presence_penalty: Float[Array, " batch"]
    frequency_penalty: Float[Array, " batch"]
    prompt_length: Int[Array, " batch"]
    """Presence and frequency count only the tokens from this position on."""
    bias: Logits
    """Minus infinity for a token that may not be drawn."""

    @staticmethod
    def plain(key: UInt32[Array, "batch 2"], temperature: Float[Array, " batch"], bias: Logits) -> "Sampler":
        """With no filters and no penalties."""
        none, zero = jnp.zeros(len(key), jnp.int32), jnp.zeros_like(temperature)
        return Sampler(key, temperature, none, zero + 1, zero, zero + 1, none, zero, zero, none, bias)


class Logprobs(NamedTuple):
    chosen: Float[Array, "*batch"]
    top_ids: Int[Array, "*batch alternatives"]
    top: Float[Array, "*batch alternatives"]


def sample(
    logits: Logits,
    sampler: Sampler,
    history: Int[Array, "slots ctx"],
    length: Int[Array, " batch"],
    amend: Callable[[Logits], Logits] | None = None,
    backend: Backend = XLA,
    slots: Int[Array, " batch"] | None = None,
) -> Int[Array, " batch"]:
    """The token for position `length` of each row, given those before it in `history`, or its `slots`.

    Penalties and bias come first, then temperature, top-k, top-p and min-p. Temperature 0 is greedy.
    `amend` may change the log-odds that result, before the draw, which is the best after adding noise.
    """
    logits, drawing = adjust(logits, sampler, history, length, backend, slots), sampler.temperature > 0

    def perturb() -> Logits:
        odds = temper(logits, sampler, backend)
        odds = amend(odds) if amend else odds
        return jnp.where(drawing[:, None], odds + noise(sampler, length, odds.shape[1]), logits)

    return best(backend.unless_idle(drawing.any(), perturb, lambda: logits))


def adjust(
    logits: Logits,
    sampler: Sampler,
    history: Int[Array, "slots ctx"],
    length: Int[Array, " batch"],
    backend: Backend,
    slots: Int[Array, " batch"] | None = None,
) -> Logits:
    """Penalties, then bias."""
    penalised = (
        (sampler.repeat_penalty != 1) | (sampler.presence_penalty != 0) | (sampler.frequency_penalty != 0)
    )
    logits = backend.unless_idle(
        penalised.any(), lambda: _penalise(logits, sampler, history, length, backend, slots), lambda: logits
    )
    return logits + sampler.bias


def noise(sampler: Sampler, position: Int[Array, " batch"], vocab: int) -> Logits:
    """Gumbel noise. Add it to log-odds, and the tokens in order are draws without replacement."""

    def row(key: UInt32[Array, "2"], position: Int[Array, ""]) -> Float[Array, " vocab"]:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        return jax.random.gumbel(key, (vocab,), jnp.float32)

    return jax.vmap(row)(sampler.key, position)


def best(scores: Logits) -> Int[Array, " batch"]:
    # XLA vectorises these two reductions on a CPU, and not `argmax`. Scores that are NaN give token 0.
    ids = jnp.arange(vocab := scores.shape[1], dtype=jnp.int32)[None]
    return jnp.where(scores == scores.max(1, keepdims=True), ids, vocab).min(1) % vocab


def logprobs(
    logits: Logits,
    tokens: Int[Array, " batch"],
    backend: Backend = XLA,
    wanted: Bool[Array, ""] | bool = True,
) -> Logprobs:
    """The log-probabilities of the tokens and of the likeliest alternatives. Unless `wanted`, any will do."""
    count = min(MAX_ALTERNATIVES, logits.shape[1])
    if kernel := backend.kernels.top_ids:
        top_ids = kernel(logits, jnp.bool_(wanted), count=count, backend=backend)
    else:
        _, top_ids = jax.lax.top_k(logits, count)
    scores = log_softmax(logits)
    return Logprobs(
        jnp.take_along_axis(scores, tokens[:, None], 1)[:, 0],
        top_ids,
        jnp.take_along_axis(scores, top_ids, 1),
    )


def log_softmax(logits: Logits) -> Logits:
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - jnp.log(_sum(jnp.exp(shifted)))


def _penalise(
    logits: Logits,
    sampler: Sampler,
    history: Int[Array, "slots ctx"],
    length: Int[Array, " batch"],
    backend: Backend,
    slots: Int[Array, " batch"] | None,
) -> Logits:
    """Where the back end may loop, the cost follows the length and not the context."""
    row, size = jnp.arange(len(logits))[:, None], _HISTORY_BLOCK if backend.branches else history.shape[1]

    def count_from(start: Int[Array, " batch"]) -> Logits:
        def add(block: Int[Array, ""] | int, counts: Logits) -> Logits:
            position = block * size + jnp.arange(size)[None]
            ids = history.at[row if slots is None else slots[:, None], position].get(mode="clip")
            counted = (position >= start[:, None]) & (position < length[:, None])
            return counts.at[row, jnp.where(counted, ids, logits.shape[1])].add(1, mode="drop")

        zeros = jnp.zeros(logits.shape, jnp.float32)
        if not backend.branches:
            return add(0, zeros)
        return jax.lax.fori_loop(jnp.maximum(start.min(), 0) // size, -(-length.max() // size), add, zeros)

    penalty = sampler.repeat_penalty[:, None]
    repeated = count_from(length - sampler.repeat_window) > 0
    logits = jnp.where(repeated, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)
    counts = count_from(sampler.prompt_length)
    cost = counts * sampler.frequency_penalty[:, None] + sampler.presence_penalty[:, None]
    return jnp.where(counts > 0, logits - cost, logits)


def temper(logits: Logits, sampler: Sampler, backend: Backend) -> Logits:
    """Log-odds after temperature and the filters, with 0 for the best."""
    vocab = logits.shape[1]
    drawing = sampler.temperature > 0
    scaled = (logits - logits.max(1, keepdims=True)) / jnp.where(drawing, sampler.temperature, 1)[:, None]

    def top_k() -> Logits:
        return _keep_top(scaled, None, sampler.top_k, by_k, backend)

    def top_p() -> Logits:
        odds = jnp.exp(scaled)
        shares = jnp.rint(odds / _sum(odds) * 2.0**30).astype(jnp.int32)
        needed = jnp.ceil(sampler.top_p * shares.sum(1).astype(jnp.float32)).astype(jnp.int32)
        return _keep_top(scaled, shares, jnp.maximum(needed, 1), by_p, backend)

    by_k = drawing & (sampler.top_k > 0) & (sampler.top_k < vocab)
    scaled = backend.unless_idle(by_k.any(), top_k, lambda: scaled)
    by_p = drawing & (sampler.top_p < 1)
    scaled = backend.unless_idle(by_p.any(), top_p, lambda: scaled)
    return jnp.where(scaled >= jnp.log(sampler.min_p)[:, None], scaled, -jnp.inf)


def _keep_top(
    scaled: Logits,
    weights: Int[Array, "batch vocab"] | None,
    needed: Int[Array, " batch"],
    rows: Bool[Array, " batch"],
    backend: Backend,
) -> Logits:
    """In `rows`, keep the fewest best tokens whose weights, or number, reach `needed`, and any that tie."""
    last = cut(scaled, weights, needed, rows, backend)
    return jnp.where(rows[:, None] & (_rank(scaled) > last), -jnp.inf, scaled)


def _rank(scaled: Float[Array, "batch n"]) -> Int[Array, "batch n"]:
    """No score is positive, so the bits of its magnitude order the tokens from best to worst."""
    return jnp.abs(scaled).view(jnp.int32)


def cut(
    scaled: Logits,
    weights: Int[Array, "batch vocab"] | None,
    needed: Int[Array, " batch"],
    rows: Bool[Array, " batch"],
    backend: Backend,
) -> Int[Array, "batch 1"]:
    """For each of `rows`, the rank of the last token to keep."""
    if kernel := backend.kernels.cut:
        return kernel(jax.lax.stop_gradient(scaled), weights, needed, rows, backend=backend)
    rank, weights = _rank(scaled), jnp.ones(scaled.shape, jnp.int32) if weights is None else weights

    def refine(step: Int[Array, ""], cut: Shaped[Array, "batch 1"]) -> Shaped[Array, "batch 1"]:
        trial = cut | (1 << 30 >> step.astype(jnp.int32))
        return jnp.where(
            jnp.where(rank < trial, weights, 0).sum(1, keepdims=True) < needed[:, None], trial, cut
        )

    # The cut nearly always falls among the best few, which are much quicker to find.
    best, ids = jax.lax.top_k(scaled, min(_SHORTLIST, scaled.shape[1]))
    enough = jnp.cumsum(jnp.take_along_axis(weights, ids, 1), 1) >= needed[:, None]
    return jax.lax.cond(
        (enough[:, -1] | ~rows).all(),
        lambda: _rank(jnp.where(enough, best, -jnp.inf).max(1, keepdims=True)),
        lambda: jax.lax.fori_loop(0, 31, refine, jnp.zeros((len(scaled), 1), jnp.int32)),
    )


def _sum(odds: Logits) -> Float[Array, "batch 1"]:
    """The sum of numbers in [0, 1], to 44 bits each, the same in any order."""
    total = jnp.zeros((len(odds), 1), jnp.float32)
    for limb in range(1, 5):
        digits = jnp.floor(odds * 2.0**11)
        odds = odds * 2.0**11 - digits
        total += digits.astype(jnp.int32).sum(1, keepdims=True).astype(jnp.float32) * 2.0 ** (-11 * limb)
    return total
