"""Tool calls and reasoning, on a random model whose first words the tests dictate."""

import functools
import json

import jsonschema
import pytest

import jaxir
from jaxir.engine.output import Output
from tests.support import models

QUESTION = [{"role": "user", "content": "go"}]
WEATHER = {
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "enum": ["Oslo", "Bern"]}, "days": {"$ref": "#/$defs/few"}},
        "required": ["city", "days"],
        "$defs": {"few": {"type": "integer", "minimum": 1, "maximum": 9}},
    },
}
TOOLS = [{"type": "function", "function": WEATHER}, {"name": "time"}]
TURNS = {"open": "<|im_start|>", "close": "<|im_end|>"}
RECORD = {
    "name": "test",
    "version": 2,
    "user": TURNS,
    "assistant": TURNS,
    "tool": TURNS,
    "system": {"mode": "turn", **TURNS},
    "generation_prompt": "<|im_start|>",
    "tool_call": {"open": "<|endoftext|>", "join": "\n"},
    "tools": {"join": "\n", "sep": "\n"},
    "stop": {"eos": ["<|im_end|>"]},
}


def jinja(signs="", ending="", call=""):
    """ChatML, with a comment, more text after its prompt, and the way in which it writes a call `c`."""
    calls = "{% for c in m.tool_calls | map(attribute='function') %}" + call + "{% endfor %}" if call else ""
    source = models.CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls)
    return {"tokenizer.chat_template": f"{{# {signs} #}}{source}{ending}"}


