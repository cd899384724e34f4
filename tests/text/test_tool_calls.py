import json
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxir.errors import JaxirError, SchemaError
from jaxir.schema import Grammar, limits
from jaxir.text import tool_formats
from jaxir.text.harmony import Harmony
from jaxir.text.reasoning import THINK_TAGS
from jaxir.text.reply_reader import Phase, ReplyReader
from jaxir.text.tool_calls import Calls, read_tools

TOOLS = read_tools([{"name": "weather"}])
PIECES = ["<think>", "</think>", "<|python_tag|>", '{"name":', "<", "</th", "\n", " ", "a"]


@given(
    st.lists(st.sampled_from(PIECES), max_size=12),
    st.sampled_from([Phase.MAY_THINK, Phase.THINKING]),
    st.integers(1, 5),
)
def test_a_reply_is_sorted_alike_however_it_arrives(pieces, phase, size):
    def read(parts):
        reader = ReplyReader(phase, Calls(tool_formats.LLAMA_3, TOOLS, False), calls_in_thought=True)
        sorted_parts = [*map(reader.push, parts), reader.push("", final=True)]
        return ["".join(side) for side in zip(*sorted_parts, strict=True)], reader.phase

    text = "".join(pieces)
    assert read([text[at : at + size] for at in range(0, len(text), size)]) == read([text])


@pytest.mark.parametrize("markup", ["<calls>", "<tool_call><arg_key>"])
def test_a_template_with_another_call_format_is_named_not_guessed(markup):
    with pytest.raises(JaxirError, match="format that is not supported"):
        tool_formats.of_jinja("{% for call in message.tool_calls %}" + markup)


def calls_of(format, parameters):
    return Calls(format, read_tools([{"name": "f", "parameters": parameters}]), parallel=False)


Q = '<|"|>'
NESTED = {
    "properties": {
        "Where": {"anyOf": [{"$ref": "#/$defs/place"}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[A-C]$"},
        "a b": {"type": "array"},
        "unit": {"type": "string", "enum": ["mm", "in"]},
    },
    "$defs": {
        "place": {
            "type": "object",
            "properties": {
                "name": {"type": "string"},
                "in": {"$ref": "#/$defs/place"},
                "size": {"type": "integer", "maximum": 9},
            },
            "required": ["name"],
        }
    },
}


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("{}", {}),
        (f"{{unit:{Q}mm{Q},Where:null}}", {"unit": "mm", "Where": None}),
        (f'{{"a b":[{Q},k:"}}{Q},{{"x": 1}}],code:"B"}}', {"a b": [',k:"}', {"x": 1}], "code": "B"}),
        (
            f"{{Where:{{in:{{name:{Q}\n{Q}}},name:{Q}{Q},size:9}}}}",
            {"Where": {"in": {"name": "\n"}, "name": "", "size": 9}},
        ),
        (f"{{Where:{{name:{Q}{Q},size:10}}}}", None),
        ("{Where:{size:1}}", None),
        (f"{{unit:{Q}cm{Q}}}", None),
        (f"{{code:{Q}D{Q}}}", None),
        ("{Where:null,}", None),
        ("{,Where:null}", None),
    ],
)
def test_gemmas_notation(text, arguments):
    calls, whole = calls_of(tool_formats.GEMMA_4, NESTED), f"<|tool_call>call:f{text}<tool_call|>"
    assert gemma_grammar().accepts(whole) == (arguments is not None)
    if arguments is not None:
        assert json.loads(calls.parse(whole)[0]["function"]["arguments"]) == arguments
        assert not any(calls.parse(whole[:end]) for end in range(len(whole)))


@cache
def gemma_grammar():
    return Grammar(THINK_TAGS.with_calls(Phase.ANSWERING, calls_of(tool_formats.GEMMA_4, NESTED), True))


ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("reply", "reasoning", "text", "count"),
    [
        (f"{ANALYSIS}a <|{NEXT}<|channel|>final<|message|> b\n", "a <|", " b\n", 0),
        (
            f"{ANALYSIS}a{NEXT}<|channel|>commentary to=functions.f <|constrain|>json<|message|>{{}}",
            "a",
            "",
            1,
        ),
        (
            f"<|channel|>commentary<|message|>b{NEXT} to=functions.f<|channel|>commentary<|message|>{{}}",
            "",
            "b",
            1,
        ),
        (f"<|channel|>commentary<|message|>b{NEXT}<|channel|>final<|message|>c", "", "b\n\nc", 0),
    ],
)
def test_harmony_replies(reply, reasoning, text, count):
    calls = calls_of(tool_formats.HARMONY, {})
    assert Grammar(Harmony().with_calls(Phase.MAY_THINK, calls, required=False)).accepts(reply)
    for parts in (reply, [reply]):
        reader = Harmony().reader(Phase.MAY_THINK, calls, required=False)
        pieces = [*map(reader.push, parts), reader.push("", final=True)]
        assert ["".join(side) for side in zip(*pieces, strict=True)] == [reasoning, text]
        assert len(reader.tool_calls()) == count


def test_a_harmony_reply_without_a_header_is_text():
    assert Harmony().reader(Phase.MAY_THINK, None, required=False).push("Hi") == ("", "Hi")


def test_references_that_multiply_run_out_of_steps(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEPS", 50_000)
    node = {"type": "object", "properties": {f"k{n}": {"$ref": "#/$defs/node"} for n in range(40)}}
    with pytest.raises(SchemaError, match="steps"):
        calls_of(tool_formats.GEMMA_4, node | {"$defs": {"node": node}}).after_opener()
