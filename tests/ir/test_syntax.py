"""The grammars of `expr` and `recurrence`."""

import numpy as np
import pytest

from jaxir.ir import (
    Assignment,
    Call,
    Chain,
    Declaration,
    Index,
    Input,
    Number,
    Read,
    Subscript,
    Sum,
    parse_expr,
    parse_node,
    parse_recurrence,
)
from tests.ir.documents import RECURRENCE, refused

X, A, TWO = Input(0), Input(1), Number(2.0)


@pytest.mark.parametrize(
    ("text", "tree"),
    [
        ("x - a\t+ 2", Chain(X, (("-", A), ("+", TWO)))),
        ("x + a / 2", Chain(X, (("+", Chain(A, (("/", TWO),))),))),
        ("x * (a * 2)", Chain(X, (("*", Chain(A, (("*", TWO),))),))),
        ("-x^2", Call("neg", (Call("pow", (X, TWO)),))),
        ("x^a^2", Call("pow", (X, Call("pow", (A, TWO))))),
        ("x^-a", Call("pow", (X, Call("neg", (A,))))),
        ("where (x, rowsum(a), 2.)", Call("where", (X, Call("rowsum", (A,)), TWO))),
        ("v", Input(22)),
        ("pi", Number(float(np.float32(np.pi)))),
    ],
)
def test_the_tree_of_an_expression(text, tree):
    assert parse_expr(text, 23) == tree


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (".5", 0.5),
        ("1.5E+3", 1500),
        ("0.1", np.float32(0.1)),
        ("1e-99999999999999999999", 0),
        # 16777217 and 16777219 lie halfway between f32s, and a double cannot tell these from them.
        ("16777217", 16777216),
        ("16777217.00000000000000001", 16777218),
        ("16777219", 16777220),
        ("16777218.99999999999999999", 16777218),
        (str(2**128 - 2**103 - 1), np.finfo(np.float32).max),
    ],
)
def test_a_literal_is_rounded_once(text, value):
    assert parse_expr(text, 1) == Number(float(value))


@pytest.mark.parametrize(
    ("text", "column"),
    [
        *[("", 1), ("x +", 4), ("(x", 3), ("x)", 2), ("+x", 1), ("x ** 2", 4), ("2x", 2), ("x[0]", 2)],
        *[("2e", 1), ("x + 2e+", 5), ("1e39", 1), (".", 1), ("٣", 1), ("x\n", 2)],
        *[("b", 1), ("xa", 1), ("exp", 1), ("x(a)", 1), ("sum(x, a)", 1), ("max(x)", 1), ("exp(x, a)", 1)],
    ],
)
def test_a_faulty_expression_names_its_column(text, column):
    with refused("9", f"column {column}:"):
        parse_expr(text, 2)


@pytest.mark.parametrize(
    ("before", "core", "after", "most"),
    [
        ("(", "-x", ")", 39),
        ("(", "x", ")", 39),
        ("-", "x", "", 196),
        ("abs(", "x", ")", 39),
        ("x^", "x", "", 98),
    ],
)
def test_depth_is_counted_in_grammar_rules(before, core, after, most):
    assert parse_expr(before * most + core + after * most, 1)
    with refused("9", "limit of 200"):
        parse_expr(before * (most + 1) + core + after * (most + 1), 1)


def test_a_long_chain_stays_flat():
    assert parse_expr("x" + "+x" * 8_000, 1) == Chain(X, (("+", X),) * 8_000)


def test_the_structure_of_a_recurrence():
    parsed = parse_recurrence(parse_node(RECURRENCE))
    h, e, j = (Subscript(name, 0) for name in "hej")
    assert parsed.sizes == {"h": 2, "e": 4, "j": 4}
    assert [declared.name for declared in parsed.inputs] == ["u", "w"]
    assert parsed.weights == (Declaration("A", ("h", "e"), (2, 4)),)
    assert parsed.init == (Assignment(Declaration("s", ("h", "e"), (2, 4)), Read("A", (h, e))),)
    assert parsed.let[0].body == Sum("j", Chain(Read("u", (h, j)), (("*", Read("w", (h, j))),)))
    assert parsed.update[0].body.first.rest == (("*", Read("s", (h, Subscript("e", -1)))),)
    quotient = Chain(Read("s", (h, e)), (("/", Read("n", (Subscript(None, 0),))),))
    assert parsed.readout.body == Chain(quotient, (("+", Index("e")),))


def test_a_declaration_may_repeat_an_index():
    parsed = parse_node(RECURRENCE | {"weights": {" A [e, e]": "square"}})
    assert parse_recurrence(parsed).weights[0].shape == (4, 4)
    assert parsed.tensors == {"weights.A": "square"}


@pytest.mark.parametrize(
    ("rule", "changes", "words"),
    [
        ("31", {"inputs": ["u[h,e]"]}, "inputs has 1 entries, but in has 2"),
        ("31", {"inputs": ["u[h,e]", "w[h,e] = 1"]}, "inputs[1], column 8"),
        ("31", {"inputs": ["u[h,e]", "w[]"]}, "expected a name"),
        ("31", {"weights": {"A[h,e]": 1}}, "weights.A[h,e]"),
        ("31", {"index": {"h": 2, "e": 4, "j": 4, "a b": 1}}, "identifier"),
        ("31", {"index": {"h": 2, "e": 4, "j": 4, "per_layer": 1}}, "reserved"),
        ("31", {"update": []}, "update"),
        ("31", {"readout": ["y[h] = 1"]}, "readout"),
        ("31", {"readout": "y[h]"}, 'expected "="'),
        ("31", {"readout": "y[h] = rowsum(n[h])"}, "rowsum"),
        ("31", {"readout": "y[h] = n[h + 1.0]"}, "integer"),
        ("31", {"readout": "y[h] = n[-1]"}, "integer"),
        ("31", {"readout": "y[h] = sum"}, "reserved"),
        ("31", {"readout": "max[h] = 1"}, "reserved"),
        ("31", {"readout": "j[h] = 1"}, "declared twice"),
        ("31", {"readout": "s[h] = 1"}, "declared twice"),
        ("31", {"readout": "y[h] = " + "-" * 197 + "1"}, "limit of 200"),
        ("32", {"inputs": ["u[h,e]", "w[h,z]"]}, '"z" is not declared'),
        ("32", {"init": ["s[h,e] = u[h,e]"]}, 'init[0], column 10: "u"'),
        ("32", {"let": ["p[h] = r[h]", "r[h] = 1"]}, '"r" is not a tensor'),
        ("32", {"let": ["p[h] = p[h]"]}, '"p" is not a tensor'),
        ("32", {"readout": "y[h] = y[h]"}, '"y" is not a tensor'),
        ("32", {"readout": "y[h] = s[h]"}, "rank 2"),
        ("32", {"readout": "y[h] = n"}, "not an index in scope"),
        ("32", {"readout": "y[h] = sum(j, 1) + j"}, "not an index in scope"),
        ("32", {"readout": "y[h] = sum(h, 1)"}, "already in scope"),
        ("32", {"readout": "y[h,h] = 1"}, "already in scope"),
        ("33", {"init": ["p[h] = 1"]}, "not a tensor that update assigns"),
        ("33", {"init": ["n[h] = 1", "n[h] = 2"]}, "assigned twice"),
        ("33", {"init": ["n[e] = 1"]}, "shape [2]"),
    ],
)
def test_a_faulty_recurrence(rule, changes, words):
    with refused(rule, "(recurrence)", words):
        parse_node(RECURRENCE | changes)
