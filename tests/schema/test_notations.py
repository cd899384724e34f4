"""Values in other notations than JSON."""

import json

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings

from jaxir.errors import SchemaError
from jaxir.schema import Grammar, json_value
from tests.schema.notations import BRACES, ELEMENTS, END, PYTHON, WRITERS, elements
from tests.schema.strategies import VALUES, schemas

STRING = {"type": "string"}


def call(notation, member):
    schema = {"type": "object", "properties": {"x": member}, "required": ["x"], "additionalProperties": False}
    return Grammar(json_value(schema, any_order=True, notation=notation))


@pytest.mark.parametrize(("notation", "write"), WRITERS.values(), ids=WRITERS)
@settings(derandomize=True, deadline=None, max_examples=25)
@given(schemas())
def test_random_schemas_agree_with_a_validator(notation, write, schema):
    valid = list(filter(jsonschema.Draft202012Validator(schema).is_valid, VALUES))
    try:
        grammar = call(notation, schema)
    except SchemaError:
        assert not valid
        return
    for value in VALUES:
        orders = [value, dict(reversed(value.items()))] if isinstance(value, dict) else [value]
        accepted = any(grammar.accepts(write({"x": order})) for order in orders)
        is_valid = any(value is each for each in valid)
        assert accepted == is_valid or (accepted and grammar._checked), value


@pytest.mark.parametrize(
    ("member", "valid", "invalid"),
    [
        (STRING, ["", "a\n</param", '"quoted"', "[1"], [f"a{END}b"]),
        ({"type": ["string", "null"]}, ["red", None, "nullable"], []),
        ({"type": "boolean"}, [True, "false"], ["TRUE", "yes"]),
        ({"enum": ["a\nb", "12", 3, None]}, ["a\nb", 12, 3, "null"], ["a", 1, '"12"']),
        ({**STRING, "pattern": "^[a-z\n]+$"}, ["a\nb\n", "\n"], ["", "A", "a\n<"]),
        ({**STRING, "minLength": 2, "maxLength": 3}, ["é\n<", "😀😀😀"], ["é", "a\n</", "abcd"]),
        ({"type": ["string", "integer"], "maxLength": 2}, ["ab", 12345], ["abc", "123a"]),
        ({"type": ["string", "array"], "format": "date"}, ["2024-02-29", [1, "a"]], ["2023-02-29", "[1"]),
        ({"type": ["string", "array"], "maxLength": 5, "items": {"maxLength": 1}}, [["a"]], [["ab"]]),
        ({}, ["{", {"a": [None]}, 1.5], []),
        ({"type": "object"}, [{"a": {"b": "c"}}], ["{a: 1}", "text"]),
    ],
)
def test_bare_text_is_taken_if_any_reading_is_valid(member, valid, invalid):
    grammar = call(ELEMENTS, member)
    assert [value for value in valid + invalid if grammar.accepts(elements({"x": value}))] == valid


def test_python_strings_take_either_quote():
    valid = [r"(x='it\'s')", '(x="it\'s")', "(x='a\n\"b\"')"]
    assert list(filter(call(PYTHON, STRING).accepts, [*valid, "(x='it's')", "(x='a\")"])) == valid


def test_a_bare_key_comes_once_however_it_is_written():
    grammar = Grammar(json_value({"properties": {"a": True}}, notation=BRACES))
    assert grammar.accepts('{first name:1,<|"|>a<|"|>:2,ab:3}')
    assert not grammar.accepts('{a:1,<|"|>a<|"|>:2}')


def test_a_notation_survives_the_trip_to_another_process():
    syntax = json_value({"type": "object"}, notation=ELEMENTS)
    np.testing.assert_array_equal(Grammar(json.loads(json.dumps(syntax)))._table, Grammar(syntax)._table)
