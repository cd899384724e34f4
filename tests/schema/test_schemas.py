"""The host matcher, keyword by keyword."""

import itertools
import json
import re
import time
from fractions import Fraction
from typing import Literal

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxir.errors import SchemaError
from jaxir.schema import Grammar, building, json_value, limits
from tests.schema.strategies import VALUES, compact, schemas

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
PAIR = {"properties": {"why": STRING, "answer": INTEGER}, "required": ["answer"]}
TREE = {"type": "array", "items": {"$ref": "#"}}

CASES = {
    "any value": (
        True,
        ["null", "-1.5e+3", '{"a":[1, {"b": ""}]}'],
        ["", "01", "1.", "[1,]", " 1", "1 ", "{a:1}"],
    ),
    "one space at most": (True, ["[1, 2]", '{"a": 1, "b":2}'], ["[1,  2]", "[ 1]", '{"a" :1}', "[1,\n2]"]),
    "bounded digits": (INTEGER, ["1" + "0" * 19, "-7"], ["1" + "0" * 20, "00", "1.5", "1e3"]),
    "no second key by escape": (PAIR, ['{"answer":1,"\\u00e9":0}'], ['{"answer":1,"\\u0061nswer":""}']),
    "code points": (
        {"maxLength": 1},
        ['"\\t"', '"é"', '"😀"', '"\\ud83d\\uDE00"', '"\\u0041"', '"\\/"'],
        ['"\t"', '"ab"', '"\\n\\n"', '"😀a"', '"\\ud83d"', '"\\ude00"', '"\\x"'],
    ),
    "strict UTF-8": (
        STRING,
        [b'"\xf4\x8f\xbf\xbf"'],
        [b'"\xc0\x80"', b'"\xed\xa0\x80"', b'"\xf4\x90\x80\x80"'],
    ),
    "long strings": ({"minLength": 2, "maxLength": 9999}, [f'"{"é" * 9999}"'], ['"é"', f'"{"a" * 10000}"']),
    "two lengths": (
        {"anyOf": [{**STRING, "maxLength": 1}, {**STRING, "pattern": "^a+$", "maxLength": 3}]},
        ['"b"', '"aaa"'],
        ['"bb"', '"aaaa"'],
    ),
    "a pattern searches": ({"pattern": "b\\d$|^x"}, ['"ab1"', '"xy"'], ['"b1a"', '"yx"']),
    "classes in both dialects": ({"pattern": "^[\\w\\W]\\W$"}, ['"é€"'], ['"aé"']),
    "escaped constants": (
        {"enum": ['é"', 1.5, [None]]},
        ['"é\\""', '"\\u00e9\\""', "1.50", "[null]"],
        ["[]"],
    ),
    "an open bound survives rounding": ({"exclusiveMaximum": 1}, ["0.99", "1e-05"], ["0." + "9" * 19, "1e1"]),
    "bounds past the digits": ({"not": {"const": 1e-30}}, ["1", "0"], ["1e-30"]),
    "draft 4 bounds": ({"minimum": 1, "exclusiveMinimum": True}, ["1.01"], ["1", "1.0"]),
    "tuples": ({"prefixItems": [STRING], "items": INTEGER, "maxItems": 2}, ['["",1]'], ["[1]", '["",1,2]']),
    "depth": (TREE, ["[" * 96 + "]" * 96], ["[" * 97 + "]" * 97]),
    "alternatives that part late": (
        {"anyOf": [{"prefixItems": [{"items": kind}, kind]} for kind in (INTEGER, STRING)]},
        ["[[],1]", '[[],""]', "[[1],1]"],
        ['[[1],""]', '[[""],1]'],
    ),
    "overlapping oneOf": ({"oneOf": [INTEGER, {"minimum": 2}]}, ["1", "2.5"], ["2", "2.0", "1.5"]),
    "annotations": ({**INTEGER, "title": "t", "x-unit": {"not": 1}, "format": "int32"}, ["1"], ['"1"']),
    "JSON text": ('{"type": "null"}', ["null"], ["0"]),
    "a regular expression": (re.compile(r"(?s)\d{2}-."), ["12-\n", "00-é"], ["12-", '"12-a"', "12-ab"]),
    "choices": (["yes", "yes!", "né"], ["yes", "yes!", "né"], ["ye", '"yes"', ""]),
}


