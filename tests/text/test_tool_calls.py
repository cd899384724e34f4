"""Formats that no published template has, each notation's values, and replies however they arrive."""

import json
from functools import cache

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxir.errors import JaxirError
from jaxir.schema import matcher
from jaxir.text import ChatTemplate, Tokenizer, tool_formats
from jaxir.text.reasoning import HARMONY_CHANNELS, THINK_TAGS, Phase, Reasoning
from jaxir.text.reply_grammar import ReplyForm
from jaxir.text.tools import read_tools
from tests.support.chats import prompt, read, template
from tests.support.models import CHATML
from tests.text.vocabularies import USER_DEFINED, byte_pairs

QUESTION = {"role": "user", "content": "go"}
LIST = "{{ tools | tojson if tools }}"


def writing(call, thought=""):
    """A template that writes each call `c`, with its id `id`, in the given way."""
    return template(
        LIST
        + "{% for m in messages %}<|{{ m.role }}|>"
        + thought
        + "{{ m.content }}{% for each in m.tool_calls %}"
        "{% set c, id = each.function, each.id %}" + call + "{% endfor %}<|eot|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


def each_argument(text):
    return "{% for k, v in c.arguments.items() %}" + text + "{% endfor %}"


def form_of(format, parameters, reasoning=THINK_TAGS, phase=Phase.MAY_THINK, required=False):
    tools = json.dumps(read_tools([{"name": "f", "parameters": parameters}]))
    return ReplyForm(reasoning, phase, None, format, tools, required, parallel=True)


JSON = "{{ c.arguments | tojson }}"
XML = "<call {{ c.name }}>" + each_argument("<arg {{ k }}>{{ v }}</arg>") + "</call>"
KEYWORDS = (
    "<py>{{ c.name }}(" + each_argument("{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}") + ")</py>"
)
NEW_FORMATS = [
    "<act>{{ c.name }}|" + JSON + "</act>",
    '<act id="{{ id }}" n="{{ loop.index }}">{{ c | tojson }}</act>\n',
    "\nAction: {{ c.name }}\nAction Input: " + JSON,
    "```tool\n{{ {'tool': c.name, 'input': c.arguments} | tojson(indent=2) }}\n```",
    "[CALL]{{ c.name }}" + each_argument("[KEY]{{ k }}[VALUE]{{ v | tojson }}[/VALUE]") + "[/CALL]",
    "<act>{{ c.name }} {{ c.arguments | string }}</act>",
    "<ns calls><ns {{ c.name }}>" + each_argument("<ns key={{ k }}>{{ v }}</ns value>\n") + "</ns calls>",
    XML,
    KEYWORDS,
]


@pytest.mark.parametrize("call", NEW_FORMATS)
def test_a_new_format_is_worked_out(call):
    arguments = {"b": 'it\'s "<é>"\n\\', "a": [1, {"x": True}], "c": 2.5}
    schema = {"properties": {"a": {"type": "array"}, "b": {"type": "string"}, "c": {"type": "number"}}}
    chat, function = writing(call), {"name": "f", "arguments": arguments}
    message = {"role": "assistant", "content": "So.", "tool_calls": [{"id": "c_1", "function": function}] * 2}
    reply = prompt(chat, [QUESTION, message], add_generation_prompt=False).partition("<|assistant|>")[2]
    form, reply = form_of(chat.tool_format(), schema), reply.removesuffix("<|eot|>")
    assert form.grammar.accepts(reply)
    assert not form.grammar.accepts(reply.replace("2.5", "true"))
    assert read(form, reply) == ("", "So.", [["f", arguments]] * 2)


@pytest.mark.parametrize(
    "call",
    [
        "<tool_call>",
        "<tool_call>{{ c.name }} {{ c.arguments | tojson | tojson }}</tool_call>",
        "<tool_call>{{ c.name }}" + each_argument("<arg {{ k }}>{{ v | e }}</arg>") + "</tool_call>",
        "<tool_call>{{ c.name }}" + each_argument("\n{{ k }}: {{ v }}") + "</tool_call>",
        "<tool_call>{{ c.name }}" + each_argument(" {{ v }}") + "</tool_call>",
        "<tool_call>" + JSON + " to {{ c.name }}</tool_call>",
    ],
)
def test_a_format_that_is_not_understood_is_refused(call):
    with pytest.raises(JaxirError, match="format that is not supported"):
        writing(call).tool_format()


@pytest.mark.parametrize("notion", [LIST, "{{ messages[-1].function_calls }}"])
def test_a_template_that_knows_of_tools_and_shows_no_call_is_not_taken_for_hermes(notion):
    with pytest.raises(JaxirError, match="format that is not supported"):
        template(notion + "{% for m in messages %}{{ m.content }}{% endfor %}").tool_format()


def test_new_thinking_markers_are_worked_out():
    chat = writing(XML, thought="{% if m.thinking %}◁hm▷\n{{ m.thinking }}\n◁/hm▷ {% endif %}")
    assert chat.reasoning() == Reasoning("◁hm▷", "◁/hm▷", "\n◁/hm▷ ")


def test_a_variable_may_choose_the_format():
    chat = writing("{% if style == 'xml' %}" + XML + "{% else %}" + NEW_FORMATS[0] + "{% endif %}")
    assert [chat.tool_format(style=style).openers for style in ("xml", "json")] == [("<call ",), ("<act>",)]


def test_ids_that_hold_the_name_are_made_for_the_template():
    chat = writing("<|go|>{{ id }}<|with|>" + JSON + "<|done|>")
    calls = [{"id": "x", "function": {"name": "f", "arguments": "{}"}}]
    assert "functions.f:0<|with|>" in prompt(chat, [QUESTION, {"role": "assistant", "tool_calls": calls}])
    form = form_of(chat.tool_format(), {})
    assert read(form, "<|go|>functions.f:7<|with|>{}<|done|>").calls == [["f", {}]]


def test_a_role_that_the_template_leaves_out_is_refused():
    chat = template("{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }};{% endfor %}")
    assert prompt(chat, [{"role": "system", "content": "Hi"}, QUESTION]) == "Hi\n\ngo;"
    with pytest.raises(JaxirError, match=r"no place .* 'critic'"):
        chat.encode([QUESTION, {"role": "critic", "content": "No"}])


def test_phi_4_takes_its_tools_in_the_system_message():
    chat = template(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|end|>{% endfor %}"
    )
    history = [
        QUESTION,
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]},
    ]
    system, _, written, _ = prompt(chat, history, tools=read_tools([{"name": "f"}])).split("<|end|>")
    assert system == '<|system|><|tool|>[{"name": "f"}]<|/tool|>'
    form, written = form_of(chat.tool_format(), {"type": "object"}), written.removeprefix("<|assistant|>")
    assert form.grammar.accepts(written)
    assert read(form, written).calls == [["f", {"a": 1}]]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "Nonesuch", "Nonesuch"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "integer"], "maximum": 20}, "12", 12),
        ({"type": ["string", "integer"], "maximum": 20}, "120", "120"),
        ({"anyOf": [{"enum": ["a b", "7"]}, {"type": "null"}]}, "7", "7"),
        ({"anyOf": [{"enum": ["a b", "7"]}, {"type": "null"}]}, "a", ...),
        ({"type": "string", "maxLength": 2}, "abc", ...),
        ({"type": "string", "format": "date"}, "2024-02-29", "2024-02-29"),
        ({}, "{'a': [True, \"\\u00e9\"]}", {"a": [True, "é"]}),
        ({}, "[not json", "[not json"),
        ({}, "NaN", "NaN"),
        ({}, '"quoted"', '"quoted"'),
        ({}, "", ""),
    ],
)
def test_bare_values(schema, text, value):
    form = form_of(writing(XML).tool_format(), {"properties": {"k": schema}})
    reply = f"<call f><arg k>{text}</arg></call>"
    assert form.grammar.accepts(reply) == (value is not ...)
    if value is not ...:
        assert read(form, reply).calls == [["f", {"k": value}]]


