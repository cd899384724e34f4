"""A loaded model: weights as a pytree, with the plan as its static part."""

from dataclasses import dataclass, field

import jax
from jaxtyping import Array, Float

from jaxir.ops.backend import Backend
from jaxir.ops.low_rank import Factors
from jaxir.ops.packed import Stack
from jaxir.text.lexicon import Lexicon
from jaxir.trace.edits import Edit
from jaxir.trace.plan import Plan


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Model:
    """Pass it to `forward` and `decode` as an argument, so that no program holds weights as constants."""

    matrices: dict[str, Stack]
    arrays: dict[str, Float[Array, "members size"]]
    plan: Plan = field(metadata={"static": True})
    backend: Backend = field(metadata={"static": True})
    kv_format: str = field(metadata={"static": True})
    lexicon: Lexicon = field(metadata={"static": True})
    adapters: dict[str, Factors] = field(default_factory=dict)
    """A bank, among which `State.adapter` chooses. See `adapter.py`."""
    edits: tuple[Edit, ...] = ()
    """Set for the length of a call, with a plan that runs them. See `taps.py`."""

    def __repr__(self) -> str:
        return f"<Model of {self.plan.document!r}, {self.backend}, {self.kv_format} cache>"
