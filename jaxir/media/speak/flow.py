"""The flow from frames as the text predicts them to frames as the decoder reads them."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxir.errors import JaxirError
from jaxir.media.layers import Linear
from jaxir.media.speak.convolution import Convolution, Live, Rows, Steps, backwards, numbered, sizes, step_of
from jaxir.media.weights import Weights
from jaxir.ops.packed import Index


class Flow(nnx.Module):
    """In each coupling, a WaveNet reads half of the channels, and shifts the others."""

    def __init__(self, weights: Weights, steps: Steps, channels: int) -> None:
        if channels % 2:
            raise JaxirError(f"the flow in {weights.path} cannot halve {channels} channels")
        weights = backwards(weights, "flow.flows.{}.", numbered(weights, "flow.flows.{}.pre.weight", 0, 2))
        self.couplings, self.width = len(weights.prefixes), (width := sizes(weights, "pre.weight", 3)[0])
        self.before = Linear(weights, "pre", channels // 2, width)
        self.gates, self.mixes = nnx.List[Convolution](), nnx.List[Linear]()
        for number in (numbers := numbered(weights, "enc.in_layers.{}.weight")):
            name, outputs = f"enc.in_layers.{number}", width if number == numbers[-1] else 2 * width
            self.gates.append(Convolution(weights, name, width, 2 * width, step_of(weights, steps, name)))
            self.mixes.append(Linear(weights, f"enc.res_skip_layers.{number}", width, outputs))
        self.after = Linear(weights, "post", width, channels // 2)
        self.margin = self.couplings * sum(gate.span // 2 for gate in self.gates)

    def __call__(self, z: Rows, live: Live) -> Rows:
        """Without the `margin` rows at each end, which depend on rows that are not there."""

        def undo(layer: Index, z: Rows) -> Rows:
            kept, shifted = jnp.split(z[:, ::-1], 2, 1)
            x = self.before(kept, layer, live)
            skipped = jnp.zeros_like(x)
            for gate, mix in zip(self.gates, self.mixes, strict=True):
                signal, opening = jnp.split(gate(x, live, layer), 2, 1)
                y = mix(jnp.tanh(signal) * jax.nn.sigmoid(opening), layer, live)
                x, skipped = x + y[:, : self.width], skipped + y[:, -self.width :]
            return jnp.concatenate([kept, shifted - self.after(skipped, layer, live)], 1)

        return jax.lax.fori_loop(0, self.couplings, undo, z)[self.margin : len(z) - self.margin]
