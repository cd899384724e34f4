"""Masks on the device, against the host matcher and against a validator."""

import json
import re
from bisect import bisect_left
from functools import partial

import jax
import jax.numpy as jnp
import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxir
from jaxir.errors import SchemaError
from jaxir.ops.backend import XLA
from jaxir.ops.grammar import advance, initial_state, is_complete, layout, mask
from jaxir.ops.grammar.forced import forced_tokens
from jaxir.ops.native.backend import CPU
from jaxir.schema import Grammar, Vocabulary, choice, json_value, matcher, regex, sequence, until
from tests.schema import notations
from tests.schema.strategies import compact, schemas
from tests.schema.test_corpora import maskbench
from tests.support.data import shared

PIECES = [
    '{"',
    '":',
    '":"',
    '","',
    '"}',
    '"},{"',
    "[[",
    "]]",
    "true",
    "null",
    "ab",
    "é",
    "12",
    ', "',
    ">{",
    "l>x",
]
TEXTS = [bytes([byte]) for byte in range(256)] + [text.encode() for text in [*PIECES, "<call>", "<a>", "<b>"]]
CALL, END, OTHER_END = range(len(TEXTS) - 3, len(TEXTS))
SMALL = Vocabulary(TEXTS, [CALL, END, OTHER_END], [END, OTHER_END], len(TEXTS) + 5)

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "age": {"type": "integer", "minimum": 0}},
    "required": ["name"],
}
CHAIN = {
    "type": "object",
    "properties": {"next": {"$ref": "#"}},
    "additionalProperties": {"type": "array", "minItems": 1, "items": {"type": "array"}},
}


def token(text):
    return TEXTS.index(text.encode())


def after(grammar, *pieces):
    """The tables and the state after some texts, read byte by byte, and ids."""
    tables, state = SMALL.stack([grammar]), initial_state(1)
    for piece in pieces:
        for one in piece.encode() if isinstance(piece, str) else [piece]:
            assert mask(tables, state)[0, one], piece
            state = advance(tables, state, jnp.array([one]))
    return tables, state


def legal(grammar, *pieces):
    return set(np.flatnonzero(mask(*after(grammar, *pieces))[0]).tolist())


def test_end_tokens_are_legal_exactly_when_the_value_is_complete():
    grammar = Grammar.from_schema(PERSON)
    assert legal(grammar, '{"name":"').isdisjoint({END, OTHER_END})
    assert legal(grammar, '{"name":""}') == {END, OTHER_END}
    assert not is_complete(*after(grammar, '{"name":""'))[0]
    assert is_complete(*after(Grammar.from_schema(True), "12"))[0]


def test_spaces_and_digits_run_out():
    assert token(" ") not in legal(Grammar.from_schema(PERSON), '{"name": ')
    assert legal(Grammar.from_schema({"type": "integer"}), "1" + "0" * 19) == {END, OTHER_END}


@pytest.mark.parametrize("rejected", [token("x"), token('"},{"'), END, CALL, len(TEXTS), -1, 10**6])
def test_a_rejected_token_leaves_the_state_unchanged(rejected):
    tables, state = after(Grammar.from_schema(PERSON), '{"name":"abcde')
    np.testing.assert_array_equal(advance(tables, state, jnp.array([rejected])), state)


