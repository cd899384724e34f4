"""The functional core as a Flax NNX module."""

from typing import Any

from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from jaxir.engine.decode import decode
from jaxir.trace.forward import forward, init_state
from jaxir.trace.model import Model

__all__ = ["LanguageModel"]


class LanguageModel(nnx.Module):
    """A model as an `nnx.Param`, and the state of a batch of sequences as an `nnx.Cache`."""

    def __init__(self, model: Model, batch: int = 1, ctx: int | None = None) -> None:
        self.model = nnx.Param(model)
        self.state = nnx.Cache(init_state(model, batch, ctx))

    def __call__(
        self, tokens: Int[ArrayLike, "batch rows"], **keywords: Any
    ) -> Float[Array, "batch n vocab"]:
        """As `jaxir.forward`."""
        logits, state = forward(self.model.get_value(), self.state.get_raw_value(), tokens, **keywords)
        self.state.set_raw_value(state)  # not a copy, which would lack what a gradient needs
        return logits

    def decode(
        self, last_tokens: Int[ArrayLike, "..."], key: ArrayLike, steps: int = 64, **sampling: Any
    ) -> Any:
        """As `jaxir.decode`: the tokens or, with `logprobs`, those and their log-probabilities."""
        *drawn, state = decode(
            self.model.get_value(), self.state.get_raw_value(), last_tokens, key, steps, **sampling
        )
        self.state.set_raw_value(state)
        return tuple(drawn) if len(drawn) > 1 else drawn[0]
