"""The `openai` and `anthropic` clients and pydantic-ai, against one real server process.

Its model is random, so `logit_bias` makes the choices that a grammar leaves open.
"""

import asyncio
import json
import re
from typing import Literal

import anthropic
import numpy as np
import openai
import pydantic
import pytest
from pydantic_ai import Agent, NativeOutput, ToolOutput
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

import jaxir
from tests.support import models
from tests.support.server import KEY, serving

CTX = 4096
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ '\n' if not loop.first }}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)
RECOMMENDED = {"temperature": 0.5, "top_k": 7, "repeat_penalty": 1.5}
HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Bern"]}}, "required": ["city"]}
TOOL = {"name": "weather", "description": "Today's", "parameters": CITY}
ANTHROPIC_TOOL = {"name": "weather", "description": "Today's", "input_schema": CITY}
LETTERS = {"logit_bias": dict.fromkeys(range(ord("a"), ord("z") + 1), 30)}

streamed_or_not = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


class Forecast(pydantic.BaseModel):
    sky: Literal["clear", "grey"]
    windy: bool


def favouring(characters):
    """A reply takes the first chance of each, opens no <think>, and then ends as soon as it may."""
    biases = dict.fromkeys(characters.encode(), 50) | {models.TURN_END: 40, ord("h"): -40}
    return {"logit_bias": biases, "presence_penalty": 20, "seed": 0}


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    metadata = {"llama.context_length": np.uint32(2 * CTX), "tokenizer.chat_template": TEMPLATE}
    keys = {"temp": np.float32(0.5), "top_k": np.int32(7), "penalty_repeat": np.float32(1.5)}
    metadata |= {f"general.sampling.{key}": value for key, value in keys.items()}
    return models.write_llama(tmp_path_factory.mktemp("clients") / "tiny.gguf", metadata=metadata)


@pytest.fixture(scope="module")
def llm(model_file):
    return jaxir.load(model_file, ctx=CTX)


@pytest.fixture(scope="module")
def server(model_file):
    with serving(model_file, model_file.parent, "--ctx", CTX, "--max-batch", 1) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def respond(server, streams):
    def ask(input=HELLO, **keywords):
        if not streams:
            return server.client.responses.parse(model="any", input=input, **keywords)
        with server.client.responses.stream(model="any", input=input, **keywords) as events:
            return list(events)[-1].response

    return ask


@pytest.fixture
def message(claude, streams):
    def ask(messages=HELLO, max_tokens=200, **keywords):
        if not streams:
            return claude.messages.parse(model="any", messages=messages, max_tokens=max_tokens, **keywords)
        with claude.messages.stream(
            model="any", messages=messages, max_tokens=max_tokens, **keywords
        ) as events:
            return events.get_final_message()

    return ask


