"""A document made ready to trace: its nodes bound to stacks of tensors, its layers rolled into loops."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxir.errors import JaxirError
from jaxir.ir import Document, Node, PerLayer


class Kind(NamedTuple):
    """What a value holds for each row."""

    width: int
    entries: int = 0
    """The length of a list, or 0 for a tensor."""


class Place(NamedTuple):
    """A member of a stack of tensors, or a layer of a slot's storage."""

    name: str
    member: int | PerLayer


@dataclass(frozen=True)
class Step:
    """A node as it runs. Within a loop, a `PerLayer` holds one number for each iteration."""

    node: Node
    places: Mapping[str, Place]
    """Its tensors by role, its storage as "state", and the number of its page group as "table"."""
    reads: tuple[Kind, ...]
    writes: tuple[Kind, ...]
    """A list has the greatest length of any list in the document, which is its buffer's."""
    siblings: tuple["Step", ...] = ()
    """Later `linear` steps on the same input, which share this one's call."""
    deferred: bool = False
    """Whether the only step that reads its result can do its work too. See `fusion.py`."""

    @property
    def outputs(self) -> dict[str, Kind]:
        return {n: k for s in (self, *self.siblings) for n, k in zip(s.node.outputs, s.writes, strict=True)}

    @property
    def by_turns(self) -> bool:
        """Whether its attention sees only the row's own turn and the earlier state rows."""
        return self.node.attributes.get("mask") == "turn_state"

    @property
    def chunk(self) -> int:
        """The length of the chunks that its attention chooses among, or 0."""
        return self.node.attributes.get("chunk") or 0

    def adapter_key(self, role: str) -> str:
        """The name of its stack, unless that stands in for a matrix that the file lacks."""
        name, tensors = self.places[role].name, self.node.tensors
        return tensors[role] if name.rstrip("'") == tensors.get("tied_to") and "{i}" not in name else name


@dataclass(frozen=True)
class Loop:
    steps: tuple[Step, ...]
    count: int
    carried: Mapping[str, Kind]
    """The values that it writes and that a later iteration or step reads."""


@dataclass(frozen=True)
class StackSpec:
    """Tensors of one shape that a node reads in different layers."""

    tensors: tuple[str, ...]
    matrix: tuple[int, int, int] | None
    """Choices, rows and columns if they stay packed; None if they are flat f32 arrays."""
    shape: tuple[int, ...] = ()
    """Of each tensor in its file."""


class PoolSpec(NamedTuple):
    layers: int
    """That one page holds: those of one `PageGroup`."""
    heads: int
    key_dim: int
    value_dim: int
    """0 where a value is the start of its key."""


class PageGroup(NamedTuple):
    """Layers that see the same positions, and so share a table of pages. Groups share their pool."""

    pool: str
    window: int
    """0 if it sees all earlier positions."""
    sinks: int
    by_turns: bool


@dataclass(frozen=True)
class RecurrentSpec:
    layers: tuple[int, ...]
    """The applications whose state it stores."""
    slot: str
    shapes: Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Plan:
    """The static part of a `Model`. The fields that are left out of comparisons follow from the rest."""

    document: Document
    stacks: Mapping[str, StackSpec]
    trunk: tuple[Loop, ...] = field(compare=False)
    """The embed section and the blocks."""
    head: tuple[Step, ...] = field(compare=False)
    hidden: Mapping[str, Kind] = field(compare=False)
    """The values that the head reads."""
    pools: Mapping[str, PoolSpec] = field(compare=False)
    page_groups: tuple[PageGroup, ...] = field(compare=False)
    recurrent: Mapping[str, RecurrentSpec] = field(compare=False)
    ctx: int = field(compare=False)
    """The most positions that the document, its slots and its position tables allow."""
    state_tokens: int = field(compare=False)
    """The length of a state block, whose ids follow the vocabulary's; 0 without state tokens."""
    rope_switches: tuple[int, ...] = field(compare=False)
    """Lengths past which LongRoPE changes its factors, so that a sequence has to be run again."""
    sections: tuple[tuple[Step, ...], ...] = field(compare=False)
    """The steps of the embed section, of each block and of the head, before any are rolled or joined."""
    taps: Hashable = None
    """What it captures and edits. See `sites.py`."""
    keeps_hidden: bool = False
    """Whether its last page group holds final hidden states. See `hidden_states.py`."""

    def __hash__(self) -> int:
        return hash(self.document)

    def __repr__(self) -> str:
        return f"<Plan of {self.document!r}>"

    @property
    def vocab(self) -> int:
        return self.document.vocab

    @property
    def routes_depth(self) -> bool:
        return any(node.op == "depth_route" for node in self.document.block[:1])

    @property
    def reads_hidden(self) -> bool:
        """Whether it drafts from another model's final hidden states."""
        return any(node.op == "previous_hidden" for node in self.document.nodes)

    @property
    def has_turns(self) -> bool:
        return any(group.by_turns for group in self.page_groups)

    @property
    def has_state(self) -> bool:
        """Whether a sequence keeps anything besides its pages."""
        return bool(self.recurrent) or self.routes_depth

    @property
    def shares_state(self) -> bool:
        """Whether two nodes read one recurrent slot, and so have to take turns at every token."""
        slots = [node["state"] for node in self.document.block if "state" in node.attributes]
        return len(set(slots)) < len(slots)

    @property
    def embedding_width(self) -> int:
        """Of the vectors that may stand in for tokens. Refuses a model for which none can."""
        readers = [step for step, _ in self.steps() if "tokens" in step.node.inputs]
        if self.state_tokens or [step.node.op for step in readers] != ["embedding"]:
            raise JaxirError("the model has state tokens or several embeddings, so it takes only ids")
        return readers[0].writes[0].width

    @property
    def tables(self) -> set[str]:
        """The stacks in which rows are looked up."""
        steps = [step for step, _ in self.steps() if step.node.op in ("embedding", "pos_embedding")]
        return {place.name for step in steps for place in step.places.values()}

    def steps(self) -> Iterator[tuple[Step, Loop]]:
        return ((step, loop) for loop in self.trunk for step in loop.steps)
