"""Formats made with the combinators."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxir.errors import SchemaError
from jaxir.schema import Grammar, choice, commit, json_value, optional, regex, repeat, sequence, until


def accepted(syntax, texts):
    return list(filter(Grammar(syntax).accepts, texts))


def test_sequence_choice_optional_and_repeat():
    syntax = sequence(optional("-"), choice("a", "ab"), repeat(sequence(",", regex(r"\d+"))))
    assert accepted(syntax, ["a", "-ab,1,23", "ab,", "--a", "b"]) == ["a", "-ab,1,23"]


def test_each_value_has_its_own_root_and_may_be_closed():
    def call(name, kind):
        schema = {"properties": {"x": {"$ref": "#/$defs/x"}}, "$defs": {"x": {"type": kind}}}
        return sequence(name, json_value(schema, closed=True))

    valid = ['f{"x":1}', 'g{"x":{"any":1}}']
    texts = [*valid, 'g{"x":1}', 'f{"x":1,"y":2}']
    assert accepted(choice(call("f", "integer"), call("g", "object")), texts) == valid


def test_what_follows_depends_on_which_value_held():
    small, even = (
        json_value({"type": "integer", "maximum": 5}),
        json_value({"type": "integer", "multipleOf": 2}),
    )
    syntax = choice(sequence(small, "s"), sequence(even, "e"))
    assert accepted(syntax, ["4s", "4e", "3s", "3e", "12s", "12e"]) == ["4s", "4e", "3s", "12e"]


@settings(derandomize=True, deadline=None)
@given(st.text("ab", min_size=1, max_size=5), st.lists(st.text("ab!", max_size=12)), st.booleans())
def test_the_constraint_starts_at_the_first_marker(marker, texts, may_end):
    grammar = Grammar(until(marker, then="!", may_end=may_end))
    for text in texts + [text + marker + "!" for text in texts]:
        _, found, rest = text.partition(marker)
        assert grammar.accepts(text) == (rest == "!" if found else may_end), text


def test_a_commitment_drops_the_other_readings():
    syntax = choice(until("<a>", commit("1")), until("<b>", commit("2")))
    assert accepted(syntax, ["x<a>1", "<b>2", "<a><b>2", "<b><a>1"]) == ["x<a>1", "<b>2"]


def test_free_text_takes_any_bytes():
    assert Grammar(sequence(until("é"), until(None, may_end=True))).accepts(b"\xff\0\xc3" + "é\n".encode())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: choice("{x", json_value(True)), "both a JSON value and other text"),
        (lambda: until(""), "empty"),
        (lambda: until(None), "unsatisfiable"),
        (choice, "nothing to choose"),
        (lambda: regex("a^b"), "matches nothing"),
        (lambda: "\ud800", "not valid Unicode"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(SchemaError, match=message):
        Grammar(make())