def test_an_opening_that_could_not_close_is_masked():
    assert token("[") not in legal(Grammar.from_schema(True), "[" * layout.DEPTH)
    grammar = Grammar.from_schema(CHAIN)
    assert legal(grammar, '{"next":' * (layout.DEPTH // 2 - 1), "{") == {token("}")}


def test_a_key_is_masked_from_where_it_can_only_repeat():
    grammar = Grammar.from_schema(
        {"properties": dict.fromkeys(["ab", "ac", "b"], True), "additionalProperties": False}
    )
    assert legal(grammar, '{"ac":1,"') == {token("a"), token("ab"), token("b")}
    assert legal(grammar, '{"ac":1,"ab":2,"') == {token("b")}
    assert legal(grammar, '{"b":1,"ac":2,"ab":[]') == {token("}")}


@pytest.mark.parametrize("backend", [pytest.param(XLA, marks=pytest.mark.slow), CPU], ids=["xla", "cpu"])
def test_the_last_key_that_is_left_is_forced(backend):
    schema = {"properties": dict.fromkeys(["abab", "abc", "b"], True), "additionalProperties": False}
    grammar, texts = Grammar.from_schema(schema, whitespace=False), ['{"abc":1,"b":2,', '{"b":2,', "{"]
    tables, states = SMALL.stack([grammar] * 3), [after(grammar, text)[1] for text in texts]
    forced = jax.jit(forced_tokens, static_argnums=(3, 4))(
        tables, jnp.concatenate(states), np.ones(3, bool), 5, backend
    )
    spelt = [[TEXTS[one].decode() for one in row if one >= 0] for row in forced.tolist()]
    assert spelt == [['"', "ab", "ab", '":'], ['"', "ab"], []]


def test_a_marker_starts_the_constraint_even_in_mid_token():
    grammar = Grammar(until("<call>", then=json_value(PERSON), may_end=True))
    assert legal(grammar, "so ") >= set(range(len(TEXTS)))
    assert {token(">{"), END} <= legal(grammar, "<call")
    assert token("l>x") not in legal(grammar, "<cal")
    assert legal(grammar, CALL) == legal(grammar, "<call>") == {token("{"), token('{"')}
    assert END not in legal(Grammar(until("<call>")), "so ")


def test_control_tokens_are_legal_only_where_they_are_spelled():
    grammar = Grammar(sequence("<call>", json_value({"type": "string"}), regex(".*")))
    assert CALL in legal(grammar)
    assert CALL not in legal(grammar, CALL, '"') | legal(grammar, CALL, '""')


def test_a_state_moves_between_rows_and_buckets():
    grammar, large = Grammar.from_schema(PERSON), Grammar.from_schema({"maxItems": 1000, "minLength": 60})
    alone, state = after(grammar, '{"name":"a')
    together = SMALL.stack([large, None, grammar])
    assert len(together.pool) > len(alone.pool)
    allowed = mask(together, jnp.concatenate([initial_state(2), state]))
    np.testing.assert_array_equal(allowed[2], mask(alone, state)[0])
    assert allowed[1].all()


def test_the_kernels_mask_and_advance_as_the_definitions_do(kernels):
    grammars = [Grammar.from_schema(CHAIN), None, Grammar(until("<call>", then=json_value(PERSON)))]
    tables, state, rng = SMALL.stack(grammars), initial_state(3), np.random.default_rng(0)
    for step in range(24):
        allowed = np.asarray(mask(tables, state))
        np.testing.assert_array_equal(mask(tables, state, CPU), allowed)
        tokens = [rng.choice(np.flatnonzero(row)) for row in allowed]
        tokens = jnp.array({3: [-1, 10**6, CALL], 7: [token("x")] * 3}.get(step, tokens))
        state, ours = advance(tables, state, tokens), advance(tables, state, tokens, CPU)
        np.testing.assert_array_equal(ours, state)


MANY = {
    "type": "object",
    "properties": {f"k{i}": {"type": "integer"} for i in range(40)}
    | {
        "ab": {"type": ["string", "null"]},
        "a": {"type": ["string", "integer"], "maxLength": 2},
        "b": {"$ref": "#"},
    },
    "required": ["k39", "k1"],
}
ARGUMENTS = {
    "k7": 12,
    "b": {"k1": 1, "ab": None, "k39": 2},
    "ab": "é<",
    "k39": 0,
    "a": "ab",
    "x": [{"y": 1}],
    "k1": 3,
}


@pytest.mark.parametrize("backend", [XLA, CPU], ids=["xla", "cpu"])
def test_every_notation_is_masked_as_the_host_matches_it(backend):
    written = [(notation, write(ARGUMENTS)) for notation, write in notations.WRITERS.values()]
    written.append((notations.ELEMENTS, notations.elements(ARGUMENTS)))
    rows = [(Grammar(json_value(MANY, any_order=True, notation=each)), text) for each, text in written]
    rows.append(
        (Grammar(choice(*(sequence(json_value({"required": [k]}), k) for k in "ab"))), '{"b":{"a":1}}b')
    )
    rows = [(grammar, text.encode()) for grammar, text in rows]
    tables, state = SMALL.stack([grammar for grammar, _ in rows]), initial_state(len(rows))
    positions = [matcher.Position()] * len(rows)
    step = jax.jit(
        lambda tables, state, ids: (mask(tables, state, backend), advance(tables, state, ids, backend))
    )
    for index in range(max(len(text) for _, text in rows)):
        allowed, state = step(tables, state, np.array([[*text[index:], -1][0] for _, text in rows]))
        for row, (grammar, text) in enumerate(rows):
            if index < len(text):
                table, position = grammar._table, positions[row]
                expected = [matcher.read(table, position, piece) is not None for piece in TEXTS[:CALL]]
                np.testing.assert_array_equal(np.asarray(allowed)[row, :CALL], expected, repr(text[:index]))
                positions[row] = matcher.step(table, position, text[index])
    assert is_complete(tables, state).all()


def test_a_new_schema_has_the_same_shapes():
    first, second = (SMALL.stack([Grammar.from_schema(schema), None]) for schema in (PERSON, CHAIN))
    assert jax.tree.map(jnp.shape, first) == jax.tree.map(jnp.shape, second)


def test_vmap_gives_a_state_to_each_node_of_a_tree():
    tables, state = after(Grammar.from_schema(PERSON), '{"name":"a')
    children = jnp.array([token("ab"), token('"}'), token('","')])
    mapped = jax.vmap(lambda child: mask(tables, advance(tables, state, child[None]))[0])(children)
    np.testing.assert_array_equal(mapped, mask(tables, advance(tables, state.repeat(3, 0), children)))
    natively = jax.vmap(lambda child: mask(tables, advance(tables, state, child[None], CPU), CPU)[0])
    np.testing.assert_array_equal(natively(children), mapped)
    assert len(np.unique(mapped, axis=0)) == 3


@partial(jax.jit, static_argnums=3)
def wander(tables, key, liking, backend=XLA):
    """Random walks. Returns their tokens, and the masks on the way."""

    def step(state, key):
        allowed = mask(tables, state, backend)
        tokens = jnp.where(allowed, jax.random.gumbel(key, allowed.shape) + liking[None], -jnp.inf).argmax(1)
        return advance(tables, state, tokens, backend), (tokens, allowed)

    return jax.lax.scan(step, initial_state(len(tables.base)), jax.random.split(key, 150))[1]


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowers_for_accelerators_without_callbacks(platform):
    arguments = SMALL.stack([None, None]), jax.random.key(0), jnp.zeros(len(TEXTS) + 5)
    module = jax.export.export(wander, platforms=[platform])(*arguments).mlir_module()
    assert "stablehlo.while" in module
    assert "stablehlo.custom_call" not in module


def check_walks(schema, seed, favourites='"]},'):
    """No walk dead-ends, and each that ends is valid or fails the check. Returns how many ended."""
    liking = np.zeros(len(TEXTS) + 5, np.float32)
    liking[[*favourites.encode(), END]] = 3
    grammar = Grammar.from_schema(schema)
    walks = SMALL.stack([grammar] * 8), jax.random.key(seed), liking
    tokens, masks = wander(*walks)
    assert masks.any(-1).all()
    np.testing.assert_array_equal(wander(*walks, CPU)[1], masks)
    validator = jsonschema.validators.validator_for(schema)(schema)
    ended = [row[: row.index(END)] for row in np.minimum(tokens.T, END).tolist() if END in row]
    for row in ended:
        text = b"".join(TEXTS[one] for one in row).decode()
        if not (grammar._checked and grammar._breach(text)):
            validator.validate(json.loads(text))
    return len(ended)


def compiles(schema):
    try:
        return bool(Grammar.from_schema(schema))
    except SchemaError:
        return False


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=60)
@given(schemas().filter(compiles), st.integers(0, 1000))
def test_random_walks_never_dead_end_and_are_valid(schema, seed):
    check_walks(schema, seed)


def test_walks_end_and_survive_the_depth_limit():
    assert check_walks(PERSON, 0) > 4
    assert check_walks({"type": "array", "items": {"anyOf": [{"$ref": "#"}, CHAIN]}}, 0, "[") < 8


@pytest.mark.slow
def test_walks_through_real_schemas():
    cases = [case["schema"] for case in maskbench()[::4] if compiles(case["schema"])]
    assert sum(check_walks(schema, 0) for schema in cases) > 3 * len(cases)


FEW = {"ab": "é< b", "a": "ab", "k39": 0, "k1": 3}
REAL = [
    (PERSON, '{"name": "Zoë 😀", "age": 12, "a\\"é": [{"b": null}, 1.5e3]}'),
    ({"pattern": "^[a-z][a-zA-Z0-9]{2,9}-.+$"}, '"username12-of mine"'),
    ({"pattern": "^\\S+ [a-z]+$", "minLength": 4, "maxLength": 12}, '"héllo worlds"'),
    ({"items": {"anyOf": [{"format": "ipv4"}, {"format": "hostname"}]}}, '["1.2.3.4","a-b.net"]'),
    ({"format": "email", "maxLength": 15}, '"jo.doe@mail.org"'),
    ({"patternProperties": {"^[a-z]+$": True}, "additionalProperties": False}, compact({"some": {"x": []}})),
    (re.compile("[a-z]{2,7}( [A-Z]\\w*)?"), "letters Then"),
    (json_value(MANY, any_order=True, notation=notations.ELEMENTS), notations.elements(FEW)),
    (json_value(MANY, any_order=True, notation=notations.BRACES), notations.braces(FEW)),
    (json_value(MANY, any_order=True, notation=notations.PYTHON), notations.python(FEW)),
    (json_value({"maxLength": 16}, notation=notations.ELEMENTS.inner), "some words\n< ab" + notations.END),
    (choice(regex("[a-z]{1,3}"), "abcdef"), "abcdef"),
    (until("<b>", then=sequence(json_value(True), until("\n\n")), may_end=True), 'a <i> <b>"x" then\n\n'),
]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_masks_equal_the_host_matchers_over_a_real_vocabulary(name):
    tokenizer = jaxir.load_tokenizer(shared(f"tokenizers/{name}.gguf"))
    texts = [tokenizer.token_bytes(one) for one in range(len(tokenizer))]
    controls = {one for one in range(len(texts)) if not tokenizer.decode([one], special=False)}
    controls = {one for one in controls if texts[one].strip()}
    vocabulary = Vocabulary(texts, controls, tokenizer.end_ids, len(texts))
    order = sorted(set(range(len(texts))) - tokenizer.end_ids - controls, key=texts.__getitem__)
    ordered, ids = [texts[one] for one in order], {texts[one]: one for one in order}

    def expected(table, position):
        allowed = np.zeros(len(texts), bool)
        for byte in range(256):
            if matcher.step(table, position, byte):
                span = order[
                    bisect_left(ordered, bytes([byte])) : bisect_left(ordered, bytes([byte, 255, 255]))
                ]
                allowed[span] = [matcher.read(table, position, texts[one]) is not None for one in span]
        for one in controls:
            allowed[one] = matcher.read(table, position, texts[one], control=True) is not None
        allowed[list(tokenizer.end_ids)] = matcher.step(table, position, layout.END) is not None
        return allowed

    for schema, text in REAL:
        grammar = Grammar.from_schema(schema) if isinstance(schema, dict | re.Pattern) else Grammar(schema)
        tables, state, position, rest = (
            vocabulary.stack([grammar]),
            initial_state(1),
            matcher.Position(),
            text.encode(),
        )
        while rest:
            allowed = expected(grammar._table, position)
            for backend in (XLA, CPU):
                np.testing.assert_array_equal(mask(tables, state, backend)[0], allowed, repr(rest))
            piece = next(rest[:size] for size in range(len(rest), 0, -1) if rest[:size] in ids)
            state = advance(tables, state, jnp.array([ids[piece]]))
            position, rest = matcher.read(grammar._table, position, piece), rest[len(piece) :]
        assert is_complete(tables, state)[0]
