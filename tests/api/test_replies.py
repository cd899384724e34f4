"""Whole chats with published templates, on a model that writes a given text unless a mask forbids it."""

import json
import re

import pytest

import jaxir
from jaxir.api.chat import chat_prompt
from tests.support import chats
from tests.support.chats import calls_in, published
from tests.support.data import SHARED

CASES = SHARED / "replies.jsonl"
QUESTION = [{"role": "user", "content": "Go."}]
NOTE = {"name": "note", "parameters": {"properties": {"text": {"type": "string"}}}}
CLOCK = {"name": "clock"}
QWEN, THINKER, LLAMA = "Qwen-Qwen2.5-7B-Instruct", "Qwen3.5-4B", "meta-llama-Llama-3.3-70B-Instruct"
HERMES_CALL = '<tool_call>\n{"name": "note", "arguments": {"text": "a;b"}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=note>\n<parameter=text>\na;b\n</parameter>\n</function>\n</tool_call>"
NOTED = [["note", {"text": "a;b"}]]
PERSON = {"type": "object", "properties": {"name": {"type": "string"}}}


@pytest.fixture(scope="module")
def puppet(tmp_path_factory):
    return chats.Puppet(tmp_path_factory.mktemp("puppet"))


@pytest.fixture
def chat(puppet):
    return lambda name, writes, messages=QUESTION, **keywords: puppet.chat(
        published(name), messages, writes, **keywords
    )[0]


@pytest.fixture
def prompt(puppet):
    def prompt(name, messages=QUESTION, **keywords):
        with puppet.using(published(name)) as llm:
            return llm.tokenizer.decode(chat_prompt(llm._prompts, messages, **keywords))

    return prompt


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=case["name"]) for case in map(json.loads, CASES.read_text().splitlines())]
    if CASES.exists()
    else [
        pytest.param(
            None, marks=pytest.mark.skip("the public test data replies.jsonl is not beside the checkout")
        )
    ],
)
def test_a_chat_that_went_wrong_elsewhere(case, puppet, chat, prompt):
    expect, name, messages = case["expect"], case["template"], case["messages"]
    out = chat(name, case["model_writes"], messages, **case["keywords"])
    assert out.tokens == puppet.tokens(case["model_writes"])
    assert out.finish_reason == ("tool_calls" if expect.get("calls") else "stop")
    got = {"text": out.text, "reasoning": out.reasoning, "calls": calls_in(out.tool_calls)}
    assert {part: got[part] for part in expect.keys() & got} == {
        part: expect[part] for part in expect.keys() & got
    }
    assert expect.get("prompt_holds", "") in prompt(name, messages, **case["keywords"])


@pytest.mark.parametrize(
    ("name", "writes"), [(QWEN, HERMES_CALL), (THINKER, f"Hm\n</think>\n\nSo.\n{XML_CALL}")]
)
@pytest.mark.parametrize("kind", ["stop string", "stop sequence", "end token"])
def test_nothing_of_the_callers_cuts_a_call(puppet, chat, name, writes, kind):
    token = puppet.tokens(";")[0]
    stop = {
        "stop string": {"stop": ";"},
        "stop sequence": {"stop": [[token]]},
        "end token": {"end_tokens": [token]},
    }
    out = chat(name, writes, tools=[NOTE], **stop[kind])
    assert (calls_in(out.tool_calls), out.finish_reason, out.stop_string) == (NOTED, "tool_calls", None)


def test_nothing_of_the_callers_cuts_a_json_value(puppet, chat):
    token = puppet.tokens(";")[0]
    out = chat(QWEN, '{"name": "a;b"}', schema=PERSON, stop=[";", "}", [token]], end_tokens=[token])
    assert (out.text, out.finish_reason) == ('{"name": "a;b"}', "stop")


def test_a_stop_string_ends_the_answer_and_the_calls_after_it(chat):
    out = chat(THINKER, f"a;b\n</think>\n\nc;d{XML_CALL}", tools=[NOTE], stop=";")
    assert (out.reasoning, out.text, out.tool_calls, out.stop_string) == ("a;b", "c", [], ";")


def test_arguments_stream_as_they_come_and_a_cut_call_is_not_reported(puppet):
    out, chunks = puppet.chat(
        published("Qwen3-Coder"), QUESTION, XML_CALL, tools=[NOTE], max_tokens=XML_CALL.index("b")
    )
    assert (out.text, out.tool_calls, out.finish_reason) == ("", [], "length")
    assert "".join(each.arguments for chunk in chunks for each in chunk.call_deltas) == '{"text": "a;'


def test_a_thought_holds_a_call_only_if_the_reply_ends_with_it(chat):
    drafted = chat(THINKER, f"Like {XML_CALL} no.\n</think>\n\nHi", tools=[NOTE])
    assert (drafted.reasoning, drafted.text, drafted.tool_calls) == (f"Like {XML_CALL} no.", "Hi", [])
    made = chat(THINKER, f"So:\n{XML_CALL}", tools=[NOTE], reasoning_budget=40)
    assert (made.reasoning, calls_in(made.tool_calls)) == ("So:", NOTED)
    invalid = chat(THINKER, XML_CALL.replace("text", "next"), tools=[NOTE])
    assert (invalid.reasoning, invalid.tool_calls) == (XML_CALL.replace("text", "next"), [])


