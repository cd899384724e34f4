"""The translations of the Responses and Messages APIs. Replies are checked by the clients' own types."""

import copy
from dataclasses import replace

import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from jaxir import JaxirError
from jaxir.api.bodies.completions import ChatBody
from jaxir.engine.results import CallDelta, Chunk, Usage
from jaxir.serve.dialects.completions_writer import CompletionsWriter
from jaxir.serve.dialects.messages_body import MessagesBody
from jaxir.serve.dialects.messages_writer import MessagesWriter
from jaxir.serve.dialects.responses_body import ResponsesBody
from jaxir.serve.dialects.responses_writer import ResponsesWriter
from jaxir.serve.settings import HttpError

URL, SCHEMA = "data:image/png;base64,AA==", {"type": "object"}
RESPONSES = {
    "instructions": "Be brief",
    "input": [
        {"role": "user", "content": [{"type": "input_image", "image_url": URL, "detail": "auto"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"role": "assistant", "id": "m", "content": [{"type": "output_text", "text": "So", "parsed": 1}]},
        *({"type": "function_call", "call_id": id, "name": "f", "arguments": '{"é": 1}'} for id in "ab"),
        *(
            {"type": "function_call_output", "call_id": id, "output": [{"type": "input_text", "text": id}]}
            for id in "ab"
        ),
        {"role": "user", "content": [{"type": "input_text", "text": "More"}]},
    ],
    "tools": [{"type": "function", "name": "f", "parameters": SCHEMA, "strict": True}],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}},
    "reasoning": {"effort": "none", "summary": "auto"},
    "include": ["reasoning.encrypted_content"],
    "max_output_tokens": 9,
    "store": False,
}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
MESSAGES = {
    "system": [{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}],
    "messages": [
        {"role": "user", "content": [IMAGE]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm", "signature": "x"},
                {"type": "text", "text": "So"},
                *({"type": "tool_use", "id": id, "name": "f", "input": {"é": 1}} for id in "ab"),
            ],
        },
        {
            "role": "user",
            "content": [
                *({"type": "tool_result", "tool_use_id": id, "content": id} for id in "ab"),
                {"type": "text", "text": "More"},
            ],
        },
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
    "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    "thinking": {"type": "disabled"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "max_tokens": 9,
    "metadata": {"user_id": "a"},
}


def text(given):
    return [{"type": "text", "text": given}]


def call(id, arguments='{"é": 1}'):
    return {"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}}


CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": URL}}]},
        {
            "role": "assistant",
            "content": text("So"),
            "reasoning_content": "Hm",
            "tool_calls": [*map(call, "ab")],
        },
        *({"role": "tool", "tool_call_id": id, "content": text(id)} for id in "ab"),
        {"role": "user", "content": text("More")},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    "reasoning_effort": "none",
    "max_tokens": 9,
}
BODIES = [(ChatBody, CHAT), (ResponsesBody, RESPONSES), (MessagesBody, MESSAGES)]


@pytest.mark.parametrize(("model", "body"), BODIES[1:])
def test_one_conversation_is_the_same_request_in_each_api(model, body):
    got, expected = model.read(body).call(), ChatBody.read(CHAT).call()
    assert (got.prompts, got.keywords) == (expected.prompts, expected.keywords)


def test_a_failed_tool_says_so():
    result = {"type": "tool_result", "tool_use_id": "a", "content": "no", "is_error": True}
    ((message,),) = MessagesBody.read({"messages": [{"role": "user", "content": [result]}]}).call().prompts
    assert message["content"] == text("Error: ") + text("no")


def test_no_item_of_two_replies_in_a_row_is_lost():
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]}
    items = [thought, *({"role": "assistant", "content": each} for each in "ab"), thought, thought]
    (messages,) = ResponsesBody.read({"input": items}).call().prompts
    found = [(each["content"], each.get("reasoning_content")) for each in messages]
    assert found == [("a", "Hm"), ("b", "Hm"), ("", "Hm")]


def saying(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("model", "fields", "message"),
    [
        (ResponsesBody, {"previous_response_id": "a"}, "'previous_response_id' .* send the whole conv"),
        (ResponsesBody, {"background": True}, "'background' is not supported"),
        (ResponsesBody, {"include": ["message.output_text.logprobs"]}, "'include' is not supported"),
        (ResponsesBody, {"text": {"verbosity": "low"}}, "'text.verbosity' is not supported"),
        (ResponsesBody, {"tools": [{"type": "web_search"}]}, r"^tools\[0\].type must .* not 'web_search'"),
        (ResponsesBody, {"input": [{"type": "item_reference"}]}, r"^input\[0\].type must be one of"),
        (ResponsesBody, {"input": saying({"type": "input_image", "file_id": "a"})}, "needs 'image_url'"),
        (MessagesBody, {"container": "a"}, "'container' is not supported"),
        (MessagesBody, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "not 'bash_20250124'"),
        (MessagesBody, {"messages": saying({"type": "document"})}, r"content\[0\].type must .* 'document'"),
        (MessagesBody, {"messages": saying({"type": "text", "text": 1})}, r"\[0\].text must be text, not 1"),
        (MessagesBody, {"messages": saying({"type": "image", "source": {"type": "url"}})}, "not 'url'"),
        (MessagesBody, {"tool_choice": {"type": "any", "disable_parallel_tool_use": "no"}}, "true or false"),
    ],
)
def test_what_is_lacking_is_refused_by_name(model, fields, message):
    with pytest.raises(JaxirError, match=message):
        model.read(dict(BODIES)[model] | fields)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize(("model", "body"), BODIES)
