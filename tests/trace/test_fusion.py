import pytest

from jaxir.ir import parse_document
from jaxir.trace.planner import make_plan
from tests.reference import published
from tests.reference.weights import random_weights


def deferred(also_read=None):
    """The names that deferred steps write, if the head reads one more value."""
    document = published.published("pk_llama")
    shapes = {name: array.shape for name, array in random_weights(document, 0).items()}
    if also_read:
        document["head"]["nodes"].append({"op": "relu", "in": [also_read], "out": "extra"})
    plan = make_plan(parse_document(document), shapes)
    return [name for step, _ in plan.steps() if step.deferred for name in step.outputs]


def test_norms_gates_and_sums_join_the_products():
    assert deferred() == ["h", "o", "h2", "g", "gu", "f"]


@pytest.mark.parametrize(("name", "lost"), [("o", {"o"}), ("h2", {"h2"}), ("gu", {"g", "gu"})])
def test_a_value_with_a_second_reader_is_computed(name, lost):
    assert set(deferred()) - set(deferred(name)) == lost
