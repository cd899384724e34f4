import itertools

import numpy as np
import pytest
from scipy import stats

from jaxir.evaluate.accuracy import accuracy, paired_difference
from jaxir.evaluate.batch.gold import Gold
from jaxir.evaluate.batch.rows import Numeral, Row, Struct


def row(gold, form="json", **fields):
    return Row(1, 1, {"gold": gold, **fields}, form=form, headings={"gold": "gold"} if form != "json" else {})


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("Paris ", [" Paris\n"], ["paris", "Paris.", '"Paris"']),
        ("007", ["007"], ["7"]),
        (42.0, ["42", "42.0", "4.2e1"], ["42.1", '"42"', "42 apples", ""]),
        (1, ["1"], ["true"]),
        (2**60 + 1, [str(2**60 + 1)], [str(2**60)]),
        (Numeral("19.90"), ["19.9", "19.90"], ["19"]),
        (False, ["false", "No"], ["0", "yes", "maybe"]),
        (["NYC", 5], ["NYC", "5", '["NYC", 5]'], ["N"]),
    ],
)
def test_text(gold, right, wrong):
    assert Gold("gold").grade(row(gold), right + wrong, False) == [True] * len(right) + [False] * len(wrong)


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("42.0", ["42", "42.0"], ["42.1"]),
        ("007", ["007"], ["7"]),
        ("2.000", ["2.000"], ["2", "2000"]),
        ("TRUE", ["TRUE", "true", "yes"], ["no"]),
        ("['NYC' 'New York']", ["NYC", "New York"], ["NYCNew York"]),
    ],
)
def test_a_cell_of_csv_is_also_what_it_spells(gold, right, wrong):
    found = Gold("gold").grade(row(gold, "csv"), right + wrong, False)
    assert found == [True] * len(right) + [False] * len(wrong)


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (
            {"a": 1, "b": [True]},
            ['{"b":[true], "a":1.0}'],
            ['{"a":1,"b":[1]}', '{"a":1}', '{"a":1,"b":[true]'],
        ),
        ('{"a": "é"}', ['{"a":"\\u00e9"}'], ['{"a":"e"}']),
        ("red", ['"red"', "red"], ['"blue"', "null"]),
        ("TRUE", ["true"], ["1"]),
        (7, ["7"], ['"7"']),
        (["a", "b"], ['["a","b"]'], ['"a"', '["b","a"]']),
        ({"a": None}, ['{"a":null}'], ["{}"]),
        (Struct(a=1, b=None), ['{"a":1}', '{"a":1,"b":null}'], ['{"a":1,"c":null}', "{}"]),
    ],
)
def test_json(gold, right, wrong):
    assert Gold("gold").grade(row(gold), right + wrong, True) == [True] * len(right) + [False] * len(wrong)


@pytest.mark.parametrize(
    ("choices", "golds", "form", "expected"),
    [
        ([" x", " y", " z"], [0, 2.0, "1", "C", "(b)", "y"], "json", [0, 2, 1, 2, 1, 1]),
        (["x", "y"], [[0, 1], None, ""], "json", [{0, 1}, None, None]),
        (["x", "y"], ["1", "2", "B"], "parquet", [0, 1, 1]),
        (["5", "1", "9"], [1, 9], "json", [1, 2]),
        (["1", "0"], [0, 1], "json", [0, 1]),
        (["1", "0"], ["0", "1"], "csv", [0, 1]),
        (["1", "0"], ["0", "1"], "json", [1, 0]),
        (["B", "A", "O"], ["A", "O"], "json", [1, 2]),
        (["B", "A", "O"], ["A", "C"], "json", [0, 2]),
        ([" yes", " no"], [True, False, "False"], "json", [0, 1, 1]),
        (["x", "y", "x"], [0], "json", [{0, 2}]),
    ],
)
def test_a_column_shows_how_it_names_choices(choices, golds, form, expected):
    gold, rows = Gold("gold"), [row(each, form, choices=choices) for each in golds]
    gold.learn(rows)
    assert [gold.choices(each, choices) for each in rows] == [{e} if type(e) is int else e for e in expected]


def test_a_reply_may_name_a_choice_that_is_data():
    asked = Row(1, 1, {"gold": 1}, data={"choices": ["1", "Paris", "Rome"]})
    replies = ['"B"', "B", "Paris", "A", "1", "Rome", "no idea"]
    assert Gold("gold").grade(asked, replies, True) == [True] * 3 + [False] * 4


@pytest.mark.parametrize(("correct", "count"), [(0, 1), (0, 50), (186, 297), (9, 9)])
def test_the_interval_is_wilsons(correct, count):
    expected = stats.binomtest(correct, count).proportion_ci(method="wilson")
    assert accuracy(correct, count) == pytest.approx((correct / count, *expected, count))


@pytest.mark.parametrize(("wins", "loses"), [(0.01, 0.0), (0.05, 0.05), (0.05, 0.2), (0.3, 0.1)])
def test_the_paired_interval_covers_the_truth(wins, loses):
    count, covered = 40, 0
    outcomes = [
        (a, b, count - a - b) for a, b in itertools.product(range(count + 1), repeat=2) if a + b <= count
    ]
    chances = stats.multinomial.pmf(outcomes, count, [wins, loses, 1 - wins - loses])
    for each, chance in zip(outcomes, chances, strict=True):
        found = paired_difference(np.repeat([1.0, 0, 1], each), np.repeat([0.0, 1, 1], each))
        covered += chance * (found.low <= wins - loses <= found.high)
    assert 0.94 < covered < (0.99 if loses > 0.05 else 1.01)


def test_only_questions_that_both_answered_are_paired():
    found = paired_difference(np.array([1, np.nan, 0, 1]), np.array([0, 1, np.nan, 1]))
    assert (found.value, found.questions) == (0.5, 2)
    assert paired_difference(np.array([np.nan]), np.array([1.0])) is None
