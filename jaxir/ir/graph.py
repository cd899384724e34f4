"""A validated document as immutable, hashable values."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

T = TypeVar("T")


class Frozen(Mapping[str, T]):
    """A mapping that keeps its order, cannot change and can be hashed."""

    def __init__(self, members: Mapping[str, T] | Iterable[tuple[str, T]] = ()) -> None:
        self._members = dict(members)

    def __getitem__(self, name: str) -> T:
        return self._members[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __hash__(self) -> int:
        return hash(frozenset(self._members.items()))

    def __repr__(self) -> str:
        return repr(self._members)


@dataclass(frozen=True)
class PerLayer:
    """An attribute with one value for each application of the block."""

    values: tuple[Any, ...]


@dataclass(frozen=True)
class _Attributed:
    where: str
    """Its place for messages, such as "block.nodes[3] (rope)"."""
    attributes: Mapping[str, Any]
    """Every attribute that it can have, the optional ones at their defaults, or None where there is none."""

    def __getitem__(self, name: str) -> Any:
        return self.attributes[name]

    @property
    def varies(self) -> bool:
        """Whether any attribute is given per layer."""
        return any(isinstance(value, PerLayer) for value in self.attributes.values())

    def at(self, application: int) -> Self:
        """The same with every per-layer attribute resolved."""
        if not self.varies:
            return self
        resolved = {name: _at(value, application) for name, value in self.attributes.items()}
        return replace(self, attributes=Frozen(resolved))


@dataclass(frozen=True)
class Node(_Attributed):
    """One op. Every node has the attribute `apply`, which is true where a document cannot set it."""

    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    tensors: Mapping[str, str]
    """The tensor names among its attributes by role, with `{i}` as written."""

    def runs(self, application: int | None) -> bool:
        return application is None or _at(self["apply"], application)


@dataclass(frozen=True)
class Slot(_Attributed):
    """A piece of decode state, of kind "kv" or "recurrent"."""

    name: str
    kind: str


@dataclass(frozen=True, eq=False, repr=False)
class Document:
    """Two documents are equal when they hold the same JSON, whatever its member order and white space."""

    json: dict[str, Any]
    """As given, `_` members included. Copy it before changing it."""
    text: str
    """The compact dump, which a GGUF embeds."""
    vocab: int
    width: int
    layers: int
    ctx: int
    embed: tuple[Node, ...]
    block: tuple[Node, ...]
    head: tuple[Node, ...]
    slots: Mapping[str, Slot]
    weight_index: tuple[int, ...]
    """The stored layer that each application reads."""
    specials: Mapping[str, int]
    _identity: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Document) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"<Document {self.json['family_hint']!r}: {self.layers} layers of width {self.width}>"

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.embed + self.block + self.head

    @property
    def has_weight_index(self) -> bool:
        return "weight_index" in self.json["block"]

    def unrolled(self) -> Iterator[tuple[Node, int | None]]:
        """The nodes in the order in which they run, each with its application (None outside the block)."""
        yield from ((node, None) for node in self.embed)
        yield from ((node, i) for i in range(self.layers) for node in self.block if node.runs(i))
        yield from ((node, None) for node in self.head)

    def tensor_names(self, node: Node, application: int | None) -> dict[str, str]:
        """The tensors that a node names in an application, by role: none where it does not run."""
        if application is None:
            return dict(node.tensors)
        if not node.runs(application):
            return {}
        index = application if node.attributes.get("tensor_index") else self.weight_index[application]
        return {role: name.replace("{i}", str(index)) for role, name in node.tensors.items()}


def _at(value: Any, application: int) -> Any:
    return value.values[application] if isinstance(value, PerLayer) else value
