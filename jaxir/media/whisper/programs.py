"""What is compiled: hearing a window, and writing all of its tokens in one loop. No shape ever varies."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxir.media.whisper.markers import Markers
from jaxir.media.whisper.network import Whisper
from jaxir.media.whisper.spectrogram import levelled, log_mel
from jaxir.ops.cache import Pool
from jaxir.ops.full_attention import Memory
from jaxir.ops.sampling import Sampler, sample

_OPENING_ROWS = 32

Logits = Float[Array, " vocab"]
Tokens = Int[Array, " ctx"]


class Heard(NamedTuple):
    memory: Memory
    language: Int[Array, ""]
    """The likeliest one's place among the markers'."""
    no_speech: Float[Array, ""]


class Written(NamedTuple):
    tokens: Tokens
    length: Int[Array, ""]
    """With the opening, and with the end token if it came."""
    logprob: Float[Array, ""]
    """The sum over the tokens that were drawn, or NaN if any logit was not finite."""


spectrogram = jax.jit(log_mel, static_argnames="bands")


@partial(jax.jit, static_argnames="markers")
def hear(
    model: Whisper,
    markers: Markers,
    levels: Float[Array, "frames bands"],
    peak: Float[Array, ""],
    live: Int[Array, ""],
) -> Heard:
    writer = model.writer
    memory = writer.remember(model.listener(levelled(levels, peak, live)))
    start = jnp.array([markers.start], jnp.int32)
    hidden, _ = writer(start, jnp.zeros_like(start), writer.empty_cache(1), memory)
    (logits,) = writer.head(hidden)
    language = logits[markers.start + 1 : markers.translate].argmax()
    return Heard(memory, language, jax.nn.softmax(logits)[markers.no_speech])


@partial(jax.jit, static_argnames="markers")
def write(
    model: Whisper,
    markers: Markers,
    memory: Memory,
    tokens: Tokens,
    opening: Int[Array, ""],
    temperature: Float[Array, ""],
    key: UInt32[Array, " 2"],
) -> Written:
    """Go on from the first `opening` tokens, until the end token or until there is no more room."""
    writer, timed = model.writer, tokens[opening - 1] != markers.no_timestamps
    sampler = Sampler.plain(key[None], temperature[None], _ruled_out(markers.never, writer.vocab)[None])

    def read(chunk: Int[Array, ""], cache: Pool) -> Pool:
        positions = chunk * _OPENING_ROWS + jnp.arange(_OPENING_ROWS, dtype=jnp.int32)
        return writer(tokens[positions], jnp.where(positions < opening - 1, positions, -1), cache, memory)[1]

    def step(carry: tuple[Written, Pool]) -> tuple[Written, Pool]:
        (tokens, length, logprob), cache = carry
        hidden, cache = writer(tokens[length - 1][None], (length - 1)[None], cache, memory)
        (logits,) = writer.head(hidden)
        logprob = jnp.where(jnp.isfinite(logits).all(), logprob, jnp.nan)
        logits += sampler.bias[0]
        logits += jnp.where(length == opening, _ruled_out(markers.never_first, writer.vocab), 0)
        allowed = _by_timestamps(logits, markers, tokens, opening, length) | ~timed
        logits = jnp.where(allowed, logits, -jnp.inf)
        (token,) = sample(logits[None], sampler, tokens[None], length[None])
        logprob += logits[token] - jax.nn.logsumexp(logits)
        return Written(tokens.at[length].set(token), length + 1, logprob), cache

    def goes_on(carry: tuple[Written, Pool]) -> Bool[Array, ""]:
        (tokens, length, _), _ = carry
        return (length < writer.ctx) & (tokens[length - 1] != markers.end)

    cache = jax.lax.fori_loop(0, -((1 - opening) // _OPENING_ROWS), read, writer.empty_cache(writer.ctx))
    return jax.lax.while_loop(goes_on, step, (Written(tokens, opening, jnp.float32(0)), cache))[0]


def _ruled_out(tokens: tuple[int, ...], vocab: int) -> Logits:
    return jnp.zeros(vocab, jnp.float32).at[np.array(tokens, np.int32)].set(-jnp.inf)


def _by_timestamps(
    logits: Logits, markers: Markers, tokens: Tokens, opening: Int[Array, ""], length: Int[Array, ""]
) -> Bool[Array, " vocab"]:
    """What may come next, if each segment is a time, some text, and a later time."""
    ids, zero = jnp.arange(len(logits), dtype=jnp.int32), markers.zero
    is_time, count = ids >= zero, length - opening
    after_time = tokens[length - 1] >= zero
    opened = after_time & ((count < 2) | (tokens[length - 2] >= zero))
    closed = after_time & ~opened
    earliest = tokens.max() + jnp.where(closed, 0, 1)  # no other token is above a time, and times only rise
    times = ~opened & (ids >= earliest) & ((count > 0) | (ids <= zero + markers.latest_start))
    others = (count > 0) & (ids != markers.no_timestamps) & ~(closed & (ids < markers.end))
    allowed = jnp.where(is_time, times, others)
    # The chance of a time is spread over many neighbours, so their sum stands against the best other token.
    logits = jnp.where(allowed, logits, -jnp.inf)
    return allowed & (is_time | (jax.nn.logsumexp(logits[zero:]) <= logits[:zero].max()))
