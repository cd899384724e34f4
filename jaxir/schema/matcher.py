"""The host matcher: one byte at a time over a grammar's table, as the device does it for many tokens."""

from typing import NamedTuple

from jaxir.ops.grammar import layout
from jaxir.ops.grammar.layout import Column
from jaxir.schema.machine import Table


class Position(NamedTuple):
    node: int = 0
    characters: int = 0
    stack: tuple[int, ...] = ()


def step(table: Table, position: Position, symbol: int, control: bool = False) -> Position | None:
    """The position after a byte or `END`, if it is legal. `control` says that a control token holds it."""
    node, characters, stack = position
    move = table.item(node, symbol)
    if move & layout.POP:
        node = table.item(stack[-1] + (move & layout.TARGET), Column.RETURN)
        move, characters, stack = table.item(node, symbol), 0, stack[:-1]
    if len(stack) >= move >> layout.HEADROOM_SHIFT or (control and not move & layout.VERBATIM):
        return None
    if move & layout.PUSH:
        stack += (table.item(node, Column.FRAME),)
    node, characters = move & layout.TARGET, characters + bool(move & layout.COUNT)
    return Position(node, characters, stack) if characters <= table.item(node, Column.CEILING) else None


def read(table: Table, position: Position, data: bytes, control: bool = False) -> Position | None:
    for byte in data:
        if (after := step(table, position, byte, control)) is None:
            return None
        position = after
    return position