def test_a_bare_value_has_the_type_that_all_parts_of_the_schema_allow():
    parts = [{"$ref": "#/$defs/base"}, {"properties": {"k": {"minLength": 1}}}]
    schema = {"allOf": parts, "$defs": {"base": {"properties": {"k": {"type": "string"}}}}}
    form = form_of(writing(XML).tool_format(), schema)
    assert read(form, "<call f><arg k>12</arg></call>").calls == [["f", {"k": "12"}]]


def test_think_tags_in_the_vocabulary_count_where_the_template_has_none():
    metadata = byte_pairs({"<think>": USER_DEFINED, "</think>": USER_DEFINED}) | {
        "tokenizer.chat_template": CHATML
    }
    assert ChatTemplate(metadata, Tokenizer(metadata)).reasoning() == THINK_TAGS
    assert template(CHATML).reasoning() == Reasoning()


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([{"role": f"r{n}", "content": ""} for n in range(17)], "16 roles"),
        ([{"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * 1025}], "1,024 tool calls"),
        ([{"role": "assistant", "tool_calls": [{"function": "f"}]}], "functions with a name"),
        ([{"role": "tool", "content": "", "tool_call_id": [1]}], "tool_call_id"),
    ],
)
def test_bad_histories(messages, problem):
    with pytest.raises(JaxirError, match=problem):
        template(CHATML).encode(messages)


Q = '<|"|>'
PLACE = {
    "name": {"type": "string"},
    "in": {"$ref": "#/$defs/place"},
    "size": {"type": "integer", "maximum": 9},
}
NESTED = {
    "properties": {
        "Where": {"anyOf": [{"$ref": "#/$defs/place"}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[A-C]$"},
        "a b": {"type": "array"},
        "xml:lang": {"type": "integer"},
    },
    "$defs": {"place": {"type": "object", "properties": PLACE, "required": ["name"]}},
}
GEMMA = tool_formats.ToolFormat(("<c>",), "", "", "</c>", "<c>", tool_formats.Braces(Q))


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("{}", {}),
        ("{xml:lang:1}", {"xml:lang": 1}),
        (f"{{code:{Q}B{Q},Where:null}}", {"code": "B", "Where": None}),
        (f'{{a b:[{Q},k:"}}{Q},{{x:1}}]}}', {"a b": [',k:"}', {"x": 1}]}),
        (
            f"{{Where:{{size:9,in:{{name:{Q}\n{Q}}},name:{Q}{Q}}}}}",
            {"Where": {"in": {"name": "\n"}, "name": "", "size": 9}},
        ),
        (f"{{Where:{{name:{Q}{Q},size:10}}}}", None),
        ("{Where:{size:1}}", None),
        (f"{{code:{Q}D{Q}}}", None),
        ("{Where:null,Where:null}", None),
    ],
)
def test_gemmas_notation(text, arguments):
    form, whole = form_of(GEMMA, NESTED), f"<c>f{text}</c>"
    assert form.grammar.accepts(whole) == (arguments is not None)
    if arguments is not None:
        assert read(form, whole).calls == [["f", arguments]]
        assert not any(read(form, whole[:end]).calls for end in range(len(whole)))


FREE = {
    "properties": {"s": {"type": ["string", "null"]}, "v": {}},
    "additionalProperties": {"type": "integer"},
}


@cache
def free_form(call):
    return form_of(writing(call).tool_format() if call else GEMMA, FREE, required=True)


@given(st.sampled_from([XML, KEYWORDS, NEW_FORMATS[5], ""]), st.randoms(use_true_random=False))
def test_whatever_the_mask_lets_through_is_read_as_a_valid_call(call, random):
    form, text, position = free_form(call), "", matcher.Position()
    pieces = [*"<>/()[]{}=,:'\"\\ \nfsvx1-.é", Q, "<call f>", "<arg ", "</arg>", "</call>", "<py>f(", "</py>"]
    pieces += ["<act>f ", "</act>", "<c>f", "</c>", "None", "true"]
    while len(text) < 120 and not form.grammar.accepts(text):
        legal = [
            each for each in pieces if matcher.read(form.grammar._table, position, each.encode()) is not None
        ]
        if not legal:
            return
        text += (piece := random.choice(legal))
        position = matcher.read(form.grammar._table, position, piece.encode())
    if form.grammar.accepts(text):
        ((_, arguments),) = read(form, text).calls
        jsonschema.validate(arguments, FREE)


LLAMA = tool_formats.with_variants(
    tool_formats.ToolFormat(('{"name": "',), "", '", "parameters": ', "}", None)
)
PIECES = [
    "<think>",
    "</think>",
    "<|python_tag|>",
    '{"name":',
    ' "f"',
    ', "parameters": {}}',
    "<",
    "</th",
    "\n",
    " ",
    "a",
]


@given(st.lists(st.sampled_from(PIECES), max_size=12), st.sampled_from([Phase.MAY_THINK, Phase.THINKING]))
def test_a_reply_is_sorted_alike_however_it_arrives(pieces, phase):
    form, text = form_of(LLAMA, {}, phase=phase), "".join(pieces)
    reasoning, answer, calls = read(form, text)
    assert calls or ' "f"' in text or (reasoning + answer).count("{") == text.count("{")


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
    form = form_of(tool_formats.harmony(several=False), {}, HARMONY_CHANNELS)
    assert form.grammar.accepts(reply)
    assert read(form, reply) == (reasoning, text, [["f", {}]] * count)


def test_harmony_without_tools():
    form = ReplyForm(HARMONY_CHANNELS, Phase.MAY_THINK)
    assert read(form, "Hi") == ("", "Hi", [])
    assert read(form, "<|channel|>commentary to=python code<|message|>1") == ("1", "", [])
