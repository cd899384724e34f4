"""The syntax and scope rules of the `recurrence` op (section 6.10)."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

from jaxir.ir.errors import RuleError, show
from jaxir.ir.expr import (
    ELEMENTWISE,
    IDENTIFIER,
    ROW_REDUCTIONS,
    Expression,
    Index,
    Parser,
    Read,
    Subscript,
    Sum,
    Token,
)
from jaxir.ir.graph import Node
from jaxir.ir.limits import MAX_INDICES, MAX_INTEGER, MAX_NODES, check_limit

T = TypeVar("T")
_RESERVED = {*ELEMENTWISE, *ROW_REDUCTIONS, "pi", "sum", "per_layer"}


@dataclass(frozen=True)
class Declaration:
    """`name[i, j]`. An input or a weight may repeat an index; the target of an assignment may not."""

    name: str
    indices: tuple[str, ...]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Assignment:
    target: Declaration
    body: Expression


@dataclass(frozen=True)
class Recurrence:
    sizes: Mapping[str, int]
    """The size of each index."""
    inputs: tuple[Declaration, ...]
    """In the order of the node's `in`."""
    weights: tuple[Declaration, ...]
    """The tensor of the weight `A` has the role "weights.A"."""
    init: tuple[Assignment, ...]
    let: tuple[Assignment, ...]
    update: tuple[Assignment, ...]
    """Its targets are the state."""
    readout: Assignment


@lru_cache(maxsize=MAX_NODES)
def parse_recurrence(node: Node) -> Recurrence:
    """Rules 31 and 32, and the part of 33 that needs no slot."""
    if len(node["inputs"]) != len(node.inputs):
        raise RuleError(
            "31", node.where, f"inputs has {len(node['inputs'])} entries, but in has {len(node.inputs)}"
        )
    inputs, weights, init, let, update = (
        [_Line(text, node, f"{field}[{n}]") for n, text in enumerate(node[field])]
        for field in ("inputs", "weights", "init", "let", "update")
    )
    readout = _Line(node["readout"], node, "readout")
    _check_names(node, [*inputs, *weights, *let, *update, readout])
    _check_init(init, _by_name(update))

    readable = _by_name([*inputs, *weights, *update])
    lets = []
    for line in let:
        lets.append(line.assignment(readable))
        readable[line.target.name] = line.target
    constants = _by_name(weights)
    return Recurrence(
        sizes=node["index"],
        inputs=tuple(line.declaration() for line in inputs),
        weights=tuple(line.declaration() for line in weights),
        init=tuple(line.assignment(constants) for line in init),
        let=tuple(lets),
        update=tuple(line.assignment(readable) for line in update),
        readout=readout.assignment(readable),
    )


class _Line(Parser):
    """A declaration or an assignment. Its target is read at once, and the rest when all targets are known."""

    rule = "31"
    functions = ELEMENTWISE

    def __init__(self, text: str, node: Node, field: str) -> None:
        super().__init__(text, node.where, field)
        self.sizes: Mapping[str, int] = node["index"]
        self.readable: Mapping[str, Declaration] = {}
        self.scope: list[str] = []
        self.name = self._name()
        self.indices = self._bracketed(self._declared_index)
        indices = tuple(index.text for index in self.indices)
        self._check_extent(indices)
        self.target = Declaration(self.name.text, indices, tuple(self.sizes[index] for index in indices))

    def declaration(self) -> Declaration:
        self.end()
        return self.target

    def assignment(self, readable: Mapping[str, Declaration]) -> Assignment:
        self.readable = readable
        for index in self.indices:
            self._enter(index)
        self.expect("=")
        return Assignment(self.target, self.whole())

    def call(self, name: Token, depth: int) -> Expression:
        if name.text != "sum":
            return super().call(name, depth)
        self._enter(self._declared_index())
        self._check_extent(self.scope)
        self.expect(",")
        body = self.expr(depth + 1)
        self.expect(")")
        return Sum(self.scope.pop(), body)

    def variable(self, name: Token) -> Index | Read:
        if name.text in _RESERVED:
            self.refuse(name, f"{name} is reserved")
        if self.next.text != "[":
            return Index(self._in_scope(name))
        subscripts = self._bracketed(self._subscript)
        if name.text not in self.readable:
            self.refuse(name, f"{name} is not a tensor that can be read here", "32")
        if len(subscripts) != (rank := len(self.readable[name.text].shape)):
            self.refuse(name, f"{name} has rank {rank}, but is read at rank {len(subscripts)}", "32")
        return Read(name.text, subscripts)

    def _bracketed(self, item: Callable[[], T]) -> tuple[T, ...]:
        self.expect("[")
        items = [item()]
        while self.accept(","):
            items.append(item())
        self.expect("]")
        return tuple(items)

    def _subscript(self) -> Subscript:
        if self.next.kind != "name":
            return Subscript(None, self._integer())
        index = self._in_scope(self.take())
        sign = 1 if self.accept("+") else -1 if self.accept("-") else 0
        return Subscript(index, sign and sign * self._integer())

    def _integer(self) -> int:
        token = self.take()
        if token.kind != "number" or not token.text.isdigit():
            self.refuse(token, f"expected an integer, found {token}")
        if (value := float(token.text)) > MAX_INTEGER:
            self.refuse(token, f"{token} is past the limit of {MAX_INTEGER:,}")
        return int(value)

    def _name(self) -> Token:
        if self.next.kind != "name":
            self.refuse(self.next, f"expected a name, found {self.next}")
        return self.take()

    def _declared_index(self) -> Token:
        if (index := self._name()).text not in self.sizes:
            self.refuse(index, f"{index} is not declared in index", "32")
        return index

    def _in_scope(self, name: Token) -> str:
        if name.text not in self.scope:
            self.refuse(name, f"{name} is not an index in scope", "32")
        return name.text

    def _enter(self, index: Token) -> None:
        if index.text in self.scope:
            self.refuse(index, f"the index {index} is already in scope", "32")
        self.scope.append(index.text)

    def _check_extent(self, indices: Sequence[str]) -> None:
        check_limit(f"{self.where}: the number of indices in {self.field}", len(indices), MAX_INDICES)
        points = math.prod(self.sizes[index] for index in indices)
        check_limit(f"{self.where}: the number of points in {self.field}", points, MAX_INTEGER)


def _by_name(lines: Iterable[_Line]) -> dict[str, Declaration]:
    return {line.target.name: line.target for line in lines}


def _check_names(node: Node, lines: Iterable[_Line]) -> None:
    for index in node["index"]:
        if not re.fullmatch(IDENTIFIER, index) or index in _RESERVED:
            raise RuleError("31", node.where, f"index {show(index)} is reserved or is not an identifier")
    taken = set(node["index"])
    for line in lines:
        if line.target.name in _RESERVED:
            line.refuse(line.name, f"{line.name} is reserved")
        if line.target.name in taken:
            line.refuse(line.name, f"{line.name} is declared twice")
        taken.add(line.target.name)


def _check_init(init: Iterable[_Line], state: Mapping[str, Declaration]) -> None:
    assigned = set()
    for line in init:
        name, shape = line.target.name, line.target.shape
        if name not in state:
            line.refuse(line.name, f"{line.name} is not a tensor that update assigns", "33")
        if name in assigned:
            line.refuse(line.name, f"{line.name} is assigned twice", "33")
        if shape != state[name].shape:
            line.refuse(line.name, f"{line.name} has the shape {show(state[name].shape)} in update", "33")
        assigned.add(name)
