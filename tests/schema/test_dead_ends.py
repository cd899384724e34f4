"""Every position that the masks allow can still be finished. On a shallow stack, all can be visited."""

from collections import defaultdict

import pytest
from hypothesis import given, settings

from jaxir.errors import SchemaError
from jaxir.ops.grammar.layout import END
from jaxir.schema import Grammar, json_value, machine, matcher, table
from tests.schema.notations import BRACES, ELEMENTS
from tests.schema.strategies import record, schemas

SELF, NULL = {"$ref": "#"}, {"type": "null"}
DEEP = record(a=record(b=NULL))


def closed(required=(), least=0, **properties):
    return record(**properties) | {"required": [*required], "minProperties": least}


def dead_ends(syntax, depth, alphabet=None):
    with pytest.MonkeyPatch.context() as patch:
        for module in machine, table:
            patch.setattr(module, "DEPTH", depth)
        moves = Grammar(syntax, whitespace=False)._table
    alphabet = alphabet or moves[:, :0x80].any(0).nonzero()[0].tolist()
    texts, sources = {matcher.Position(): b""}, defaultdict(list)
    for position in (queue := list(texts)):
        for byte in alphabet:
            if after := matcher.step(moves, position, byte):
                sources[after].append(position)
                if after not in texts:
                    texts[after] = texts[position] + bytes([byte])
                    queue.append(after)
    finishing = [position for position in texts if matcher.step(moves, position, END)]
    while finishing:
        if texts.pop(position := finishing.pop(), None) is not None:
            finishing += sources[position]
    return list(texts.values())


@pytest.mark.parametrize("depth", [7, 8])
@pytest.mark.parametrize("any_order", [False, True])
@pytest.mark.parametrize(
    "schema",
    [
        closed(ab=SELF, ac=NULL),
        closed(["b"], a=SELF, b=record(c=NULL)),
        closed(least=2, a=NULL, b=record(c=NULL), c=SELF),
        closed(least=1, a=SELF, b=DEEP) | {"maxProperties": 1},
        {"anyOf": [record(t={"const": "sum"}, x=SELF), record(t={"const": "s"})]},
        {"anyOf": [closed(["a"], a=SELF, b=NULL), closed(["b"], a=NULL, b=NULL)]},
        {"oneOf": [closed(["a"], a=NULL, b=SELF), closed(["b"], a=NULL, b=SELF)]},
    ],
)
def test_recursive_objects(schema, any_order, depth):
    assert dead_ends(json_value(schema, any_order=any_order), depth) == []


@pytest.mark.parametrize("notation", [BRACES, ELEMENTS])
def test_raw_text(notation):
    bounded = {"type": ["string", "null"], "pattern": "^[a<\n]*b$", "maxLength": 4}
    schema = closed(["a"], a=bounded, ab={"type": "string"}, b=closed(a=NULL))
    assert dead_ends(json_value(schema, any_order=True, notation=notation), 4) == []


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=40)
@given(schemas())
def test_random_schemas(schema):
    try:
        assert dead_ends(json_value(schema), 3, '{}[]":,0123456789+-.abcnultrefsé'.encode()) == []
    except SchemaError as error:
        assert "unsatisfiable" in str(error)  # noqa: PT017
