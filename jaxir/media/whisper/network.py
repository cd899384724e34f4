"""Whisper: an encoder over a window of the spectrogram, and a decoder that attends to it."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from gguf import GGMLQuantizationType as Storage
from jaxtyping import Array, Float, Int

from jaxir.convert.architectures.config import Config
from jaxir.media.encoder import (
    Attention,
    AttentionNames,
    Blocks,
    Encoder,
    FeedForward,
    FeedForwardNames,
    Live,
    Rows,
)
from jaxir.media.layers import ACTIVATIONS, LayerNorm, Linear
from jaxir.media.weights import Weights
from jaxir.ops.attention import Cells, attention
from jaxir.ops.cache import PAGE, Pool
from jaxir.ops.full_attention import Memory
from jaxir.ops.packed import Index

STRIDE = 2
"""The spectrogram's frames for each of the encoder's rows, and for each tick of a timestamp."""

_OWN, _CROSS = (
    AttentionNames._make(
        name + part for part in (".q_proj", ".k_proj", ".v_proj", ".out_proj", "_layer_norm")
    )
    for name in ("self_attn", "encoder_attn")
)
_FEED_FORWARD = FeedForwardNames("fc1", "fc2", "final_layer_norm")
_TAPS = 3


class Whisper(nnx.Module):
    def __init__(self, config: Config, weights: Weights, kv_format: str) -> None:
        config.require("tie_word_embeddings", True)
        config.require("scale_embedding", False)
        self.listener = Listener(config, weights.within("model.encoder."))
        if kv_format == "f16" and weights.storage is None:
            # A step's time is that of reading the matrices, and the published ones were trained in f16.
            weights = replace(weights, storage=Storage.F16)
        self.writer = Writer(config, weights.within("model.decoder."), kv_format)
        weights.refuse_unread(("proj_out.",) if config.flag("tie_word_embeddings", True) else ())


class Listener(nnx.Module):
    def __init__(self, config: Config, weights: Weights) -> None:
        blocks, rows = _blocks(config, "encoder"), int(config.count("max_source_positions", 1500))
        self.bands, self.frames = int(config.count("num_mel_bins", 80)), rows * STRIDE
        self.first = Linear(weights, "conv1", self.bands * _TAPS, blocks.width)
        self.second = Linear(weights, "conv2", blocks.width * _TAPS, blocks.width)
        self.positions = nnx.Param(jnp.asarray(weights.arrays("embed_positions.weight", rows, blocks.width)))
        self.encoder = Encoder(weights, "layers.{}.", _OWN, _FEED_FORWARD, blocks)
        self.norm = LayerNorm(weights, "layer_norm", blocks.width, blocks.eps)

    def __call__(self, x: Float[Array, "frames bands"]) -> Rows:
        for product, stride in ((self.first, 1), (self.second, STRIDE)):
            padded = jnp.pad(x, ((1, 1), (0, 0)))
            taps = jnp.stack([padded[tap : tap + len(x) : stride] for tap in range(_TAPS)], 2)
            x = ACTIVATIONS["gelu"](product(taps.reshape(len(taps), -1)))
        return self.norm(self.encoder(x[None] + self.positions[...]))


class Writer(nnx.Module):
    def __init__(self, config: Config, weights: Weights, kv_format: str) -> None:
        self.blocks = blocks = _blocks(config, "decoder")
        self.vocab, self.ctx = int(config.count("vocab_size")), int(config.count("max_target_positions", 448))
        self.kv_format = kv_format
        self.head = Linear(weights, "embed_tokens", blocks.width, self.vocab)
        self.positions = nnx.Param(
            jnp.asarray(weights.array("embed_positions.weight", self.ctx, blocks.width))
        )
        layers = weights.layers("layers.{}.", blocks.layers)
        self.attention = Attention(layers, _OWN, blocks)
        self.cross_attention = Attention(layers, _CROSS, blocks)
        self.feed_forward = FeedForward(layers, _FEED_FORWARD, blocks)
        self.norm = LayerNorm(weights, "layer_norm", blocks.width, blocks.eps)

    def remember(self, heard: Rows) -> Memory:
        return self.cross_attention.remember(heard, None, self.blocks.layers, format=self.kv_format)

    def empty_cache(self, tokens: int) -> Pool:
        blocks, dim = self.blocks, self.blocks.width // self.blocks.heads
        return Pool.empty(blocks.layers, blocks.heads, dim, dim, -(-tokens // PAGE), self.kv_format)

    def __call__(
        self, tokens: Int[Array, " rows"], positions: Int[Array, " rows"], cache: Pool, memory: Memory
    ) -> tuple[Float[Array, "rows width"], Pool]:
        """Gives what `head` turns into logits. A negative position marks padding."""
        live = positions[None] >= 0

        def block(layer: Index, carry: tuple[Rows, Pool]) -> tuple[Rows, Pool]:
            x, cache = self._look_back(*carry, positions, live, layer)
            return self.feed_forward(self.cross_attention(x, live, layer, memory=memory), live, layer), cache

        x = self.head.matrix.get_value().rows(0, tokens) + self.positions[...][positions]
        x, cache = jax.lax.fori_loop(0, self.blocks.layers, block, (x[None], cache))
        return self.norm(x[0]), cache

    def _look_back(
        self, x: Rows, cache: Pool, positions: Int[Array, " rows"], live: Live, layer: Index
    ) -> tuple[Rows, Pool]:
        own = self.attention
        normed = own.residual.norm(x, layer)
        (q,), ((k,), (v,)) = (
            own.split(own.query(normed, layer, live)),
            own.keys_and_values(normed, live, layer),
        )
        table = jnp.arange(cache.keys.shape[1], dtype=jnp.int32)[None]
        cells = Cells.causal(jnp.zeros(1, jnp.int32), positions[None])
        seen, cache = attention(
            q, k, v, cache, layer, table, cells, q.shape[2] ** -0.5, None, None, own.backend
        )
        return x + own.output(seen.reshape(x.shape), layer, live), cache


def _blocks(config: Config, half: str) -> Blocks:
    return Blocks(
        layers=int(config.count(f"{half}_layers")),
        width=int(config.count("d_model")),
        heads=int(config.count(f"{half}_attention_heads")),
        hidden=int(config.count(f"{half}_ffn_dim")),
        activation=config.text("activation_function", "gelu"),
        eps=1e-5,
        norm_first=True,
    )
