"""DETR: an encoder over a backbone's cells, and a decoder whose queries each find at most one object."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxir.convert.architectures.config import Config
from jaxir.errors import JaxirError
from jaxir.media.detection.resnet import ResNet, read_layout
from jaxir.media.encoder import (
    Attention,
    AttentionNames,
    Blocks,
    Encoder,
    FeedForward,
    FeedForwardNames,
    Rows,
    live_rows,
)
from jaxir.media.layers import LayerNorm, Linear
from jaxir.media.weights import Weights
from jaxir.ops.conv2d import Grid
from jaxir.ops.packed import Index

_NORM_EPS = 1e-5
_LONGEST_PERIOD = 10_000


class Detr(nnx.Module):
    def __init__(self, config: Config, weights: Weights) -> None:
        config.require("architectures", ["DetrForObjectDetection"])
        config.require("position_embedding_type", "sine")
        config.require("num_channels", 3)
        layout, blocks, body = read_layout(config), _blocks(config, "encoder"), weights.within("model.")
        self.width = width = blocks.width
        if width % 4:
            raise JaxirError(f"d_model in {config.path} must be a multiple of 4, not {width}")
        wrapped = any(".conv_encoder." in name for name in weights.tensors)
        self.backbone = ResNet(body.within(f"backbone.{'conv_encoder.' * wrapped}model."), layout)
        self.projection = Linear(body, "input_projection", self.backbone.outputs, width)
        own, _, feed_forward = _names(body)
        self.encoder = Encoder(body, "encoder.layers.{}.", own, feed_forward, blocks)
        self.decoder = Decoder(body, _blocks(config, "decoder"), int(config.count("num_queries", 100)))
        self.classes = (*weights.shape("class_labels_classifier.weight"), 0)[0] - 1
        if self.classes < 1:
            raise JaxirError(f"class_labels_classifier in {weights.path} has no classes")
        self.classifier = Linear(weights, "class_labels_classifier", width, self.classes + 1)
        self.locator = nnx.List(
            Linear(weights, f"bbox_predictor.layers.{n}", width, outputs)
            for n, outputs in enumerate((width, width, 4))
        )

    def __call__(self, pixels: Grid) -> tuple[Float[Array, "queries classes"], Float[Array, "queries 4"]]:
        """The probability of each class, and a box's centre, width and height as shares of the image's."""
        features = self.backbone(pixels)
        x, lengths = features.cells[None], features.size.prod()[None]
        live, marks = live_rows(x, lengths), _positions(features, self.width)[None]
        x = self.encoder(self.projection(x, 0, live), lengths, marks)
        found = boxes = self.decoder(x, lengths, marks)[0]
        *hidden, last = self.locator
        for layer in hidden:
            boxes = jax.nn.relu(layer(boxes))
        return jax.nn.softmax(self.classifier(found))[:, :-1], jax.nn.sigmoid(last(boxes))


class Decoder(nnx.Module):
    def __init__(self, weights: Weights, blocks: Blocks, queries: int) -> None:
        own, cross, feed_forward = _names(weights)
        layers = weights.layers("decoder.layers.{}.", blocks.layers)
        self.layers = blocks.layers
        self.queries = nnx.Param(
            jnp.asarray(weights.arrays("query_position_embeddings.weight", queries, blocks.width))
        )
        self.attention = Attention(layers, own, blocks)
        self.cross_attention = Attention(layers, cross, blocks)
        self.feed_forward = FeedForward(layers, feed_forward, blocks)
        self.norm = LayerNorm(weights, "decoder.layernorm", blocks.width, blocks.eps)

    def __call__(self, cells: Rows, lengths: Int[Array, " 1"], marks: Rows) -> Rows:
        memory, queries = self.cross_attention.remember(cells, lengths, self.layers, marks), self.queries[...]
        every = live_rows(queries, None)

        def block(layer: Index, x: Rows) -> Rows:
            x = self.attention(x, every, layer, queries)
            return self.feed_forward(self.cross_attention(x, every, layer, queries, memory), every, layer)

        return self.norm(jax.lax.fori_loop(0, self.layers, block, jnp.zeros_like(queries)))


def _blocks(config: Config, half: str) -> Blocks:
    return Blocks(
        layers=int(config.count(f"{half}_layers", 6)),
        width=int(config.count("d_model", 256)),
        heads=int(config.count(f"{half}_attention_heads", 8)),
        hidden=int(config.count(f"{half}_ffn_dim", 2048)),
        activation=config.text("activation_function", "relu"),
        eps=_NORM_EPS,
        norm_first=False,
    )


def _names(weights: Weights) -> tuple[AttentionNames, AttentionNames, FeedForwardNames]:
    """As published, or as the modules of transformers 5 have them."""
    output, mlp = ("o", "mlp.") if weights.has("encoder.layers.0.mlp.fc1.weight") else ("out", "")
    parts = ".q_proj", ".k_proj", ".v_proj", f".{output}_proj", "_layer_norm"
    own, cross = (
        AttentionNames._make(name + part for part in parts) for name in ("self_attn", "encoder_attn")
    )
    return own, cross, FeedForwardNames(f"{mlp}fc1", f"{mlp}fc2", "final_layer_norm")


def _positions(grid: Grid, width: int) -> Float[Array, "room width"]:
    """Sines and cosines of how far down each cell is, then of how far across, as shares of a turn."""
    places = jnp.stack(jnp.divmod(jnp.arange(len(grid.cells), dtype=jnp.int32), grid.size[1]), 1) + 1
    turns = places.astype(jnp.float32) / (grid.size.astype(jnp.float32)[None] + 1e-6)
    rates = 2 * np.pi / _LONGEST_PERIOD ** np.linspace(0, 1, width // 4, endpoint=False)
    angles = turns[:, :, None] * rates.astype(np.float32)[None, None]
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], 3).reshape(-1, width)
