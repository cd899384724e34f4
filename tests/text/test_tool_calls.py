import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxir.errors import JaxirError
from jaxir.schema import Grammar, until
from jaxir.text import tool_formats
from jaxir.text.lexicon import Lexicon
from jaxir.text.reply_reader import Phase, ReplyReader
from jaxir.text.tool_calls import Calls, read_tools
from tests.support import models
from tests.support.transformers_models import llama_cpp_checkout

ARGUMENTS = {"city": 'São "Paulo"', "days": 3, "units": ["mm", "°C"]}
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "units": {"type": "array"}}
TOOLS = read_tools(
    [{"name": "weather", "description": "", "parameters": {"type": "object", "properties": PROPERTIES}}]
)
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


def test_a_template_with_another_call_format_is_named_not_guessed():
    with pytest.raises(JaxirError, match="format that is not supported"):
        tool_formats.of_jinja("{% for call in message.tool_calls %}[TOOL_CALLS]")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", tool_formats.HERMES),
        ("Qwen-Qwen3-0.6B", tool_formats.HERMES),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", tool_formats.HERMES),
        ("Qwen3-Coder", tool_formats.QWEN_XML),
        ("Qwen3.5-4B", tool_formats.QWEN_XML),
        ("meta-llama-Llama-3.1-8B-Instruct", tool_formats.LLAMA_3),
        ("meta-llama-Llama-3.2-3B-Instruct", tool_formats.LLAMA_3),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_call_as_a_published_template_writes_it_is_legal_and_parses(name, format):
    source = (llama_cpp_checkout() / "models" / "templates" / f"{name}.jinja").read_text()
    lexicon = Lexicon(models.byte_vocabulary() | {"tokenizer.chat_template": source}, models.VOCAB)
    assert lexicon.template.tool_format == format
    call = {"type": "function", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}
    messages = [{"role": "user", "content": "go"}, {"role": "assistant", "tool_calls": [call]}]
    text = lexicon.tokenizer.decode(
        lexicon.template.encode(messages, tools=TOOLS, add_generation_prompt=False)
    )
    written = text[text.rindex(format.opener + format.before_name + "weather") :].split("<|")[0]
    calls = Calls(format, TOOLS, parallel=False)
    assert Grammar(until(format.opener, calls.after_opener())).accepts(written)
    assert [json.loads(each["function"]["arguments"]) for each in calls.parse(written)] == [ARGUMENTS]
