"""What passes between the scheduler and the runner. It is plain data, and none of it changes later."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxir.engine.cache.sequence import Changes
from jaxir.engine.device.loop import Passes
from jaxir.engine.device.proposals import Drafting
from jaxir.engine.inserts import Insert
from jaxir.engine.options import Bias
from jaxir.engine.speculation.costs import Costs
from jaxir.ops.sampling import Logprobs

if TYPE_CHECKING:
    from jaxir.engine.request import GenerateRequest, Request

TILE = 32


def bucket(size: int, buckets: Iterable[int]) -> int:
    return next(each for each in buckets if each >= size)


class Capacity(NamedTuple):
    """How much runs at once."""

    sequences: int
    row_buckets: tuple[int, ...]
    overlaps: bool
    """Whether the host schedules a batch while the device runs the one before."""
    row_cost: float
    """What a drafted row is taken to cost until that is measured, as a share of a pass."""
    tiled: bool = False
    """Whether a ragged batch must also fit its tiles. See `trace/tiles.py`."""

    @property
    def rows(self) -> int:
        return self.row_buckets[-1]

    @property
    def riders(self) -> int:
        """The most sequences that decode in a ragged batch. They leave half of it to prompts."""
        return (self.tiles(self.rows) if self.tiled else self.rows) // 2

    def tiles(self, rows: int) -> int:
        return max(2 * rows // TILE, 1) if self.tiled else 0


# On a CPU, the host's work would take a core from the kernels.
CPU_CAPACITY = Capacity(256, (16, 64, 256), overlaps=False, row_cost=0.11)
ACCELERATOR_CAPACITY = Capacity(512, (16, 64, 256, 512, 1024, 2048), overlaps=True, row_cost=0.01)
MAX_SEQUENCES = ACCELERATOR_CAPACITY.sequences
BATCH_BUCKETS = tuple(2**power for power in range(MAX_SEQUENCES.bit_length()))
DRAW_BUCKETS = (8, 32, 128)
"""For the sequences that decode in a ragged batch."""


class Budget:
    """What is left of a ragged batch."""

    def __init__(self, capacity: Capacity, riders: int = 0) -> None:
        self._rows = capacity.rows - riders
        self._tiles = (capacity.tiles(capacity.rows) or capacity.rows) - riders

    @property
    def rows(self) -> int:
        """That one more sequence may have."""
        return min(self._rows, self._tiles * TILE)

    def spend(self, rows: int) -> None:
        self._rows -= rows
        self._tiles -= -(-rows // TILE)


class Wanted(NamedTuple):
    """The rows whose logits a request needs: whole, or as the scores of each list of targets."""

    positions: range
    targets: Sequence[list[int]] | None = None


class Prefill(NamedTuple):
    """Rows of one sequence whose ids are known."""

    request: "Request"
    slot: int
    start: int
    stop: int
    extent: int
    """The sequence's length."""
    inserts: Iterable[Insert] = ()
    wanted: Wanted | None = None


class Decode(NamedTuple):
    """One sequence draws tokens, from the row of its newest at `start`, and runs no row from `stop` on."""

    request: "GenerateRequest"
    slot: int
    start: int
    stop: int
    passes: int
    blind: bool
    """Whether that token is still being drawn."""
    bias: Bias
    forced: Sequence[int] = ()
    grammar: Int[np.ndarray, " grammar_state"] | None = None
    inserts: Iterable[Insert] = ()


class Drafts(NamedTuple):
    """What a burst speculates with."""

    drafting: Drafting
    computed: Int[np.ndarray, " batch"] | None
    """Of the draft model's sequences, if it takes part."""
    costs: Costs
    untimed: bool
    """Whether those costs are only assumed, and this batch would serve to measure them."""


@dataclass
class Batch:
    """With `prefills` it is one ragged call, in which `decodes` draw a token each. Without, it is a burst."""

    prefills: list[Prefill] = field(default_factory=list)
    decodes: list[Decode] = field(default_factory=list)
    drafts: Drafts | None = None
    draft_prefills: list[Prefill] = field(default_factory=list)
    """Rows with which the draft model catches up."""
    changes: list[Changes] = field(default_factory=list)
    """For the target, and then for the draft model."""
    grammar_rows: int | None = None
    """The least size of its grammars' tables."""
    predictable: bool = False
    """Whether the next batch can be scheduled before this one's outputs are known."""

    def outline(self) -> list[Any]:
        """What decides the programs and their operands, as values whose `repr` is the same in any process."""
        prefills = [
            (p.slot, p.start, p.stop, p.wanted, _keys(p)) for p in self.prefills + self.draft_prefills
        ]
        decodes = [
            (d.slot, d.start, d.stop, d.passes, d.bias, d.forced, bool(d.request.grammar), _draws(d.request))
            for d in self.decodes
        ]
        changes = [(each.ids, each.pages, each.copies, each.adapters) for each in self.changes]
        return [prefills, decodes, changes, bool(self.drafts)]


def _keys(prefill: Prefill) -> list[int]:
    return [int(each.embeddings.keys[0]) for each in prefill.inserts if each.embeddings.count]


def _draws(request: "GenerateRequest") -> list[float]:
    """A seed counts only where it is used."""
    sampling = request.options.sampling
    return [*map(float, sampling.values()), int(request.options.seed or 0) * bool(sampling["temperature"])]


@dataclass
class Outputs:
    """On the host. A negative token is one of those in `device/sampling.py`, and comes last."""

    wanted: list[Any] = field(default_factory=list)
    """For each prefill, logits or `Logprobs` with a row for each position and list of targets."""
    tokens: list[list[int]] = field(default_factory=list)
    scores: Logprobs | None = None
    grammar: Int[np.ndarray, "batch grammar_state"] | None = None
    passes: Passes | None = None
    draft_computed: Int[np.ndarray, " batch"] | None = None
    seconds: float = 0.0