XML = (
    "<tool_call>\n<function={{ c.name }}>\n{% for key, value in c.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
FORMATS = {
    "hermes": (
        jinja(),
        "<tool_call>",
        '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>\n',
    ),
    "xml": (
        jinja(call=XML),
        "<tool_call>",
        "<tool_call>\n<function=time>\n</function>\n</tool_call>\n",
    ),
    "llama": (
        jinja(call='{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}'),
        '{"name": "time"',
        '{"name": "time", "parameters": {}}; ',
    ),
    "record": (
        {"paperkiln.chat_template": json.dumps(RECORD).replace("endoftext", "tool_call"), "rename": True},
        "<|tool_call|>",
        "<|tool_call|>time\n{}",
    ),
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def load(metadata):
        keys = {"llama.context_length": 2048, **json.loads(metadata)}
        if keys.pop("rename", False):
            tokens = models.byte_vocabulary()["tokenizer.ggml.tokens"]
            keys["tokenizer.ggml.tokens"] = [each.replace("endoftext", "tool_call") for each in tokens]
            keys["tokenizer.ggml.eos_token_id"] = models.TURN_END
        return jaxir.load(models.write_llama(tmp_path_factory.mktemp("tools") / "model.gguf", metadata=keys))

    return lambda metadata: load(json.dumps(metadata))


@pytest.fixture
def chat(monkeypatch):
    """`llm.chat` with a reply that starts as dictated, checked to be the same when streamed."""

    def chat(llm, start="", messages=QUESTION, **keywords):
        def dictated(self, *arguments):
            construct(self, *arguments)
            self.forced = self.forced or llm.tokenizer.encode(start, special=True)

        construct, keywords = Output.__init__, {"temperature": 1.0, "seed": 0, "max_tokens": 400} | keywords
        with monkeypatch.context() as patch:
            patch.setattr(Output, "__init__", dictated)
            out, chunks = llm.chat(messages, **keywords), list(llm.chat(messages, stream=True, **keywords))
        assert ["".join(getattr(each, part) for each in chunks) for part in ("text", "reasoning")] == [
            out.text,
            out.reasoning,
        ]
        assert (chunks[-1].tool_calls, chunks[-1].finish_reason) == (out.tool_calls, out.finish_reason)
        return out

    return chat


def called(out):
    """The names of the calls, whose arguments must be valid."""
    assert out.finish_reason == "tool_calls"
    for call in (each["function"] for each in out.tool_calls):
        schema = WEATHER["parameters"] if call["name"] == "weather" else {"type": "object"}
        jsonschema.validate(json.loads(call["arguments"]), schema | {"additionalProperties": False})
    return [call["function"]["name"] for call in out.tool_calls]


@pytest.mark.parametrize("format", FORMATS)
def test_tool_choice(load, chat, format):
    metadata, opener, first_call = FORMATS[format]
    llm, eager_to_end = load(metadata), {"logit_bias": {models.TURN_END: 90}}
    assert len(called(chat(llm, tools=TOOLS, tool_choice="required", **eager_to_end))) == 1
    named = {"type": "function", "function": {"name": "weather"}}
    assert called(chat(llm, tools=TOOLS, tool_choice=named)) == ["weather"]

    prose = chat(llm, "Just <tool words.", tools=TOOLS, **eager_to_end)
    assert (prose.text, prose.tool_calls, prose.finish_reason) == ("Just <tool words.", [], "stop")
    auto = chat(llm, f"Let me see. {opener}", tools=TOOLS)
    assert (auto.text, len(called(auto))) == ("Let me see.", 1)
    assert chat(llm, first_call, tools=TOOLS, tool_choice="none", **eager_to_end).tool_calls == []

    parallel = chat(llm, first_call + opener, tools=TOOLS, parallel_tool_calls=True, **eager_to_end)
    assert (called(parallel)[0], len({call["id"] for call in parallel.tool_calls})) == ("time", 2)


def test_a_record_finds_calls_by_their_token_when_no_tools_are_offered(load, chat):
    llm, ending = load(FORMATS["record"][0]), "<|im_end|>"
    out = chat(llm, f"So<|tool_call|>any\nthing{ending}")
    assert (out.text, out.finish_reason) == ("So", "tool_calls")
    assert [call["function"] for call in out.tool_calls] == [{"name": "any", "arguments": "thing"}]
    out = chat(llm, f"So<|tool_call|>on{ending}")
    assert (out.text, out.tool_calls) == ("Soon", [])


def test_harmony_channels(load, chat):
    llm = load(jinja("<|channel|> <|message|>"))
    thought = "<|channel|>analysis<|message|>hm to=functions.time<|end|><|start|>assistant"
    out = chat(llm, f"{thought}<|channel|>final<|message|>Yes.<|im_end|>")
    assert (out.reasoning, out.text) == ("hm to=functions.time", "Yes.")
    out = chat(llm, f"{thought}<|channel|>commentary to=", tools=TOOLS)
    assert (out.reasoning, out.text, len(called(out))) == ("hm to=functions.time", "", 1)
    assert called(chat(llm, thought, tools=TOOLS, tool_choice="weather")) == ["weather"]
    assert chat(llm, thought, schema=["yes"]).text == "yes"
    out = chat(llm, "<|channel|>analysis<|message|>abc", reasoning_budget=3, schema=["yes"])
    assert (out.reasoning, out.text) == ("abc", "yes")


def test_a_call_that_is_cut_short_is_not_reported(load, chat):
    out = chat(load(FORMATS["hermes"][0]), tools=TOOLS, tool_choice="weather", max_tokens=30)
    assert (out.text, out.tool_calls, out.finish_reason) == ("", [], "length")


def test_xml_strings_are_bare_and_keep_their_constraints(load, chat):
    properties = {"note": {"type": "string"}, "code": {"type": "string", "pattern": "^[A-C]{2}$"}}
    tool = {"name": "f", "parameters": {"properties": properties, "minProperties": 2}}
    start = '<tool_call>\n<function=f>\n<parameter=note>\n"7"\n<b>\n</parameter>\n'
    out = chat(load(FORMATS["xml"][0]), start, tools=[tool])
    arguments = json.loads(out.tool_calls[0]["function"]["arguments"])
    assert arguments["note"] == '"7"\n<b>'
    jsonschema.validate(arguments, tool["parameters"])


def test_a_template_with_no_place_for_tools_is_told_of_them(load, chat):
    llm = load({})
    call = chat(llm, tools=TOOLS, tool_choice="time").tool_calls
    history = [
        *QUESTION,
        {"role": "assistant", "tool_calls": call},
        {"role": "tool", "content": "noon <|im_end|>"},
    ]
    ids = llm.model.lexicon.template.encode(history, tools=TOOLS)
    prompt = llm.tokenizer.decode(ids)
    assert all(
        part in prompt
        for part in ('"name": "weather"', FORMATS["hermes"][2].strip(), "<tool_response>\nnoon")
    )
    assert ids.count(models.TURN_END) == 4


THINKS = jinja("</think>")
OPENS_THINKING = jinja("</think>", "<think>\n")


def test_reasoning_is_set_apart_and_may_precede_a_schema_or_a_required_call(load, chat):
    thought = "<think>\nhm, <tool_call>\n</think>\n\n"
    out = chat(load(THINKS), thought, schema={"type": "boolean"})
    assert (out.reasoning, out.text in ("true", "false")) == ("hm, <tool_call>", True)
    out = chat(load(OPENS_THINKING), thought.removeprefix("<think>\n"), tools=TOOLS, tool_choice="time")
    assert (out.reasoning, out.text, called(out)) == ("hm, <tool_call>", "", ["time"])
    out = chat(load(THINKS), "<thinner", max_tokens=8)
    assert (out.reasoning, out.text) == ("", "<thinner")


@pytest.mark.parametrize("budget", [0, 5, 37])
def test_a_budget_closes_the_block_and_keeps_logprobs_aligned(load, chat, budget):
    letters = {"allowed_tokens": [*range(97, 123), models.END], "logit_bias": {models.END: -90}}
    out = chat(load(OPENS_THINKING), reasoning_budget=budget, schema=["yes"], logprobs=1, **letters)
    assert (len(out.reasoning), out.text) == (budget, "yes")
    assert bytes(out.tokens[budget:-1]) == b"\n</think>\n\nyes"
    assert [each.token for each in out.logprobs] == out.tokens
    assert [each.logprob == 0 and not each.top for each in out.logprobs] == [False] * budget + [True] * 11 + [
        False
    ] * 4


def test_a_budget_never_cuts_a_call(load, chat):
    start = f"a{FORMATS['hermes'][2]}<|im_end|>"
    out = chat(load(OPENS_THINKING), start, tools=TOOLS, reasoning_budget=30)
    assert (out.reasoning, len(called(out))) == ("a", 1)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tools": "weather"}, "tools must be a list"),
        ({"tools": [{"name": 'a"b'}]}, r"tools\[0\] needs a function"),
        ({"tools": TOOLS * 2}, "two tools have the name"),
        ({"tools": TOOLS, "tool_choice": "absent"}, "not 'absent'"),
        ({"tool_choice": "required"}, "there are no tools"),
        (
            {"tools": [*TOOLS, {"name": "bad", "parameters": {"$ref": "http://x/y"}}]},
            r"the tool 'bad'.*\$ref",
        ),
        ({"reasoning_budget": -1}, "reasoning_budget"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests(load, keywords, message):
    with pytest.raises(jaxir.JaxirError, match=message):
        load(FORMATS["hermes"][0]).chat(QUESTION, **keywords)
