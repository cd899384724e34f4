"""The syntax of `expr` (section 5.19), which the bodies of a recurrence extend (section 6.10.2)."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from jaxir.ir.errors import RuleError, show, suggest
from jaxir.ir.floats import f32, f32_of_decimal
from jaxir.ir.limits import MAX_EXPRESSION, MAX_EXPRESSION_DEPTH, check_limit

INPUT_NAMES = "xabcdefghijklmnopqrstuv"
ELEMENTWISE = {
    **dict.fromkeys(("exp", "log", "sqrt", "tanh", "erf", "abs", "sigmoid", "relu"), 1),
    "max": 2,
    "min": 2,
    "where": 3,
}
ROW_REDUCTIONS = {"rowsum": 1, "rowmean": 1, "rowmax": 1}
IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]*"
_TOKEN = re.compile(
    r"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]*)?)"
    rf"|(?P<name>{IDENTIFIER})|(?P<symbol>[^ \t])"
)


@dataclass(frozen=True)
class Number:
    value: float
    """An f32."""


@dataclass(frozen=True)
class Input:
    """In an `expr`, the value at this position of the node's `in`."""

    position: int


@dataclass(frozen=True)
class Call:
    """A function by its name, "neg" for a unary minus, or "pow" for `^`."""

    function: str
    arguments: tuple["Expression", ...]


@dataclass(frozen=True)
class Chain:
    """A run of `+` and `-`, or of `*` and `/`, applied from the left. However long, it is one level deep."""

    first: "Expression"
    rest: tuple[tuple[str, "Expression"], ...]
    """Each operator with its right operand."""


@dataclass(frozen=True)
class Index:
    """In a recurrence, the value of an index as an f32."""

    name: str


class Subscript(NamedTuple):
    """A coordinate: an index plus an offset, or the offset alone."""

    name: str | None
    offset: int


@dataclass(frozen=True)
class Read:
    """In a recurrence, an element of a tensor, or +0 outside its shape."""

    tensor: str
    subscripts: tuple[Subscript, ...]


@dataclass(frozen=True)
class Sum:
    """In a recurrence, the sum of `body` over an index, ascending from +0."""

    index: str
    body: "Expression"


Expression = Number | Input | Call | Chain | Index | Read | Sum


def parse_expr(text: str, inputs: int, where: str = "node") -> Expression:
    """The tree of an expression over that many inputs. It is less than 200 levels deep."""
    return _ExprParser(text, inputs, where).whole()


class Token(NamedTuple):
    kind: str
    text: str
    column: int

    def __str__(self) -> str:
        return "the end" if self.kind == "end" else show(self.text)


class Parser(ABC):
    """Recursive descent, with a method for each rule of the grammar. `depth` is the rule's own."""

    rule: str
    functions: Mapping[str, int]

    def __init__(self, text: str, where: str, field: str) -> None:
        check_limit(f"{where}: the length of {field}", len(text), MAX_EXPRESSION)
        self.where = where
        self.field = field
        self._tokens = _tokens(text)
        self.next = next(self._tokens)

    @abstractmethod
    def variable(self, name: Token) -> Expression:
        """The primary that starts with a name other than `pi` or a function's."""

    def refuse(self, token: Token, message: str, rule: str | None = None) -> NoReturn:
        raise RuleError(rule or self.rule, self.where, f"{self.field}, column {token.column}: {message}")

    def take(self) -> Token:
        token, self.next = self.next, next(self._tokens, self.next)
        return token

    def accept(self, symbol: str) -> bool:
        return self.next.text == symbol and bool(self.take())

    def expect(self, symbol: str) -> None:
        if not self.accept(symbol):
            self.refuse(self.next, f"expected {show(symbol)}, found {self.next}")

    def end(self) -> None:
        if self.next.kind != "end":
            self.refuse(self.next, f"expected the end, found {self.next}")

    def whole(self) -> Expression:
        expression = self.expr(0)
        self.end()
        return expression

    def expr(self, depth: int) -> Expression:
        return self._chain(("+", "-"), self._term, depth)

    def _term(self, depth: int) -> Expression:
        return self._chain(("*", "/"), self._unary, depth)

    def _chain(
        self, operators: tuple[str, str], operand: Callable[[int], Expression], depth: int
    ) -> Expression:
        first, rest = operand(depth + 1), []
        while self.next.text in operators:
            rest.append((self.take().text, operand(depth + 1)))
        return Chain(first, tuple(rest)) if rest else first

    def _unary(self, depth: int) -> Expression:
        # Every cycle of the grammar passes through here, and a primary follows at least two rules deeper.
        if depth + 2 > MAX_EXPRESSION_DEPTH:
            self.refuse(self.next, f"it is nested past the limit of {MAX_EXPRESSION_DEPTH}")
        return Call("neg", (self._unary(depth + 1),)) if self.accept("-") else self._power(depth + 1)

    def _power(self, depth: int) -> Expression:
        base = self._primary(depth + 1)
        return Call("pow", (base, self._unary(depth + 1))) if self.accept("^") else base

    def _primary(self, depth: int) -> Expression:
        token = self.take()
        if token.kind == "number":
            return self._number(token)
        if token.text == "(":
            inner = self.expr(depth + 1)
            self.expect(")")
            return inner
        if token.kind != "name":
            self.refuse(token, f"expected a value, found {token}")
        if self.accept("("):
            return self.call(token, depth)
        if token.text in self.functions:
            self.refuse(token, f"{token} is a function, and needs its arguments")
        return Number(f32(math.pi)) if token.text == "pi" else self.variable(token)

    def _number(self, token: Token) -> Number:
        if token.text[-1] in "eE+-":
            self.refuse(token, f"the exponent of {token} has no digits")
        if math.isinf(value := f32_of_decimal(token.text)):
            self.refuse(token, f"{token} is too large for an f32")
        return Number(value)

    def call(self, name: Token, depth: int) -> Expression:
        """What follows a name and its opening parenthesis."""
        if name.text not in self.functions:
            self.refuse(name, f"{name} is not a function here{suggest(name.text, self.functions)}")
        arguments = [self.expr(depth + 1)]
        while self.accept(","):
            arguments.append(self.expr(depth + 1))
        self.expect(")")
        if len(arguments) != (count := self.functions[name.text]):
            self.refuse(name, f"{name} takes {count} argument{'s' * (count > 1)}, not {len(arguments)}")
        return Call(name.text, tuple(arguments))


class _ExprParser(Parser):
    rule = "9"
    functions = ELEMENTWISE | ROW_REDUCTIONS

    def __init__(self, text: str, inputs: int, where: str) -> None:
        super().__init__(text, where, "expr")
        self.names = tuple(INPUT_NAMES[:inputs])

    def variable(self, name: Token) -> Input:
        if name.text not in self.names:
            self.refuse(name, f"{name} is not an input; they are named by position: {', '.join(self.names)}")
        return Input(self.names.index(name.text))


def _tokens(text: str) -> Iterator[Token]:
    """Any other character is a symbol, which the grammar refuses where it stands."""
    for match in _TOKEN.finditer(text):
        yield Token(str(match.lastgroup), match[0], match.start() + 1)
    yield Token("end", "", len(text) + 1)