def expected_after(llm, id, arguments, **keywords):
    """The Python API's reply to the tool's result."""
    call = {"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}}
    asked = {"role": "assistant", "content": "", "tool_calls": [call]}
    turns = [*HELLO, asked, {"role": "tool", "tool_call_id": id, "content": "sunny"}]
    return llm.chat(turns, tools=[TOOL], max_tokens=8, seed=1, **RECOMMENDED, **LETTERS, **keywords)


@streamed_or_not
def test_responses_finish_a_tool_round_trip_and_a_structured_answer(respond, llm):
    tools = [{"type": "function", **TOOL}]
    asked = respond(tools=tools, tool_choice="required", extra_body=favouring("<"))
    (call,) = asked.output
    assert (asked.status, call.name) == ("completed", "weather")
    assert json.loads(call.arguments)["city"] in ("Oslo", "Bern")

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    turns, expected = [*HELLO, call, result], expected_after(llm, call.call_id, call.arguments)
    answer = respond(turns, tools=tools, max_output_tokens=8, extra_body=LETTERS | {"seed": 1})
    assert (answer.output_text, answer.usage.input_tokens) == (expected.text, expected.usage.prompt_tokens)
    assert (answer.status, answer.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert isinstance(respond(turns, text_format=Forecast, extra_body=favouring("{")).output_parsed, Forecast)


@streamed_or_not
def test_messages_finish_a_tool_round_trip_and_a_structured_answer(message, claude, llm):
    asked = message(tools=[ANTHROPIC_TOOL], tool_choice={"type": "any"}, extra_body=favouring("<"))
    (call,) = asked.content
    assert (asked.stop_reason, call.name) == ("tool_use", "weather")
    assert call.input["city"] in ("Oslo", "Bern")

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "sunny"}
    turns = [*HELLO, {"role": "assistant", "content": asked.content}, {"role": "user", "content": [result]}]
    expected = expected_after(llm, call.id, call.input)
    answer = message(turns, 8, tools=[ANTHROPIC_TOOL], extra_body=LETTERS | {"seed": 1})
    assert (answer.content[0].text, answer.stop_reason) == (expected.text, "max_tokens")
    counted = claude.messages.count_tokens(model="any", messages=turns, tools=[ANTHROPIC_TOOL]).input_tokens
    assert answer.usage.input_tokens + answer.usage.cache_read_input_tokens == counted
    assert counted == expected.usage.prompt_tokens
    assert isinstance(
        message(turns, output_format=Forecast, extra_body=favouring("{")).parsed_output, Forecast
    )


@streamed_or_not
@pytest.mark.parametrize("output", [ToolOutput, NativeOutput])
@pytest.mark.parametrize("kind", [OpenAIResponsesModel, OpenAIChatModel, AnthropicModel])
def test_pydantic_ai_finishes_a_tool_round_trip_and_a_structured_answer(server, kind, output, streams):
    cities = []

    def weather(city: Literal["Oslo", "Bern"]) -> str:
        cities.append(city)
        return "sunny"

    def settings(_):
        return {"extra_body": favouring("f{" if cities else "w<"), "max_tokens": 300}

    async def run():
        if kind is AnthropicModel:
            client = anthropic.AsyncAnthropic(base_url=server.url, api_key=KEY, max_retries=0)
            provider = AnthropicProvider(anthropic_client=client)
        else:
            client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
            provider = OpenAIProvider(openai_client=client)
        model = kind("any", provider=provider, profile={"supports_json_schema_output": True})
        agent = Agent(
            model, instructions="Be brief.", tools=[weather], output_type=output(Forecast), retries=0
        )
        async with client:
            if not streams:
                return (await agent.run("Hello", model_settings=settings)).output
            async with agent.run_stream("Hello", model_settings=settings) as result:
                return await result.get_output()

    assert isinstance(asyncio.run(run()), Forecast)
    assert cities in (["Oslo"], ["Bern"])


@streamed_or_not
def test_reasoning_comes_apart_and_goes_back(respond, message, llm):
    thinks = {"enable_thinking": True}
    expected = llm.chat(HELLO, template=thinks, reasoning_budget=5, max_tokens=30, **LETTERS)
    greedy = LETTERS | {"temperature": 0}
    reply = message(HELLO, 30, thinking={"type": "enabled", "budget_tokens": 5}, extra_body=greedy)
    assert (reply.content[0].thinking, reply.content[1].text) == (expected.reasoning, expected.text)

    past = {"role": "assistant", "content": expected.text, "reasoning_content": expected.reasoning}
    length = llm.chat([*HELLO, past, *HELLO], max_tokens=0).usage.prompt_tokens
    usage = message([*HELLO, {"role": "assistant", "content": reply.content}, *HELLO], 1).usage
    assert usage.input_tokens + usage.cache_read_input_tokens == length

    cut = respond(max_output_tokens=5, extra_body=greedy | {"chat_template_kwargs": thinks})
    assert cut.output[0].content[0].text == expected.reasoning
    assert cut.usage.output_tokens_details.reasoning_tokens == 5
    turns = [*HELLO, cut.output[0], {"role": "assistant", "content": expected.text}, *HELLO]
    assert respond(turns, max_output_tokens=1).usage.input_tokens == length


@streamed_or_not
def test_a_begun_message_is_continued_up_to_a_stop_sequence(message, llm):
    turns = [*HELLO, {"role": "assistant", "content": "Well"}]
    text = llm.chat(turns, continue_final_message=True, max_tokens=9, **LETTERS).text
    reply = message(turns, stop_sequences=[text[5:]], extra_body=LETTERS | {"temperature": 0})
    assert reply.content[0].text == text[: text.index(text[5:])]
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", text[5:])


def chat(server, **fields):
    status, reply, _ = server.call("/v1/chat/completions", {"messages": HELLO} | fields)
    assert status == 200, reply
    return reply["choices"][0]["message"], reply["usage"]["completion_tokens"]


def test_a_calls_arguments_are_streamed_as_they_come(server):
    tools = [{"type": "function", "function": TOOL}]
    settings = {"tools": tools, "tool_choice": "required", **favouring("<")}
    chunks = server.client.chat.completions.create(model="any", messages=HELLO, stream=True, **settings)
    first, *others = (each for chunk in chunks for each in chunk.choices[0].delta.tool_calls or ())
    (call,) = chat(server, **settings)[0]["tool_calls"]
    assert (first.id, first.function.name, len(others) > 5) == (call["id"], "weather", True)
    assert "".join(each.function.arguments for each in (first, *others)) == call["function"]["arguments"]


def test_the_recommended_sampling_fills_what_a_request_leaves_out(server, llm):
    common = {"seed": 2, "max_tokens": 20, "ignore_eos": True}
    cases = [({}, RECOMMENDED), ({"top_k": -1}, RECOMMENDED | {"top_k": 0}), ({"temperature": 0}, {})]
    texts = [chat(server, **common, **given)[0]["content"] for given, _ in cases]
    assert texts == [llm.chat(HELLO, **common, **meant).text for _, meant in cases]
    assert len(set(texts)) == 3


def test_max_tokens_past_the_context_is_a_ceiling(server, claude):
    long = [{"role": "user", "content": "a" * (CTX - 40)}]
    room = CTX - claude.messages.count_tokens(model="any", messages=long).input_tokens
    assert [chat(server, messages=long, max_tokens=n, **LETTERS)[1] for n in (10**9, -1)] == [room] * 2
    reply = claude.messages.create(model="any", messages=long, max_tokens=CTX, extra_body=LETTERS)
    assert (reply.stop_reason, reply.usage.output_tokens) == ("model_context_window_exceeded", room)
    assert claude.messages.count_tokens(model="any", messages=long * 9).input_tokens > 8 * CTX


def test_the_fields_of_vllm_and_llama_cpp_take_effect(server):
    assert re.fullmatch(r"[x-z]{3}\d", chat(server, guided_regex=r"[x-z]{3}\d", **LETTERS)[0]["content"])
    assert chat(server, structured_outputs={"choice": ["yes", "no"]}, **LETTERS)[0]["content"] in (
        "yes",
        "no",
    )
    shaped = chat(server, response_format={"type": "json_object", "schema": CITY}, **favouring("{}"))[0]
    assert json.loads(shaped["content"]) in ({"city": "Oslo"}, {"city": "Bern"})
    ending = {"logit_bias": [[ord("a"), 90]], "stop_token_ids": [ord("a")]}
    assert [chat(server, **ending, min_tokens=n)[1] for n in (0, 4)] == [1, 5]

    tools = [{"type": "function", "function": TOOL | {"name": name}} for name in "ab"]
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "b"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    calls = chat(server, tools=tools, tool_choice=choice, **favouring("<a"))[0]["tool_calls"]
    assert [call["function"]["name"] for call in calls] == ["b"]


def test_anthropics_routes_refuse_in_its_shape(server, claude):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: .* context holds 4,096"):
        claude.messages.create(model="any", messages=[{"role": "user", "content": "a" * CTX}], max_tokens=1)
    body = {"messages": HELLO}
    for (status, reply, _), expected in [
        (
            server.call("/v1/messages", body, key=None, **{"x-api-key": "sesam"}),
            (401, "authentication_error"),
        ),
        (server.call("/v1/messages", body | {"stream": "false"}), (400, "invalid_request_error")),
        (server.call("/v1/messages/count_tokens", b"["), (400, "invalid_request_error")),
        (server.call("/v1/messages/batches"), (404, "not_found_error")),
    ]:
        assert (status, reply["error"]["type"], reply["type"]) == (*expected, "error")


def test_a_stream_that_fails_raises_in_each_client(server, claude):
    cornered = {"model": "any", "stream": True, "extra_body": {"allowed_token_ids": [ord("z")]}}
    shaped = {"format": {"type": "json_schema", "schema": CITY}}
    for events, error in [
        (server.client.responses.create(input=HELLO, text=shaped, **cornered), openai.APIError),
        (
            claude.messages.create(messages=HELLO, max_tokens=9, output_config=shaped, **cornered),
            anthropic.APIError,
        ),
    ]:
        with pytest.raises(error, match="no legal token"):
            list(events)


@pytest.mark.slow
def test_requests_made_from_the_description_cause_no_server_error(model_file, tmp_path):
    """Most of them give no `max_tokens`, so the context is short."""
    with serving(model_file, tmp_path, "--ctx", 64, "--max-batch", 1) as own:
        own.fuzz(tmp_path, 30, "--include-path-regex", "^/v1/(responses|messages)")
        for route in ("/v1/responses", "/v1/messages", "/v1/messages/count_tokens"):
            assert own.metric("jaxir_requests_total", route=route, status="200") > 20
