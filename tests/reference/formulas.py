"""The text of `expr` nodes and of recurrence bodies (sections 5.19 and 6.10.2), taken to be valid.

Numbers and index values are f32, so NumPy's promotion folds constant subexpressions in f32, as the
specification asks, and computes the others in the precision of their operands.
"""

import re
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache

import numpy as np

from tests.reference.functions import erf, relu, sigmoid

TOKEN = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|\w+|\S")
FUNCTIONS = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "negative": np.negative,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "erf": erf,
    "abs": np.abs,
    "sigmoid": sigmoid,
    "relu": relu,
    "max": lambda a, b: np.where(a >= b, a, b),
    "min": lambda a, b: np.where(a <= b, a, b),
    "where": lambda c, a, b: np.where(c > 0, a, b),
}
ROW_REDUCTIONS = {
    "rowsum": lambda e: np.cumsum(e, axis=-1)[:, -1:],
    "rowmean": lambda e: np.cumsum(e, axis=-1)[:, -1:] / e.shape[-1],
    "rowmax": lambda e: e.max(axis=-1, keepdims=True),
}


def nearest_f32(text):
    """Rounds the decimal once, where `np.float32(text)` would go through a double."""
    guess = np.float32(float(text))
    candidates = [guess, *np.nextafter(guess, np.float32([0, np.finfo(np.float32).max]))]
    return min(candidates, key=lambda value: abs(Fraction(float(value)) - Fraction(text)))


class Parser:
    """Recursive descent to nested tuples, each led by its kind."""

    def __init__(self, text):
        self.tokens = ["", *reversed(TOKEN.findall(text))]

    def take(self, *wanted):
        return self.tokens.pop() if self.tokens[-1] in wanted else None

    def chain(self, operand, *operators):
        tree = operand()
        while operator := self.take(*operators):
            tree = ("call", operator, [tree, operand()])
        return tree

    def listed(self, item):
        """Items between commas, and the bracket that closes them."""
        items = [item()]
        while self.tokens.pop() == ",":
            items.append(item())
        return items

    def expr(self):
        return self.chain(self.term, "+", "-")

    def term(self):
        return self.chain(self.unary, "*", "/")

    def unary(self):
        if self.take("-"):
            return ("call", "negative", [self.unary()])
        base = self.primary()
        return ("call", "^", [base, self.unary()]) if self.take("^") else base

    def primary(self):
        token = self.tokens.pop()
        if token == "(":
            return self.listed(self.expr)[0]
        if token == "pi":
            return ("number", np.float32(np.pi))
        if not token.isidentifier():
            return ("number", nearest_f32(token))
        if self.take("("):
            return ("call", token, self.listed(self.expr))
        if self.take("["):
            return ("read", token, self.listed(self.subscript))
        return ("name", token)

    def subscript(self):
        """An index (None for a bare integer) and an offset."""
        token = self.tokens.pop()
        if token.isdigit():
            return None, int(token)
        sign = self.take("+", "-")
        return token, int(sign + self.tokens.pop()) if sign else 0


@cache
def parse(text):
    return Parser(text).expr()


def declaration(text):
    """The name and the indices of `name[i, j]`, alone or on the left of an assignment."""
    name, *indices = re.findall(r"\w+", text.partition("=")[0])
    return name, indices


@dataclass(frozen=True)
class Scope:
    """The tensors that a formula may read, the sizes of all indices, and the values of those in scope."""

    tensors: dict
    sizes: dict = field(default_factory=dict)
    point: dict = field(default_factory=dict)


def evaluate(tree, scope):
    match tree:
        case ("number", value):
            return value
        case ("name", name):
            return np.float32(scope.point[name]) if name in scope.point else scope.tensors[name]
        case ("read", name, subscripts):
            return _padded(scope.tensors[name], [scope.point.get(i, 0) + offset for i, offset in subscripts])
        case ("call", "sum", [("name", index), body]):
            points = ({**scope.point, index: j} for j in range(scope.sizes[index]))
            return sum((evaluate(body, replace(scope, point=point)) for point in points), np.float32(0))
        case ("call", name, [body]) if name in ROW_REDUCTIONS:
            return ROW_REDUCTIONS[name](np.broadcast_to(evaluate(body, scope), scope.tensors["x"].shape))
        case ("call", name, arguments):
            return FUNCTIONS[name](*(evaluate(argument, scope) for argument in arguments))


def _padded(tensor, coordinates):
    inside = True
    for coordinate, size in zip(coordinates, tensor.shape, strict=True):
        inside = inside & (coordinate >= 0) & (coordinate < size)
    return np.where(inside, tensor[tuple(coordinate * inside for coordinate in coordinates)], 0)


def expression(text, inputs):
    """An `expr` over its inputs, in the order of the node's `in`."""
    tensors = dict(zip("xabcdefghijklmnopqrstuv", inputs, strict=False))
    with np.errstate(all="ignore"):
        return np.full_like(inputs[0], evaluate(parse(text), Scope(tensors)))


def assignment(text, tensors, sizes, dtype):
    """The name that `name[i, j] = body` assigns, and the body's value at every point."""
    name, indices = declaration(text)
    shape = [sizes[index] for index in indices]
    scope = Scope(tensors, sizes, dict(zip(indices, np.indices(shape, sparse=True), strict=True)))
    with np.errstate(all="ignore"):
        return name, np.full(shape, evaluate(parse(text.partition("=")[2]), scope), dtype)
