"""From phonemes to the distribution of the frames that each one stands for."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxir.errors import JaxirError
from jaxir.media.encoder import Blocks, Residual
from jaxir.media.layers import Linear
from jaxir.media.speak.convolution import Convolution, Live, Rows, numbered, sizes
from jaxir.media.weights import Weights
from jaxir.ops.packed import Index

EPS = 1e-5


class RelativeAttention(nnx.Module):
    """Keys and values gain a vector for their distance from the query, if that is within `reach`."""

    def __init__(self, weights: Weights, width: int) -> None:
        _, distances, dim = sizes(weights, "emb_rel_k", 3)
        if width % dim or distances % 2 == 0:
            raise JaxirError(f"emb_rel_k in {weights.path} does not fit attention of width {width}")
        self.backend, self.heads, self.reach = weights.backend, width // dim, distances // 2
        self.query, self.key, self.value, self.output = (
            Linear(weights, f"conv_{name}", width, width) for name in "qkvo"
        )
        self.near_keys, self.near_values = (
            nnx.Param(jax.device_put(weights.arrays(f"emb_rel_{name}", 1, distances, dim)[:, 0]))
            for name in "kv"
        )

    def __call__(self, x: Rows, live: Live, layer: Index) -> Rows:
        q, k, v = (
            each(x, layer, live).reshape(len(x), self.heads, -1).swapaxes(0, 1)
            for each in (self.query, self.key, self.value)
        )
        einsum, q = self.backend.einsum, q * q.shape[2] ** -0.5
        near = einsum("hid,rd->hir", q, self.near_keys[...][layer])
        scores = einsum("hid,hjd->hij", q, k) + self._from_band(near)
        odds = jax.nn.softmax(jnp.where(live[None, None], scores, -jnp.inf))
        seen = einsum("hij,hjd->hid", odds, v)
        seen += einsum("hir,rd->hid", self._band(odds), self.near_values[...][layer])
        return self.output(seen.swapaxes(0, 1).reshape(x.shape), layer, live)

    def _from_band(self, band: Float[Array, "heads rows near"]) -> Float[Array, "heads rows rows"]:
        """Read with rows that are one shorter, each row starts one further to the right."""
        heads, rows, _ = band.shape
        flat = jnp.pad(band, ((0, 0), (0, 0), (0, rows))).reshape(heads, -1)
        return flat[:, :-rows].reshape(heads, rows, -1)[:, :, self.reach : self.reach + rows]

    def _band(self, square: Float[Array, "heads rows rows"]) -> Float[Array, "heads rows near"]:
        rows = jnp.arange(square.shape[1])[:, None]
        columns = rows + jnp.arange(-self.reach, self.reach + 1)[None]
        return square.at[:, rows, columns].get(mode="fill", fill_value=0, wrap_negative_indices=False)


class TextEncoder(nnx.Module):
    def __init__(self, weights: Weights) -> None:
        self.symbols, self.width = sizes(weights, "emb.weight", 2)
        self.channels = sizes(weights, "proj.weight", 3)[0] // 2
        self.layers = len(numbered(weights, "encoder.attn_layers.{}.conv_q.weight"))
        attention, feed_forward, first_norm, second_norm = (
            weights.layers(f"encoder.{name}.{{}}", self.layers)
            for name in ("attn_layers", "ffn_layers", "norm_layers_1", "norm_layers_2")
        )
        self.embedding = nnx.Param(jax.device_put(weights.array("emb.weight", self.symbols, self.width)))
        self.attention = RelativeAttention(attention.within("."), self.width)
        self.up = Convolution(feed_forward, ".conv_1", self.width)
        self.down = Convolution(feed_forward, ".conv_2", self.up.outputs, outputs=self.width)
        blocks = Blocks(self.layers, self.width, self.attention.heads, self.up.outputs, "relu", EPS, False)
        self.first, self.second = Residual(first_norm, "", blocks), Residual(second_norm, "", blocks)
        self.prior = Linear(weights, "proj", self.width, 2 * self.channels)

    def __call__(self, ids: Int[Array, " rows"], live: Live) -> tuple[Rows, Rows, Rows]:
        """Each phoneme's features, and the mean and the standard deviation of its frames."""

        def block(layer: Index, x: Rows) -> Rows:
            x = self.first(x, layer, lambda x: self.attention(x, live, layer))
            return self.second(x, layer, lambda x: self.down(nnx.relu(self.up(x, live, layer)), live, layer))

        x = jax.lax.fori_loop(0, self.layers, block, self.embedding[...][ids] * self.width**0.5)
        mean, log_deviation = jnp.split(self.prior(x, 0, live), 2, 1)
        return x, mean, jnp.exp(log_deviation)
