"""The loss of some examples, and one step of the optimiser on it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from jaxir.extras import from_extra
from jaxir.trace.adapter import Adapter
from jaxir.trace.apply import apply
from jaxir.trace.model import Model
from jaxir.train.examples import Example

_SHORTEST = 64
_TOKENS_AT_ONCE = 4096  # on an accelerator; a CPU is kept busy by one example
_WARM_UP = 0.05  # of the steps


class Batch(NamedTuple):
    tokens: Int32[np.ndarray, "batch length"]
    lengths: Int32[np.ndarray, " batch"]
    targets: Int32[np.ndarray, "batch length"]


class Trainer:
    """Adam with gradients clipped to a norm of 1. The rate rises at first, then falls along a cosine."""

    def __init__(self, model: Model, learning_rate: float, steps: int, batch_size: int) -> None:
        optax = from_extra("optax", "train")
        warm_up = int(_WARM_UP * steps)
        rate = optax.warmup_cosine_decay_schedule(
            learning_rate / (warm_up + 1), learning_rate, warm_up, steps
        )
        self._optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))
        self._model = model
        self._most_at_once = 1 if jax.default_backend() == "cpu" else batch_size
        self._update = jax.jit(self._updated)

    def start(self, adapter: Adapter) -> Any:
        """The optimiser's state."""
        return self._optimiser.init(adapter)

    def step(self, adapter: Adapter, state: Any, examples: Sequence[Example]) -> tuple[Adapter, Any, float]:
        """The new adapter and state, and the mean loss of a learned token before the step."""
        count = sum(each.learned for each in examples)
        total = jax.tree.map(jnp.zeros_like, (jnp.float32(0), adapter))
        for batch in self._batches(examples):
            total = _add_gradient(total, adapter, self._model, batch)
        adapter, state = self._update(adapter, state, total[1], np.float32(count))
        return adapter, state, float(total[0]) / count

    def loss(self, adapter: Adapter, examples: Sequence[Example]) -> float:
        """The mean of a learned token."""
        losses = [_loss(adapter, self._model, batch) for batch in self._batches(examples)]
        return sum(map(float, losses)) / sum(each.learned for each in examples)

    def _updated(self, adapter: Adapter, state: Any, total: Adapter, count: Array) -> tuple[Adapter, Any]:
        with jax.numpy_dtype_promotion("standard"):  # which Optax relies on
            updates, state = self._optimiser.update(jax.tree.map(lambda each: each / count, total), state)
        return jax.tree.map(jnp.add, adapter, updates), state

    def _batches(self, examples: Sequence[Example]) -> Iterator[Batch]:
        """Lengths are padded to powers of two, each of which compiles once."""
        groups = defaultdict(list)
        for each in examples:
            padded = max(1 << (len(each.tokens) - 1).bit_length(), _SHORTEST)
            groups[min(padded, self._model.plan.ctx)].append(each)
        for length, group in groups.items():
            size = min(max(_TOKENS_AT_ONCE // length, 1), self._most_at_once)
            for start in range(0, len(group), size):
                tokens, lengths = np.zeros((size, length), np.int32), np.zeros(size, np.int32)
                batch = Batch(tokens, lengths, np.full_like(tokens, -1))
                for row, each in enumerate(group[start : start + size]):
                    lengths[row] = end = len(each.tokens)
                    tokens[row, :end], batch.targets[row, :end] = each
                yield batch


@jax.jit
def _loss(adapter: Adapter, model: Model, batch: Batch) -> Float[Array, ""]:
    return -apply(model, batch.tokens, batch.lengths, adapter, targets=batch.targets).sum()


@partial(jax.jit, donate_argnums=0)
def _add_gradient(
    total: tuple[Array, Adapter], adapter: Adapter, model: Model, batch: Batch
) -> tuple[Array, Adapter]:
    return jax.tree.map(jnp.add, total, jax.value_and_grad(_loss)(adapter, model, batch))
