"""Grammars through the engine. The model is random, so only the masks can make its output valid."""

import json
import re
from typing import Literal

import jax
import jsonschema
import numpy as np
import pydantic
import pytest

import jaxir
from tests.support import models
from tests.support.compilations import compilations

SHORT = {"type": "string", "maxLength": 6}
SCHEMAS = [
    {
        "type": "object",
        "properties": {"why": SHORT, "answer": {"type": "boolean"}},
        "required": ["why", "answer"],
        "additionalProperties": False,
    },
    {
        "type": "array",
        "items": {"type": "integer", "minimum": -5, "maximum": 300},
        "minItems": 2,
        "maxItems": 4,
    },
    {"enum": ["red", 7, None, {"a": [1]}]},
    {"type": "string", "pattern": "^[a-f]{3}-[0-9]{2}$"},
    {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}]},
    {"type": "string", "format": "date"},
    {"type": "string", "minLength": 1, "maxLength": 1},
]
DRAW = {"temperature": 1.5, "max_tokens": 200}


def assert_valid(out, schema):
    assert out.finish_reason == "stop"
    jsonschema.validate(json.loads(out.text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("seed", range(4))
def test_each_row_has_its_own_schema_or_none_and_gives_what_it_gives_alone(tiny, seed):
    schemas = [*SCHEMAS, None]
    batch = tiny.generate_batch(["go"] * 8, schema=schemas, seed=seed, **DRAW)
    assert batch == [tiny.generate("go", schema=schema, seed=seed, **DRAW) for schema in schemas]
    for out, schema in zip(batch, SCHEMAS, strict=False):
        assert_valid(out, schema)
    assert list(json.loads(batch[0].text)) == ["why", "answer"]
    streamed = tiny.stream("go", schema=SCHEMAS[0], seed=seed, **DRAW)
    assert "".join(chunk.text for chunk in streamed) == batch[0].text


def test_pydantic_classes_patterns_and_choices(tiny):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        legs: int = pydantic.Field(ge=0, le=8)

    text = tiny.generate("go", schema=Pet, seed=0, **DRAW).text
    assert json.loads(text).keys() == {"kind", "legs"}
    Pet.model_validate_json(text)
    assert re.fullmatch(r"x\d{3}", tiny.generate("go", schema=re.compile(r"x\d{3}", re.ASCII)).text)
    assert {out.text for out in tiny.generate_batch(["a", "b"], schema=["yes", " no"])} <= {"yes", " no"}
    assert_valid(
        tiny.chat([{"role": "user", "content": "go"}], schema=SCHEMAS[1], seed=0, **DRAW), SCHEMAS[1]
    )


def test_a_new_schema_compiles_nothing(tiny):
    for _ in range(2):  # the second finds its prompt cached, and so copies a page
        tiny.generate("go", schema=SCHEMAS[0])
    with compilations() as compiled:
        for schema in SCHEMAS[1:]:
            tiny.generate("go", schema=schema)
    assert compiled == []


@pytest.mark.parametrize("favourite", " 0")
def test_a_bias_towards_space_or_zero_is_bounded(tiny, favourite):
    schema = {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2}
    assert_valid(tiny.generate("go", schema=schema, logit_bias={ord(favourite): 90, ord("1"): 45}), schema)


def test_end_tokens_are_masked_until_the_value_is_complete(tiny):
    out = tiny.generate(
        "go", schema={"type": "string", "minLength": 5, "maxLength": 5}, logit_bias={models.TURN_END: 90}
    )
    assert (len(json.loads(out.text)), out.tokens[-1]) == (5, models.TURN_END)


def test_running_out_of_tokens_or_of_legal_ones_is_never_a_stop(tiny):
    assert tiny.generate("go", schema=SCHEMAS[0], max_tokens=4).finish_reason == "length"
    stuck, free = tiny.generate_batch(
        ["go", "go"], schema=[{"const": "abc"}, None], banned_tokens=[ord("b"), ord("\\")], max_tokens=9
    )
    assert (stuck.text, stuck.finish_reason, free.finish_reason) == ('"a', "error", "length")
    session = tiny.session()
    assert session.generate("go", schema=["abc"], banned_tokens=[ord("b")]).finish_reason == "error"
    np.testing.assert_array_equal(session.forward([1]), tiny.logits([*b"goa", 1])[-1:])


def test_logprobs_under_a_two_value_enum_are_finite(tiny):
    out = tiny.generate("go", schema={"enum": ["a", "b"]}, logprobs=10)
    assert np.isfinite([list(each.top.values()) for each in out.logprobs]).all()


def test_what_cannot_be_enforced_is_an_error(tiny):
    with pytest.raises(jaxir.SchemaError, match=r"prompts\[1\].*remote|\$ref"):
        tiny.generate_batch(["a", "b"], schema=[None, {"$ref": "https://example.com/schema"}])
    with pytest.raises(jaxir.JaxirError, match="1 schemas for 2 prompts"):
        tiny.generate_batch(["a", "b"], schema=[{}])


def texts(tiny, tokens):
    return [
        tiny.tokenizer.decode([token for token in row if token >= 0], special=False)
        for row in tokens.tolist()
    ]


def test_decode_takes_grammars_as_data_and_resumes_them(tiny):
    @jax.jit
    def run(model, state, last, tables):
        return jaxir.decode(model, state, last, jax.random.key(0), 40, grammar=tables, temperature=1.0)

    def generate(schemas):
        tables, state = jaxir.bind_grammars(tiny.model, schemas), jaxir.init_state(tiny.model, 2, 128)
        first, state = run(tiny.model, state, np.array([1, 2]), tables)
        second, state = run(tiny.model, state, np.asarray(first)[:, -1], tables)
        assert not np.asarray(state.error).any()
        return texts(tiny, np.concatenate([first, second], 1))

    long = {"const": "x" * 50}
    for text, schema in zip(generate([long, SCHEMAS[1]]), [long, SCHEMAS[1]], strict=True):
        jsonschema.validate(json.loads(text), schema)
    with compilations() as compiled:
        jsonschema.validate(json.loads(generate([SCHEMAS[3], None])[0]), SCHEMAS[3])
    assert compiled == []


def test_decode_takes_a_grammar_itself_and_reports_a_dead_end(tiny_file):
    llm, grammar = jaxir.load(tiny_file), jaxir.Grammar.from_schema(["abc"])

    def run(model, state, **sampling):
        return jaxir.decode(model, state, np.array([1]), jax.random.key(0), 6, grammar=grammar, **sampling)

    tokens, state = jax.jit(run)(llm.model, jaxir.init_state(llm.model, 1, 64))
    assert (texts(llm, tokens), tokens[0, 4:].tolist()) == (["abc"], [-1, -1])
    _, state = jaxir.forward(llm.model, state, np.array([[5]]))
    tokens, state = run(llm.model, state, banned_tokens=[ord("b")])
    assert (tokens.tolist(), state.error.tolist()) == ([[97, -1, -1, -1, -1, -1]], [8])


def test_a_breach_that_masks_cannot_prevent_is_an_error_for_that_reply_alone(tiny):
    one, two = ({"const": number} for number in (1, 2))
    pair = {"type": "array", "minItems": 2, "maxItems": 2, "uniqueItems": True}
    same, distinct = pair | {"items": one}, pair | {"prefixItems": [one, two]}
    outs = tiny.generate_batch(["a"] * 3, schema=[same, distinct, re.compile(r"(a)(?!\1)a")], **DRAW)
    assert [out.finish_reason for out in outs] == ["error", "stop", "error"]
    assert list(tiny.stream("a", schema=same, **DRAW))[-1].error == outs[0].error
    assert "uniqueItems at #" in outs[0].error
