"""What the masks leave to the check of a finished value."""

import json
import re
import socket
import subprocess
import sys

import jsonschema
import pytest
from hypothesis import given, settings

from jaxir.schema import Grammar, building, find_breach, json_value, limits, matcher
from tests.schema.strategies import VALUES, record, schemas

INTEGER = {"type": "integer"}
UNIQUE = {"uniqueItems": True}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "message"),
    [
        (
            {"properties": {"a/b": UNIQUE}},
            {"a/b": [1, True, [1]]},
            {"a/b": [1, 1.0]},
            "uniqueItems at #/a~1b",
        ),
        ({"contains": INTEGER}, ["", 1], [""], "contains at #"),
        ({"allOf": [{"properties": {"a": True}}], "unevaluatedProperties": False}, {"a": 1}, {"b": 1}, "'b'"),
        ({"not": {"items": INTEGER}}, [1, ""], [1], "not at #"),
        ({"pattern": r"^(.)\1$"}, "aa", "ab", "pattern at #"),
        ({"pattern": "^(a{999}){999}|b"}, "b", "a", "pattern at #"),
        (
            {"patternProperties": {r"(.)\1": True}, "additionalProperties": False},
            {"aa": 1},
            {"ab": 1},
            "'ab'",
        ),
        ({"format": "regex"}, "a+", "(", "format at #"),
        ({"contains": {"format": "date"}}, ["2024-01-01"], ["today"], "contains at #"),
        ({"minItems": 1100}, [0] * 1100, [0] * 10, "minItems at #"),
        ({"items": {"multipleOf": 0.1}, **UNIQUE}, [0.3], [0.3, 0.3], "items 0 and 1"),
        ({"items": [{"minimum": 0, "exclusiveMinimum": True}], **UNIQUE}, [1], [1, 1], "uniqueItems"),
        ({**DRAFT_4, "items": {"$ref": "#"}, **UNIQUE}, [[], [[]]], [[0, 0]], "uniqueItems at #/0"),
    ],
)
def test_the_masks_allow_it_and_the_check_names_it(schema, valid, invalid, message):
    grammar = Grammar.from_schema(schema)
    assert grammar.accepts(json.dumps(valid))
    assert grammar._allows(json.dumps(invalid).encode())
    assert message in grammar._breach(json.dumps(invalid))
    assert not grammar.accepts(json.dumps(invalid))


def test_a_costly_pattern_leaves_steps_for_the_rest(monkeypatch):
    monkeypatch.setattr(sys.modules["jaxir.schema.regex"], "MAX_PATTERN_STEPS", 20_000)
    grammar = Grammar.from_schema({"pattern": "^(b?){9000}$"})
    assert grammar._allows(b'"a"')
    assert grammar.accepts('"bb"')


def test_branches_that_take_too_long_to_tell_apart(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEPS", 200_000)
    grammar = Grammar.from_schema({"oneOf": [{"type": "string", "const": f"{i % 149}"} for i in range(150)]})
    assert grammar._allows(b'"0"')
    assert list(filter(grammar.accepts, ['"0"', '"1"', '"149"'])) == ['"1"']


def test_undeclared_keys_that_must_differ():
    grammar = Grammar.from_schema({"minProperties": 2})
    assert grammar.accepts('{"a":1,"b":2}')
    assert "the same key twice" in grammar._breach('{"a":1,"a":2}')


def test_a_pattern_as_the_whole_format():
    assert list(
        filter(Grammar.from_schema(re.compile(r"(?i)(\w+)-\1")).accepts, ["ab-AB", "ab-a", "ab"])
    ) == ["ab-AB"]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(schemas())
def test_random_schemas_agree_with_the_plain_validator(schema):
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    for value in VALUES[::3]:
        assert (find_breach(schema, json.dumps(value)) is None) == is_valid(value), value


def test_only_the_costliest_parameter_is_loosened():
    schema = record(many={"items": INTEGER, "maxItems": 500}, day={"type": "string", "pattern": "^[1-7]$"})
    assert not building.compile_syntax(json_value(schema), True).checked
    table, checked = building.compile_syntax(json_value(schema), True, most_states=1000)
    assert checked
    assert len(table) <= 1000
    texts = [b'{"many":[1],"day":"1"}', b'{"many":[""]', b'{"many":[],"day":"8']
    assert [text for text in texts if matcher.read(table, matcher.Position(), text)] == texts[:1]


def test_a_loosened_recursive_union_stays_finite():
    branches = [record(tag={"const": tag * 40}, inner={"anyOf": [{"$ref": "#"}, INTEGER]}) for tag in "ab"]
    exact = building.compile_syntax(json_value({"anyOf": branches}), True).table
    table, checked = building.compile_syntax(
        json_value({"anyOf": branches}), True, most_states=len(exact) // 2
    )
    assert checked
    assert len(table) < len(exact)


SLOW, BAIT = "^(a+)+$", "a" * 60 + "!"
DOUBLING = {f"{i}": {"allOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(40)} | {"40": {}}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": SLOW}, BAIT),
        ({**DRAFT_4, "items": {"$ref": "#"}, "pattern": SLOW}, [BAIT]),
        ({"unevaluatedProperties": False, "patternProperties": {SLOW: True}}, {BAIT: 1}),
        ({"$defs": DOUBLING, "$ref": "#/$defs/0"}, 1),
    ],
)
def test_the_check_counts_its_steps(schema, value, monkeypatch):
    monkeypatch.setattr("jaxir.schema.check.BASE_STEPS", 20_000)
    assert "steps to check" in find_breach(schema, json.dumps(value))


def test_a_long_reply_fits_the_steps():
    schema = {"items": record(id=INTEGER, name={"pattern": "^[a-z ]+$"}), **UNIQUE}
    assert find_breach(schema, json.dumps([{"id": i, "name": "some words"} for i in range(1000)])) is None


def test_a_remote_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "cannot be checked" in find_breach(
            {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/a"}, "1"
        )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.slow
def test_the_libraries_are_imported_only_when_needed():
    program = "import sys, jaxir; jaxir.Grammar.from_schema(True).accepts('1'); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout.split()
    assert {"jsonschema", "referencing", "regex"}.isdisjoint(loaded)
