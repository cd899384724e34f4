"""Regular expressions, against `re` and `regex`."""

import json
import re
from decimal import Decimal
from itertools import product

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxir.schema import Grammar, limits
from jaxir.schema.backtracking import matches
from jaxir.schema.regex import compile_pattern

TEXTS = ["".join(letters) for size in range(1, 5) for letters in product("abA ", repeat=size)]
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)


def patterns(*forms):
    atoms = st.sampled_from(["a", "b", "A", " ", ".", "[^a]", "[a-b]", r"\w", r"\W", r"\b", r"\B", "^", "$"])
    forms = ["{}{}", "{}{}", "(?:{}|{})", "(?:{})*{}", "(?:{}){{1,2}}?{}", "(?i:{}){}", *forms]
    forms += ["(?={}){}", "(?!{}){}", "{}(?<={})", "{}(?<!{})"]
    return st.recursive(
        atoms, lambda inner: st.builds(str.format, st.sampled_from(forms), inner, inner), max_leaves=7
    )


@settings(derandomize=True, deadline=None, max_examples=150)
@given(patterns(), st.booleans())
def test_regular_patterns_are_exact(pattern, search):
    reference = regex.compile(pattern, regex.ASCII)  # `re` has no look-behind of varying width
    with limits.compiling():
        dfa, exact = compile_pattern(pattern, re.ASCII, search=search)
        assert exact
        assert list(filter(dfa.matches, TEXTS)) == list(
            filter(reference.search if search else reference.fullmatch, TEXTS)
        )


@settings(derandomize=True, deadline=None, max_examples=80)
@given(patterns(r"{}\1{}", "(?>{}){}", "(?:{})++{}", "(?(1){}|{})"), st.booleans())
def test_any_pattern_is_checked_exactly_and_masks_no_match(body, search):
    reference = regex.compile(pattern := f"([ab])?{body}", regex.ASCII)
    expected = list(filter(reference.search if search else reference.fullmatch, TEXTS[:84]))
    with limits.compiling():
        assert [text for text in TEXTS[:84] if matches(pattern, text, re.ASCII, search=search)] == expected
        assert all(map(compile_pattern(pattern, re.ASCII, search=search).dfa.matches, expected))


@pytest.mark.parametrize(
    "pattern",
    [r"\p{Lu}\p{Ll}", r"[\p{L}\d]\P{N}", r"[^\p{Script=Greek}]\pL", "(?i)[k-s]É", "(?i)ω[^é]", "(?m)^$\n^.$"],
)
def test_properties_and_case_beyond_ascii(pattern):
    texts = list(map("".join, product("aKſ\u212aéÉωΩ漢7½\n-", repeat=2)))
    grammar = Grammar.from_schema({"pattern": pattern})
    expected = list(filter(regex.compile(pattern).search, texts))
    assert not grammar._checked
    assert [text for text in texts if grammar.accepts(json.dumps(text))] == expected


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        (ZOD_EMAIL, ["a.b+c@d-e.org"], [".a@b.org", "a..b@c.org", "a@b"]),
        (r"^(?=.*\d)(?=.*[A-Z]).{8,20}$", ["passworD1"], ["password1", "pD1"]),
        (r"\bcat\b", ["a cat.", "cat→"], ["cats", "écat"]),
        (r"^(?!\d)(?!.*x$)", ["a"], ["1", "٣", "x\n"]),
        (r"^(?<year>\u{1F600})[^]\cJ[\w-.]$", ["😀\n\n-"], ["😀\n\n/"]),
        (r"^[]\]a][^]]\z", ["]b"], ["]]"]),
    ],
)
def test_patterns_in_use_are_masked_as_both_dialects_read_them(pattern, valid, invalid):
    grammar = Grammar.from_schema({"pattern": pattern})
    assert not grammar._checked
    assert [text for text in valid + invalid if grammar.accepts(json.dumps(text))] == valid


def test_pydantics_decimal():
    pydantic = pytest.importorskip("pydantic")

    class Price(pydantic.BaseModel):
        amount: Decimal = pydantic.Field(max_digits=4, decimal_places=2)

    grammar, (_, text) = (
        Grammar.from_schema(Price),
        Price.model_json_schema()["properties"]["amount"]["anyOf"],
    )
    assert not grammar._checked
    for amount in map("".join, product(["", "-", "0", "12", "."], repeat=4)):
        assert grammar.accepts(json.dumps({"amount": amount})) == bool(
            re.search(text.get("pattern", ""), amount)
        )


def test_a_long_run_of_letters_is_masked_in_ascii_and_checked_beyond_it():
    grammar = Grammar.from_schema({"pattern": r"^\p{L}{1,50}$"})
    assert len(grammar._table) < 4096
    assert list(filter(grammar.accepts, ['"Zoë漢"', '"a1"', '"a→"'])) == ['"Zoë漢"']
