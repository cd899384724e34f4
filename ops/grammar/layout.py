"""The table of a deterministic pushdown automaton over bytes: one row of integers for each node.

A row starts with a move for each byte and for `END`; 0 is no move. A move with `POP` ends a rule: the
frame on top of the stack plus the move's target is the row whose `RETURN` is the node to go on from, and
that node reads the byte instead.
"""

import string
from enum import IntEnum

DEPTH = 32
STATE_SIZE = 3 + DEPTH
"""A state is a node, the characters counted in the current string, the stack's depth, and the stack."""
UNLIMITED = 1 << 30

END = 256
SYMBOLS = 257

TARGET = (1 << 20) - 1
PUSH = 1 << 20
POP = 1 << 21
COUNT = 1 << 22
"""The move completes a character of a string whose length is bounded."""
VERBATIM = 1 << 23
"""A control token may make the move."""
HEADROOM_SHIFT = 24
"""The top bits of a move. It is legal only on a stack shallower than they say."""


class Column(IntEnum):
    FRAME = SYMBOLS
    """What a move with `PUSH` pushes."""
    CEILING = SYMBOLS + 1
    """The most characters that may be counted on entering the node."""
    KINDS = SYMBOLS + 2
    """A token of only these kinds needs no walk: it is legal exactly if it fits `RUN` and `ROOM`."""
    RUN = SYMBOLS + 3
    """The most characters that such a token may have."""
    ROOM = SYMBOLS + 4
    """The most that it may bring the count to."""
    SLACK = SYMBOLS + 5
    """A token that ends closer to `ROOM` than this needs a walk all the same."""
    HEADROOM = SYMBOLS + 6
    """So does every token, unless the stack is shallower than this."""
    SUSPECTS_START = SYMBOLS + 7
    """So do the tokens in this part of the automaton's suspects."""
    SUSPECTS_SIZE = SYMBOLS + 8
    RETURN = SYMBOLS + 9
    """A list that frames point into. It says nothing about its own row."""


COLUMNS = SYMBOLS + len(Column)


class Kind(IntEnum):
    """Bits for what a token holds."""

    LOWER = 1
    UPPER = 2
    DIGIT = 4
    SPACE = 8
    PUNCTUATION = 16
    WIDE = 32
    """Characters beyond ASCII except `WIDE_SPACES`. The last may be unfinished."""
    SPECIAL = 64
    """Anything else: quotes, backslashes, control characters and tokens, broken UTF-8, no bytes at all."""
    ANY = 127


WIDE_SPACES = "\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff" + "".join(map(chr, range(0x2000, 0x200B)))
"""Patterns as common as `.*` and `\\S+` leave some of these out."""
CHARACTER_KINDS = {
    Kind.LOWER: string.ascii_lowercase.encode(),
    Kind.UPPER: string.ascii_uppercase.encode(),
    Kind.DIGIT: string.digits.encode(),
    Kind.SPACE: b" ",
    Kind.PUNCTUATION: string.punctuation.encode().translate(None, b'"\\') + b"\x7f",
}
