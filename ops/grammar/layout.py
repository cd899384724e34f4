"""The table of a deterministic pushdown automaton over bytes: one row of integers for each node.

A row starts with a move for each byte and for `END`; 0 is no move. A move with `POP` ends a rule: the
frame on top of the stack plus the move's target is the row whose `RETURN` is the node to go on from, and
that node reads the byte instead.

Under its frame, a rule that reads objects keeps some words on the stack, with a bit for each key that it
has seen. A node's guard is a chain of tests on those, which admits a move into it, refuses it, or turns it to
another node that moves on the same symbols.
"""

import string
from enum import IntEnum, auto

DEPTH = 96
STATE_SIZE = 3 + DEPTH
"""A state is a node, the characters counted in the current string, the stack's depth, and the stack."""
UNLIMITED = 1 << 30
KEYS_PER_WORD = 31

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

ADMIT, REFUSE, TURN = 0, -1, -2
"""How a guard ends. `TURN - n` leads to node `n`, and a positive number is the row of the next test."""
DEPTH_TEST = -1
"""In place of a word: the test holds if the stack is shallower than `TEST_BITS`."""


class Column(IntEnum):
    FRAME = SYMBOLS
    """What a move with `PUSH` pushes."""
    WORDS = auto()
    """The words of zeros that it pushes first, or those that a move with `POP` drops."""
    MARK = auto()
    """The key that it notes as seen before that, or -1."""
    GUARD = auto()
    CEILING = auto()
    """The most characters that may be counted on entering the node."""
    KINDS = auto()
    """A token of only these kinds needs no walk: it is legal exactly if it fits `RUN` and `ROOM`."""
    RUN = auto()
    """The most characters that such a token may have."""
    ROOM = auto()
    """The most that it may bring the count to."""
    SLACK = auto()
    """A token that ends closer to `ROOM` than this needs a walk all the same."""
    HEADROOM = auto()
    """So does every token, unless the stack is shallower than this."""
    SUSPECTS_START = auto()
    """So do the tokens in this part of the automaton's suspects."""
    SUSPECTS_SIZE = auto()
    RETURN = auto()
    """A list that frames point into. Like the columns after it, it says nothing about its own row."""
    TEST_WORD = auto()
    """A test holds if this word, counted down from the frame, has all of `TEST_BITS`."""
    TEST_BITS = auto()
    TEST_THEN = auto()
    TEST_ELSE = auto()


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