def test_any_value_in_any_place_is_taken_or_refused(model, body):
    body, refused = copy.deepcopy(body), []
    for holder, key in list(places(body)):
        kept = holder[key]
        for holder[key] in (None, True, -1, 10**400, "", "\ud800", [], [[]], {}, {"\ud800": 1, "type": []}):
            try:
                model.read(body).call()
            except JaxirError as error:
                refused.append(str(error))
        holder[key] = kept
    assert len(refused) > 300
    assert max(map(len, refused)) < 250


def chunk(text="", reasoning="", *deltas):
    return Chunk(text, [0], None, None, reasoning, [], call_deltas=[CallDelta(*each) for each in deltas])


def ended(chunks, reason, calls=(), **fields):
    usage = Usage(7, len(chunks), cached_tokens=3, reasoning_tokens=2)
    return [
        *chunks[:-1],
        replace(chunks[-1], finish_reason=reason, tool_calls=[*calls], usage=usage, **fields),
    ]


PIECES = [
    chunk("", "H"),
    chunk("S", "m"),
    chunk("o", "", (0, "a", "f", "")),
    chunk("", "", (0, "a", "f", '{"é"'), (0, "a", "f", ": 1}"), (1, "b", "f", "{")),
    chunk("", "", (1, "b", "f", "}")),
]
CALLING = ended(PIECES, "tool_calls", [call("a"), call("b", "{}")])
CUT = ended(PIECES[:-1], "length", [call("a")])


def written(model, writer, chunks, **fields):
    """The whole reply, and the events of its stream."""
    own = writer(replace(model.read(dict(BODIES)[model] | fields).call(), model="m"), None)
    events = own.opening(7) + [event for each in chunks for event in own.add(0, each)] + own.closing([chunks])
    return own.body([chunks]), events


def test_a_response_and_its_events_have_openais_types():
    whole, events = written(ResponsesBody, ResponsesWriter, CALLING)
    response = Response.model_validate(whole)
    assert [item.type for item in response.output] == ["reasoning", "message", *["function_call"] * 2]
    assert (response.output_text, response.usage.output_tokens_details.reasoning_tokens) == ("So", 2)
    typed = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event.sequence_number for event in typed] == list(range(len(events)))
    assert typed[-1].response == response
    assert [each.item for each in typed if each.type == "response.output_item.done"] == response.output
    assert [each.delta for each in typed if "arguments.delta" in each.type] == ['{"é"', ": 1}", "{", "}"]


def test_a_message_and_its_events_have_anthropics_types():
    whole, events = written(MessagesBody, MessagesWriter, CALLING)
    message = Message.model_validate(whole)
    thinking, said, first, second = message.content
    assert (thinking.thinking, said.text, first.input, second.input) == ("Hm", "So", {"é": 1}, {})
    assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (4, 3)
    typed = pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    edges = [(each.type[14:], each.index) for each in typed if each.type[14:] in ("start", "stop")]
    assert edges == [(edge, index) for index in range(4) for edge in ("start", "stop")]
    assert typed[-2].delta.stop_reason == message.stop_reason == "tool_use"


def test_a_chats_stream_names_each_call_once():
    _, events = written(ChatBody, CompletionsWriter, CALLING)
    calls = [each for event in events for each in event["choices"][0]["delta"].get("tool_calls", ())]
    assert calls == [
        {"index": 0, **call("a", "")},
        {"index": 0, "function": {"arguments": '{"é": 1}'}},
        {"index": 1, **call("b", "{")},
        {"index": 1, "function": {"arguments": "}"}},
    ]


def test_a_cut_call_is_never_reported_whole():
    whole, events = written(ResponsesBody, ResponsesWriter, CUT)
    assert (whole["status"], whole["output"][-1]["call_id"]) == ("incomplete", "a")
    assert events[-1]["type"] == "response.incomplete"
    assert [item["status"] for item in events[-1]["response"]["output"][2:]] == ["completed", "incomplete"]
    for most, reason in (4, "max_tokens"), (999, "model_context_window_exceeded"):
        whole, events = written(MessagesBody, MessagesWriter, CUT, max_tokens=most)
        assert whole["stop_reason"] == events[-2]["delta"]["stop_reason"] == reason


def test_an_empty_reply_still_has_its_text():
    chunks = ended([chunk()], "stop", stop_string="END")
    whole, events = written(MessagesBody, MessagesWriter, chunks)
    assert (whole["content"], whole["stop_sequence"]) == (text(""), "END")
    assert events[1]["content_block"] == text("")[0]


def test_arguments_that_json_cannot_carry_fail_the_reply_by_name():
    with pytest.raises(HttpError, match="arguments for 'f' cannot be read"):
        written(MessagesBody, MessagesWriter, ended([chunk()], "tool_calls", [call("a", '{"n": 1e999}')]))