@pytest.mark.parametrize(("schema", "valid", "invalid"), CASES.values(), ids=CASES)
def test_accepts_only_what_is_valid(schema, valid, invalid):
    assert list(filter(Grammar.from_schema(schema).accepts, valid + invalid)) == valid


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("date", "2000-02-29", "1900-02-29"),
        ("time", "23:59:59.5+01:00", "23:59:59"),
        ("date-time", "2024-04-30T00:00:00Z", "2024-04-31T00:00:00Z"),
        ("duration", "P1DT2H", "PT"),
        ("email", "a.b+c@d-e.org", "a..b@c"),
        ("hostname", "a-b.c", "a-.c"),
        ("ipv4", "255.0.10.1", "256.0.0.1"),
        ("ipv6", "fe80::1:2", "1::2::3"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("uri", "https://u@a.b:80/c%20?d=e#f", "/relative"),
        ("uri-reference", "../a#b", "a b"),
        ("uri-template", "/a/{b}{?c,d}", "/a/{b"),
        ("json-pointer", "/a~1b/0", "/a~2"),
    ],
)
def test_formats(name, valid, invalid):
    grammar = Grammar.from_schema({"format": name})
    assert grammar.accepts(compact(valid))
    assert not grammar.accepts(compact(invalid))


def test_whitespace_can_be_forbidden():
    grammar = Grammar.from_schema(PAIR, whitespace=False)
    assert grammar.accepts('{"answer":1}')
    assert not grammar.accepts('{"answer": 1}')


@pytest.mark.parametrize("order", [list, reversed])
def test_chained_definitions_in_either_order(order):
    links = [("a", {"$ref": "#/$defs/b"}), ("b", {"$ref": "#/$defs/c", "minimum": 1}), ("c", INTEGER)]
    grammar = Grammar.from_schema({"$defs": dict(order(links)), "$ref": "#/$defs/a"})
    assert list(filter(grammar.accepts, ["0", "1", "1.5"])) == ["1"]