@pytest.mark.parametrize(
    ("name", "call"), [(QWEN, HERMES_CALL), (LLAMA, '{"name": "note", "parameters": {"text": "a;b"}}')]
)
def test_a_reply_with_tools_and_a_schema_is_a_call_or_fits_the_schema(chat, name, call):
    assert calls_in(chat(name, call, tools=[NOTE], schema=PERSON).tool_calls) == NOTED
    for answer in ('{"name": "note"}', '{"name": "<tool_call>"}'):
        assert chat(name, answer, tools=[NOTE], schema=PERSON).text == answer
    assert chat(name, 'Hi{"name": "A"}', tools=[NOTE], schema=PERSON).text.startswith("{")


def test_a_header_tells_an_answer_from_a_call(chat):
    final = "<|channel|>final<|message|>true"
    assert chat("openai-gpt-oss-120b", final, tools=[NOTE], schema={"type": "boolean"}).text == "true"
    assert chat("openai-gpt-oss-120b", final, max_tokens=14).text == ""


def test_prose_may_start_as_a_call_of_llamas_does(chat):
    assert chat(LLAMA, '{"name": "Ann"} ok', tools=[NOTE]).text == '{"name": "Ann"} ok'


def test_what_masks_cannot_enforce_is_checked(chat):
    distinct = {"type": "array", "uniqueItems": True}
    tool = {"name": "f", "parameters": {"properties": {"a": distinct}}}
    for items, reasons in {"[1, 2]": ("tool_calls", "stop"), "[1, 1]": ("error", "error")}.items():
        call = chat(
            QWEN, f'<tool_call>\n{{"name": "f", "arguments": {{"a": {items}}}}}\n</tool_call>', tools=[tool]
        )
        answer = chat(THINKER, f"Hm</think>{items}", schema=distinct)
        assert (call.finish_reason, answer.finish_reason) == reasons
        assert bool(call.tool_calls) == (reasons[0] == "tool_calls")


@pytest.mark.parametrize("flat", [False, True])
def test_allowed_tools_are_a_part_of_those_listed(chat, prompt, flat):
    allowed = {
        "mode": "required",
        "tools": [{"type": "function", **(CLOCK if flat else {"function": CLOCK})}],
    }
    keywords = {
        "tools": [NOTE, CLOCK],
        "tool_choice": {"type": "allowed_tools", **(allowed if flat else {"allowed_tools": allowed})},
    }
    assert calls_in(chat(QWEN, HERMES_CALL, max_tokens=200, **keywords).tool_calls) == [["clock", {}]]
    assert prompt(QWEN, **keywords) == prompt(QWEN, tools=[NOTE, CLOCK])


def test_call_ids_are_new_in_each_turn_and_have_the_templates_shape(chat):
    first = chat(QWEN, f"{HERMES_CALL}\n{HERMES_CALL}", tools=[NOTE], parallel_tool_calls=True).tool_calls
    history = [
        *QUESTION,
        {"role": "assistant", "tool_calls": first},
        *[{"role": "tool", "content": "ok"}] * 2,
    ]
    later = [chat(QWEN, HERMES_CALL, history, tools=[NOTE], seed=seed).tool_calls[0] for seed in (1, 2)]
    assert len({call["id"] for call in first + later}) == 4
    (call,) = chat(
        "mistralai-Mistral-Nemo-Instruct-2407",
        '[TOOL_CALLS][{"name": "clock", "arguments": {}}]',
        tools=[CLOCK],
    ).tool_calls
    assert re.fullmatch("[A-Za-z0-9]{9}", call["id"])


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        (THINKER, "<think>\n\n</think>\n\n"),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "<think>\n</think>\n\n"),
        ("MiniMax-M3", "ai\n</mm:think>"),
        ("IFM-K2-Horizon", "</ifm|think>"),
    ],
)
def test_no_effort_closes_the_thought_in_the_prompt(chat, prompt, name, ending):
    assert prompt(name, reasoning_effort="none").endswith(ending)
    assert chat(name, "Yes.", reasoning_effort="none").text == "Yes."


def test_effort_reaches_the_template(chat, prompt):
    assert "Reasoning: low" in prompt("openai-gpt-oss-120b", reasoning_effort="low")
    assert prompt("deepseek-ai-DeepSeek-V3.2", reasoning_effort="high").endswith("<think>")
    out = chat(
        "openai-gpt-oss-120b", "<|channel|>analysis<|message|>Yes.", reasoning_effort="none", max_tokens=99
    )
    assert out.reasoning == ""


@pytest.mark.parametrize("name", [QWEN, THINKER, "openai-gpt-oss-120b", "google-gemma-4-31B-it"])
def test_a_begun_reply_is_continued(chat, prompt, name):
    messages = [*QUESTION, {"role": "assistant", "content": "Roses are "}]
    assert prompt(name, messages, continue_final_message=True).endswith("Roses are ")
    out = chat(name, "\nred", messages, continue_final_message=True)
    assert (out.reasoning, out.text) == ("", "\nred")


def test_a_begun_thought_is_continued(chat):
    messages = [*QUESTION, {"role": "assistant", "content": "<think>\nFirst"}]
    out = chat("Qwen-QwQ-32B", ", so\n</think>\n\nYes.", messages, continue_final_message=True)
    assert (out.reasoning, out.text) == (", so", "Yes.")


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        (QWEN, {"continue_final_message": True}, "only an assistant's message"),
        (QWEN, {"reasoning_effort": 3}, "reasoning_effort must be text"),
        (QWEN, {"tools": [NOTE], "tool_choice": {"type": "allowed_tools", "tools": [CLOCK]}}, "not 'clock'"),
        (
            QWEN,
            {"tools": [NOTE], "tool_choice": {"type": "allowed_tools", "mode": "all", "tools": []}},
            "mode",
        ),
    ],
)
def test_bad_requests(chat, name, keywords, message):
    with pytest.raises(jaxir.JaxirError, match=message):
        chat(name, "", **keywords)
