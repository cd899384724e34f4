"""Each family's own chat template, from a llama.cpp checkout."""

import json
import re

import pytest

from jaxir.schema import Grammar
from jaxir.text import ChatTemplate, Tokenizer, tool_formats
from jaxir.text.reasoning import THINK_TAGS
from jaxir.text.reply_reader import Phase
from jaxir.text.tool_calls import Calls, read_tools
from tests.support.data import reference
from tests.support.transformers_models import llama_cpp_checkout
from tests.text.vocabularies import CONTROL, byte_pairs

ARGUMENTS = {"city": 'São "Paulo"', "days": 3, "units": ["mm", "°C"]}
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "units": {"type": "array"}}
TOOLS = read_tools([{"name": "weather", "parameters": {"type": "object", "properties": PROPERTIES}}])
CALL = {
    "id": "call_0",
    "type": "function",
    "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)},
}
QUESTION = {"role": "user", "content": "go"}
METADATA = byte_pairs({"<|tool_call|>": CONTROL})
TOKENIZER = Tokenizer(METADATA)
ENDS = re.compile(
    r"</s>|<\|(im_end|eot_id|eom_id|call|end)\|>|<\|tool_response>|<.end▁of▁sentence.>|<end_of_turn>"
)

FORMATS = {
    "Qwen-Qwen2.5-7B-Instruct": "HERMES",
    "Qwen-Qwen3-0.6B": "HERMES",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "HERMES",
    "Qwen3-Coder": "QWEN_XML",
    "Qwen3.5-4B": "QWEN_XML",
    "meta-llama-Llama-3.1-8B-Instruct": "LLAMA_3",
    "meta-llama-Llama-3.2-3B-Instruct": "LLAMA_3",
    "google-gemma-4-31B-it": "GEMMA_4",
    "openai-gpt-oss-120b": "HARMONY",
    "mistralai-Mistral-Nemo-Instruct-2407": "MISTRAL_JSON",
    "Mistral-Small-3.2-24B-Instruct-2506": "MISTRAL",
    "mistralai-Ministral-3-14B-Reasoning-2512": "MISTRAL",
    "unsloth-mistral-Devstral-Small-2507": "MISTRAL",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "DEEPSEEK_V3",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "DEEPSEEK_V3",
    "deepseek-ai-DeepSeek-V3.1": "DEEPSEEK_V3_1",
    "deepseek-ai-DeepSeek-V3.2": "DEEPSEEK_V3_2",
    "deepseek-ai-DeepSeek-V4": "DEEPSEEK_V4",
    "microsoft-Phi-3.5-mini-instruct": "HERMES",
    "google-gemma-2-2b-it": "HERMES",
    "llama-cpp-rwkv-world": "HERMES",
}


def published(name):
    return (llama_cpp_checkout() / "models" / "templates" / f"{name}.jinja").read_text()


def template(source):
    return ChatTemplate(METADATA | {"tokenizer.chat_template": source}, TOKENIZER)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_it_renders_as_in_transformers(name):
    reference("transformers")
    from transformers.utils.chat_template_utils import render_jinja_template

    source = published(name)
    messages = [QUESTION, {"role": "assistant", "content": " é < 3\n"}, {"role": "user", "content": "and?"}]
    conversations = [] if "tool_use" in name else [(messages, None)]
    if conversations and "gemma-2" not in name:
        conversations.append(([{"role": "system", "content": "Be brief."}, *messages], None))
    if re.search(r"\{%[^}]*\btools\b", source):
        conversations.append((messages, read_tools([TOOLS[0]["function"] | {"description": "Rain?"}])))
    for conversation, tools in conversations:
        for thinking in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
            variables = {"tools": tools, "add_generation_prompt": True, **thinking}
            (expected,), _ = render_jinja_template(
                [conversation], chat_template=source, bos_token="<s>", eos_token="</s>", **variables
            )
            assert TOKENIZER.decode(template(source).encode(conversation, **variables)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("name", "format"), FORMATS.items())
def test_calls_as_it_writes_them_are_legal_and_parse(name, format):
    chat, format = template(published(name)), getattr(tool_formats, format)
    assert chat.tool_format == format
    assert "weather" in TOKENIZER.decode(chat.encode([QUESTION], tools=TOOLS))
    several = not re.search("gpt-oss|meta-llama", name)
    history = [QUESTION, {"role": "assistant", "tool_calls": [CALL, CALL | {"id": "call_1"}][: 1 + several]}]
    results = [{"role": "tool", "content": "dry"}] * (1 + several)
    assert "dry" in TOKENIZER.decode(chat.encode(history + results, tools=TOOLS))

    text = TOKENIZER.decode(chat.encode(history, tools=TOOLS, add_generation_prompt=False))
    start = text.rindex(format.opener or " to=functions.", 0, text.index("São"))
    written = ENDS.split(text[start:])[0].rstrip()
    calls, reasoning = Calls(format, TOOLS, parallel=True), chat.reasoning or THINK_TAGS
    for required in (False, True):
        assert Grammar(reasoning.with_calls(Phase.MAY_THINK, calls, required)).accepts(written)
    reader = reasoning.reader(Phase.MAY_THINK, calls, required=False)
    assert {reader.push(letter) for letter in written} == {("", "")}
    assert [json.loads(each["function"]["arguments"]) for each in reader.tool_calls()] == [ARGUMENTS] * len(
        results
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "thinking", "reply"),
    [
        ("Qwen3.5-4B", True, "hm\n</think>\n\nyes"),
        ("Qwen3.5-4B", False, "yes"),
        ("google-gemma-4-31B-it", True, "<|channel>thought\nhm\n<channel|>yes"),
        ("google-gemma-4-31B-it", False, "yes"),
        ("deepseek-ai-DeepSeek-V3.1", True, "hm</think>yes"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", True, "[THINK]hm[/THINK]yes"),
        ("llama-cpp-rwkv-world", True, "hm</think>\nyes"),
        (
            "openai-gpt-oss-120b",
            True,
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>yes",
        ),
    ],
)
def test_reasoning_is_set_apart(name, thinking, reply):
    chat = template(published(name))
    phase = chat.reasoning.first_phase(TOKENIZER.decode(chat.encode([QUESTION], enable_thinking=thinking)))
    assert Grammar(chat.reasoning.before(phase, "yes")).accepts(reply)
    assert chat.reasoning.reader(phase, None, False).push(reply, final=True) == ("hm" * thinking, "yes")


def test_phi_4_takes_its_tools_in_the_system_message_and_its_calls_as_markers():
    chat = template(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|end|>{% endfor %}"
    )
    quoting = {"role": "tool", "content": "<|tool_call|>"}
    ids = chat.encode([QUESTION, {"role": "assistant", "tool_calls": [CALL]}, quoting], tools=TOOLS)
    system, _, written, _, _ = TOKENIZER.decode(ids).split("<|end|>")
    assert system == f"<|system|><|tool|>{json.dumps([TOOLS[0]['function']])}<|/tool|>"
    assert ids.count(2) == 1
    calls, written = Calls(chat.tool_format, TOOLS, False), written.removeprefix("<|assistant|>")
    assert Grammar(THINK_TAGS.with_calls(Phase.ANSWERING, calls, True)).accepts(written)
    assert json.loads(calls.parse(written)[0]["function"]["arguments"]) == ARGUMENTS
