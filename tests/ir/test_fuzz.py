"""Whatever the input, a parser returns or raises `JaxirError`. Any other exception fails the test."""

import copy
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from jaxir.errors import JaxirError
from jaxir.ir import check_tensors, digest, parse_document, parse_expr, parse_node, parse_recurrence
from tests.ir.documents import RECURRENCE, ROUTED, TURNS, WIDE, layers, shapes_of

fuzz = settings(derandomize=True, database=None, max_examples=200, deadline=2_000)

WORDS = ["x", "pos", "kv", "bank", "{i}", "rope", "turn_state", "per_layer", "apply", "name", "weight", "_"]
SCALARS = st.sampled_from([None, True, False, -1, 0, 1, 2, 0.5, 2**31, 1e300, "", "\ud800", *WORDS])
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2)
        | st.builds(layers, inner, inner)
    ),
    max_leaves=4,
)
PIECES = [*"+-*/^(),[]=xahejsn01. \n", "2e", "1e-3", "pi", "exp(", "max(", "sum(j,", "s[h,e]", "n[h+1]"]
BODIES = st.lists(st.sampled_from(PIECES), max_size=12).map("".join) | st.text(max_size=8)


def holds_or_refuses(action, holds):
    try:
        result = action()
    except JaxirError as error:
        message = str(error)
    else:
        assert holds(result)
        return
    assert 0 < len(message.encode()) < 1_000


def round_trips(parsed):
    again = parse_document(parsed.text)
    return again == parsed and hash(again.nodes) == hash(parsed.nodes)


def members(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from members(value[key])


@fuzz
@given(st.sampled_from([WIDE, ROUTED, TURNS]), st.integers(0, 10_000), VALUES, st.booleans())
def test_a_document_with_one_value_changed(base, choice, value, drop):
    source = copy.deepcopy(base)
    places = list(members(source))
    holder, key = places[choice % len(places)]
    if drop:
        del holder[key]
    else:
        holder[key] = value
    holds_or_refuses(lambda: parse_document(source), round_trips)
    holds_or_refuses(
        lambda: check_tensors(parse_document(source), shapes_of(base)), lambda result: not result
    )
    holds_or_refuses(lambda: digest(source), lambda result: len(result) == 64)


@fuzz
@given(st.integers(0, 1_500), st.integers(0, 20), st.binary(max_size=6), st.sampled_from(["utf-8", "utf-16"]))
def test_a_file_with_bytes_replaced(start, length, noise, encoding):
    data = json.dumps(ROUTED).encode(encoding)
    holds_or_refuses(lambda: parse_document(data[:start] + noise + data[start + length :]), round_trips)


@fuzz
@given(BODIES)
def test_an_expression(text):
    holds_or_refuses(lambda: parse_expr(text, 2), lambda tree: tree == parse_expr(f"({text})", 2))


@fuzz
@given(st.sampled_from(["", "y[", "y[h,e]=", "y[h,e]=s["]), BODIES)
def test_a_recurrence(start, rest):
    source = RECURRENCE | {"readout": start + rest}
    holds_or_refuses(lambda: parse_recurrence(parse_node(source)), lambda parsed: parsed.readout.target.size)