def test_a_pydantic_class_allows_no_extra_keys_unless_it_says_so():
    pydantic = pytest.importorskip("pydantic")

    class Tag(pydantic.BaseModel, extra="allow"):
        kind: Literal["a", "b"]

    class Item(pydantic.BaseModel):
        tag: Tag | None
        counts: dict[str, int]

    grammar = Grammar.from_schema(Item)
    assert grammar.accepts('{"tag":{"kind":"a","x":1},"counts":{"y":2}}')
    assert not grammar.accepts('{"tag":null,"counts":{},"x":1}')


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"a/b": {"uniqueItems": 1}}}, "uniqueItems at #/properties/a~1b"),
        ({"contains": {"items": {"type": "text"}}}, "type at #/contains/items"),
        ({"contains": True, "maxContains": "2"}, "contains at #: it must be a count"),
        ({"unevaluatedItems": {"$ref": "a.json"}}, r"\$ref at #/unevaluatedItems: .* remote"),
        ({"patternProperties": {r"(.)\1": {"minimum": []}}}, "minimum at #/patternProperties"),
        ({"pattern": "("}, "pattern at #: cannot read"),
        ({"pattern": r"\p{Elvish}"}, "pattern at #: .* not a property of Unicode"),
        ({"$ref": "https://example.com/a.json"}, r"\$ref at #: .* remote"),
        ({"$ref": "#/$defs/a"}, r"\$ref at #: .* not in the schema"),
        ({"$ref": "#"}, r"\$ref at #: it leads back"),
        ({"type": "text"}, "type at #"),
        ({"maxLength": "3"}, "maxLength at #"),
        ({"properties": {"a": 3}}, "#/properties/a is not a schema"),
        ({**INTEGER, "minimum": 1.2, "maximum": 1.8}, "maximum at #: .* unsatisfiable"),
        ({"type": "object", "properties": {"a": {"enum": []}}, "required": ["a"]}, "enum at #/properties/a"),
        ({**TREE, "minItems": 1}, "items at #: .* unsatisfiable"),
        (False, "unsatisfiable"),
        ("{", "not JSON"),
        ({"const": float("nan")}, "not JSON"),
        (object(), "not JSON"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        ([], "one or more strings"),
    ],
)
def test_refusals_name_the_keyword_and_its_place(schema, message):
    with pytest.raises(SchemaError, match=message):
        Grammar.from_schema(schema)


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {f"key {i}": True for i in range(3000)}},
        {"pattern": "^(a?){9000}$"},
        {"multipleOf": 997},
        {"oneOf": [{"const": i} for i in range(2000)]},
        {"allOf": [{"properties": {f"key {i}": {"type": "null"}}} for i in range(3000)]},
    ],
)
def test_a_costly_schema_runs_out_of_steps(schema, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEPS", 50_000)
    with pytest.raises(SchemaError, match="more than 50,000 steps"):
        Grammar.from_schema(schema)


def test_neither_the_clock_nor_earlier_schemas_change_what_a_schema_costs(monkeypatch):
    def steps(schema):
        with limits.compiling():
            building._Format(json_value(schema), whitespace=True).compile(limits.MAX_STATES)
            return limits._work.get().steps

    members = {"a": {"pattern": "^[é-ü]{3}x+$"}, "b": {"minimum": -7.25, "maximum": 1234.5}}
    schema = {"properties": members}
    first = steps(schema)
    for clock in ("monotonic", "perf_counter", "process_time", "time"):
        monkeypatch.setattr(time, clock, itertools.count(step=3600).__next__)
    again = steps(schema)
    monkeypatch.undo()
    assert again == first
    monkeypatch.setattr(limits, "MAX_STEPS", first)
    assert Grammar.from_schema(schema).accepts('{"a":"éééx"}')
    monkeypatch.setattr(limits, "MAX_STEPS", first - 1)
    with pytest.raises(SchemaError, match="steps"):
        Grammar.from_schema(schema)


DECIMALS = st.integers(-12_000, 12_000).map(lambda n: n / 100)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(DECIMALS, DECIMALS, st.booleans(), st.sampled_from([None, 0.25, 1, 3]), st.lists(DECIMALS))
def test_number_ranges_agree_with_arithmetic(low, high, exclusive, step, others):
    names = ["exclusiveMinimum", "exclusiveMaximum"] if exclusive else ["minimum", "maximum"]
    low, high = sorted([low, high])
    grammar = Grammar.from_schema(
        dict(zip(names, [low, high], strict=True)) | ({"multipleOf": step} if step else {})
    )
    for value in [low, high, round(low), round(high), round(low + 0.01, 2), round(high + 0.001, 3), *others]:
        inside = low < value < high if exclusive else low <= value <= high
        divisible = not step or Fraction(repr(value)) % Fraction(step) == 0
        assert grammar.accepts(repr(value)) == (inside and divisible), value


@settings(derandomize=True, deadline=None, max_examples=200)
@given(schemas())
def test_random_schemas_agree_with_a_validator(schema):
    validator = jsonschema.Draft202012Validator(schema)
    try:
        accepts = Grammar.from_schema(schema).accepts
    except SchemaError as error:
        assert "unsatisfiable" not in str(error) or not any(map(validator.is_valid, VALUES))  # noqa: PT017
        return
    for value in VALUES:
        orders = [value, dict(reversed(value.items()))] if isinstance(value, dict) else [value]
        assert any(accepts(json.dumps(order)) for order in orders) == validator.is_valid(value), value
