"""What a rule sees while one pass over some steps is traced."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxir.ir import PerLayer
from jaxir.ops.fused import Products, fused_linear
from jaxir.ops.linear import look_up
from jaxir.ops.low_rank import Adapted, low_rank_rows
from jaxir.ops.packed import Index
from jaxir.trace.model import Model
from jaxir.trace.plan import Step
from jaxir.trace.state import Rows, State

Value = Float[Array, "rows width"]


class Bank(NamedTuple):
    """A list value: a buffer as long as the document's longest list, and how much of it is filled."""

    entries: Float[Array, "rows capacity width"]
    filled: Int[Array, " rows"]


@dataclass
class Frame:
    """Rules read weights through it. The stateful ones, which occur only in the block, replace `state`."""

    model: Model
    choice: Int[Array, " rows"]
    """0 for a row that takes part, -1 for padding and for a token that has left the recursion."""
    extent: Int[Array, " rows"]
    rows: Any = None
    state: Any = None
    iteration: Index = 0
    loop: int = 0
    adapter: Int[Array, " rows"] | None = None
    """As `State.adapter`."""
    captured: list[Array] = field(default_factory=list)
    paths: Any = None
    """Set where the rows are a tree's nodes. A rule that keeps state is then given one path at a time."""
    wanted: Bool[Array, " rows"] | None = field(default=None, init=False)
    """Along such a path, the rows whose output will be read. The others have only to leave their state."""
    level: Index | None = None
    """Under `depth_route`: this layer holds only the positions that are deeper."""

    @classmethod
    def over(cls, model: Model, state: State, rows: Rows) -> Self:
        extent = jnp.broadcast_to(rows.extent[rows.sequence[:, None]], rows.positions.shape)
        frame = cls(model, jnp.where(rows.positions >= 0, 0, -1).ravel(), extent.ravel(), rows, state)
        if state.adapter is not None:
            frame.adapter = state.adapter[rows.sequence].repeat(rows.positions.shape[1])
        return frame

    @property
    def live(self) -> Bool[Array, " rows"]:
        return self.choice >= 0

    def number(self, value: Any) -> Any:
        """This iteration's entry of a `PerLayer`; any other value as it is."""
        if not isinstance(value, PerLayer):
            return value
        values = np.array(value.values)
        if values.dtype.kind == "i" and np.array_equal(values, values[0] + np.arange(len(values))):
            return self.iteration + int(values[0])
        return jnp.asarray(values, {"i": jnp.int32, "f": jnp.float32, "b": bool}[values.dtype.kind])[
            self.iteration
        ]

    def array(self, step: Step, role: str) -> Float[Array, " size"]:
        name, index = step.places[role]
        return self.model.arrays[name][self.number(index)]

    def optional(self, step: Step, role: str) -> Float[Array, " size"] | None:
        return self.array(step, role) if role in step.places else None

    def look_up(self, step: Step, role: str, ids: Int[Array, " rows"]) -> Value:
        name, index = step.places[role]
        x = look_up(self.model.matrices[name], member := self.number(index), ids, self.model.backend)
        if adapted := self.adapted([step], role, len(ids)):
            return x + low_rank_rows(
                self.model.adapters[step.adapter_key(role)], member, ids, adapted.adapter
            )
        return x

    def adapted(self, steps: Sequence[Step], role: str, rows: int) -> Adapted | None:
        """The low-rank terms of the steps' matrices. Each of the frame's rows may stand for several."""
        factors = tuple(self.model.adapters.get(step.adapter_key(role)) for step in steps)
        if not any(factors):
            return None
        if self.adapter is None:
            return Adapted(factors, jnp.zeros(rows, jnp.int32))
        return Adapted(factors, self.adapter.repeat(rows // len(self.adapter)))

    def multiply(self, x: Value, step: Step, role: str, choice: Int[Array, " rows"] | None = None) -> Value:
        """`x` times the matrix in that role of the step, or the one that each row chooses."""
        return self.products(x, [step], role, self.choice if choice is None else choice)[0]

    def products(
        self,
        x: Any,
        steps: Sequence[Step],
        role: str,
        choice: Int[Array, " rows"],
        residual: Value | None = None,
    ) -> Products:
        """`fused_linear` with the matrix in that role of each step."""
        stacks = tuple(self.model.matrices[step.places[role].name] for step in steps)
        member, adapted = self.number(steps[0].places[role].member), self.adapted(steps, role, len(choice))
        return fused_linear(x, stacks, member, choice, self.model.backend, residual, adapted)


Rule = Callable[..., Any]
"""(frame, step, the node's inputs) -> its output, or a tuple of them."""
