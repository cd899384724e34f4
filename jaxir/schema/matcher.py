"""The host matcher: one byte at a time over a grammar's table, as the device does it for many tokens."""

from typing import NamedTuple

from jaxir.ops.grammar import layout
from jaxir.ops.grammar.layout import Column
from jaxir.schema.table import Table


class Position(NamedTuple):
    node: int = 0
    characters: int = 0
    stack: tuple[int, ...] = ()


def step(table: Table, position: Position, symbol: int, control: bool = False) -> Position | None:
    """The position after a byte or `END`, if it is legal. `control` says that a control token holds it."""
    node, characters, stack = position
    move = table.item(node, symbol)
    if move & layout.POP:
        frame, stack = stack[-1], stack[: -1 - table.item(node, Column.WORDS)]
        node = table.item(frame + (move & layout.TARGET), Column.RETURN)
        move, characters = table.item(node, symbol), 0
    if len(stack) >= move >> layout.HEADROOM_SHIFT or (control and not move & layout.VERBATIM):
        return None
    if move & layout.PUSH:
        if (mark := table.item(node, Column.MARK)) >= 0:
            word, bit = divmod(mark, layout.KEYS_PER_WORD)
            stack = (*stack[: -2 - word], stack[-2 - word] | 1 << bit, *stack[-1 - word :])
        characters = 0
        stack += (0,) * table.item(node, Column.WORDS) + (table.item(node, Column.FRAME),)
    node, characters = move & layout.TARGET, characters + bool(move & layout.COUNT)
    verdict = table.item(node, Column.GUARD)
    while verdict > 0:
        word, bits, then, otherwise = table[verdict, Column.TEST_WORD :].tolist()
        holds = len(stack) < bits if word == layout.DEPTH_TEST else stack[-2 - word] & bits == bits
        verdict = then if holds else otherwise
    if verdict == layout.REFUSE or characters > table.item(node, Column.CEILING):
        return None
    return Position(node if verdict == layout.ADMIT else layout.TURN - verdict, characters, stack)


def read(table: Table, position: Position, data: bytes, control: bool = False) -> Position | None:
    for byte in data:
        if (after := step(table, position, byte, control)) is None:
            return None
        position = after
    return position
