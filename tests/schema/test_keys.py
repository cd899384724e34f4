"""The order of keys, and that each comes once."""

import json
import random
from itertools import permutations, product

import pytest

from jaxir.schema import Grammar, choice, json_value, objects, sequence
from tests.schema.strategies import record

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
SERVER_STATES = 16_384


def written(keys):
    return "{" + ",".join(f'"{key}":1' for key in keys) + "}"


@pytest.mark.parametrize("any_order", [False, True])
@pytest.mark.parametrize("required", [[], ["b"], ["b", "a"], ["a", "ab", "abc", "b"]])
@pytest.mark.parametrize("bounds", [{}, {"minProperties": 2, "maxProperties": 4}])
def test_every_sequence_of_keys(required, any_order, bounds):
    names = ["a", "ab", "abc", "b"]
    schema = {"properties": dict.fromkeys(names, INTEGER), "required": required, **bounds}
    grammar = Grammar(json_value(schema, closed=True, any_order=any_order))
    for keys in (keys for size in range(6) for keys in product(names, repeat=size)):
        present = [key for key in keys if key in required]
        in_order = (sorted(present) if any_order else present) == sorted(required)
        sized = len(keys) >= bounds.get("minProperties", 0)
        assert grammar.accepts(written(keys)) == (in_order and sized and len(set(keys)) == len(keys)), keys


def test_undeclared_keys_wait_for_the_required_ones_unless_any_order_will_do():
    schema = {"properties": {"age": INTEGER, "name": INTEGER}, "required": ["name"]}
    ordered, free = Grammar.from_schema(schema), Grammar(json_value(schema, any_order=True))
    for keys in permutations(["age", "name", "ages"]):
        assert ordered.accepts(written(keys)) == (keys.index("name") < keys.index("ages"))
        assert free.accepts(written(keys))
    assert not ordered.accepts(written(["age", "name", "age"]))


def test_a_key_that_only_another_key_requires_comes_at_any_place():
    grammar = Grammar.from_schema(
        {"properties": dict.fromkeys("abc", True), "dependentRequired": {"c": ["a"]}}
    )
    assert all(grammar.accepts(written(keys)) for keys in permutations("abc"))
    assert not grammar.accepts(written("cb"))


def test_each_level_of_a_recursive_object_has_keys_of_its_own():
    grammar = Grammar.from_schema({"properties": {"a": {"$ref": "#"}, "b": {"$ref": "#"}}})
    assert grammar.accepts('{"b":{"a":{"a":1},"b":1},"a":{"b":{},"a":{}}}')
    assert not grammar.accepts('{"b":{"a":{"b":1},"a":1}}')
    assert not grammar.accepts('{"a":{"b":1},"a":1}')


def test_a_recursive_union_is_told_apart_by_its_tag():
    sum_of = record(kind={"const": "sum"}, left={"$ref": "#"}, right={"$ref": "#"})
    grammar = Grammar.from_schema({"anyOf": [sum_of, record(kind={"const": "leaf"})]})
    assert grammar.accepts('{"kind":"sum","left":{"kind":"leaf"},"right":{"kind":"leaf"}}')
    assert not grammar.accepts('{"kind":"sum","left":{"kind":"leaf"}}')


def test_an_alternative_that_is_too_small_for_its_least_size_hides_no_other():
    small = {"properties": {"a": True}, "minProperties": 2}
    assert Grammar(json_value({"anyOf": [small, record(a=INTEGER)]}, closed=True)).accepts('{"a":1}')


def test_what_follows_an_object_depends_on_the_keys_that_it_had():
    grammar = Grammar(choice(*(sequence(json_value({"required": [key]}), key) for key in "abc")))
    for keys, last in product(["", "a", "ca", "bc", "cba"], "abc"):
        assert grammar.accepts(written(keys) + last) == (last in keys)


def test_states_grow_with_the_keys_and_not_with_their_subsets():
    names = [f"{random.Random(i).randbytes(6).hex()}_option" for i in range(109)]
    large = {"type": "object", "properties": dict.fromkeys(names, INTEGER)}
    tools = [large, *(record(**dict.fromkeys(names[i : i + 8], STRING)) for i in range(20))]
    calls = [
        sequence(f"tool{i}:", json_value(each, closed=True, any_order=True)) for i, each in enumerate(tools)
    ]
    grammar = Grammar(choice(*calls))
    assert len(grammar._table) < SERVER_STATES / 2
    assert not grammar._checked
    assert grammar.accepts("tool0:" + written(reversed(names)))
    assert not any(grammar.accepts("tool0:" + written([*names[:100], name])) for name in names[:100:9])


@pytest.mark.parametrize("any_order", [False, True])
def test_open_alternatives_do_not_multiply(any_order):
    branches = [
        {"properties": {f"key{i}": STRING, "id": INTEGER}, "required": [f"key{i}"]} for i in range(12)
    ]
    grammar = Grammar(json_value({"anyOf": branches}, any_order=any_order))
    assert len(grammar._table) < SERVER_STATES / 4
    assert not grammar._checked
    assert grammar.accepts('{"id":1,"key3":"","key4":4}')


def test_keys_past_those_that_the_stack_holds_are_left_to_the_check(monkeypatch):
    monkeypatch.setattr(objects, "MAX_KEYS", 2)
    names = list("abcd")
    grammar = Grammar.from_schema(record(**dict.fromkeys(names, True)))
    assert grammar.accepts(json.dumps(dict.fromkeys(names)))
    assert not grammar.accepts(json.dumps(dict.fromkeys(names[:-1])))
