"""What a real server answers, to the official client and to plain requests."""

import json
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest

import jaxir
from tests.support import models, tasks
from tests.support.served_model import CTX, HELLO, OPTIONS, TOOLS, write_model
from tests.support.server import KEY, serving


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def llm(model_file):
    return jaxir.load(model_file, ctx=CTX)


@pytest.fixture(scope="module")
def server(model_file):
    with serving(model_file, model_file.parent, *OPTIONS) as running:
        yield running


@pytest.fixture
def chat(server):
    return lambda messages=HELLO, **keywords: server.client.chat.completions.create(
        model="any", messages=messages, **keywords
    )


def test_only_the_origins_and_hosts_that_were_allowed(server):
    body = {"prompt": "a", "stream": True}
    status, _, headers = server.call(
        "/v1/completions", body, Origin="https://app.example", Host="llm.example"
    )
    assert (status, headers["access-control-allow-origin"]) == (200, "https://app.example")
    for name, value in {"Origin": "https://evil.example", "Host": "evil.example"}.items():
        status, reply, _ = server.call("/v1/completions", body, **{name: value})
        assert (status, reply["error"]["code"]) == (403, f"{name.lower()}_not_allowed")
        status, reply, _ = server.call("/v1/messages", {"messages": HELLO}, **{name: value})
        assert (status, reply["error"]["type"]) == (403, "permission_error")


@pytest.mark.slow
def test_by_default_no_web_page_gets_an_answer(model_file, tmp_path):
    with serving(model_file, tmp_path, "--ctx", CTX, "--max-batch", 1, key="") as own:
        pages = [
            {},
            {"Origin": "https://evil.example", "Content-Type": "text/plain"},
            {"Host": "evil.example"},
        ]
        statuses = [own.call("/v1/completions", {"prompt": "a"}, None, **each)[0] for each in pages]
        assert statuses == [200, 403, 403]


def test_chat_streamed_or_not_is_the_engines(chat, llm):
    settings = {
        "temperature": 0.9,
        "seed": 4,
        "top_p": 0.9,
        "presence_penalty": 0.5,
        "max_tokens": 30,
        "stop": ["zz"],
    }
    expected = llm.chat(HELLO, logprobs=3, **settings)
    whole = chat(n=2, logprobs=True, top_logprobs=3, **settings)
    first, second = whole.choices
    assert (first.message.content, first.finish_reason) == (expected.text, expected.finish_reason)
    assert second.message.content != expected.text
    assert [each.logprob for each in first.logprobs.content] == [each.logprob for each in expected.logprobs]
    assert [each.logprob for each in first.logprobs.content[0].top_logprobs] == [
        *expected.logprobs[0].top.values()
    ]

    *chunks, last = chat(n=2, stream=True, stream_options={"include_usage": True}, **settings)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", choice.finish_reason)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_a_second_turn_prefills_only_what_is_new(chat):
    letters = {"logit_bias": {str(token): 30 for token in range(97, 123)}, "max_tokens": 20}
    first = chat(**letters)
    turns = [*HELLO, first.choices[0].message, {"role": "user", "content": "more"}]
    assert chat(turns, **letters).usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_echo_scores_the_prompt(server, llm):
    call = {
        "model": "any",
        "prompt": ["hello", [104]],
        "max_tokens": 2,
        "temperature": 0,
        "echo": True,
        "logprobs": 2,
    }
    text, lone = server.client.completions.create(**call).choices
    assert text.text == "hello" + llm.generate("hello", max_tokens=2).text
    assert (text.logprobs.token_logprobs[0], text.logprobs.top_logprobs[0], len(lone.logprobs.tokens)) == (
        None,
        None,
        3,
    )
    assert text.logprobs.text_offset[:6] == [0, 1, 2, 3, 4, 5]
    (score,) = llm.score([("h", "ello")])
    assert sum(text.logprobs.token_logprobs[1:5]) == pytest.approx(score.logprob)
    streamed = [each.choices[0] for each in server.client.completions.create(stream=True, **call)]
    assert [
        p for each in streamed if not each.index for p in each.logprobs.token_logprobs
    ] == text.logprobs.token_logprobs
    assert (
        server.call("/score", {"context": "h", "continuations": ["ello"]})[1]["scores"][0]["logprob"]
        == score.logprob
    )


def test_tokenize_and_back(server, llm):
    assert server.call("/tokenize", {"prompt": "é<|im_end|>"})[1]["tokens"] == [195, 169, models.TURN_END]
    assert server.call("/tokenize", {"prompt": "a", "add_special_tokens": "false"})[0] == 400
    ids = server.call("/tokenize", {"messages": HELLO})[1]["tokens"]
    closed = server.call("/tokenize", {"messages": HELLO, "add_generation_prompt": False})[1]["tokens"]
    assert ids == [*closed, models.TURN_END - 1, *b"assistant\n"]
    assert len(ids) == llm.chat(HELLO, max_tokens=0).usage.prompt_tokens
    assert server.call("/detokenize", {"tokens": ids})[1]["prompt"].startswith("<|im_start|>user\na secret")


def test_parse_gives_a_pydantic_object(server):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        tame: bool

    reply = server.client.chat.completions.parse(model="any", messages=HELLO, response_format=Pet, seed=0)
    assert isinstance(reply.choices[0].message.parsed, Pet)


def test_a_tool_round_trip_and_two_streamed_calls(chat):
    asked = chat(tools=TOOLS, tool_choice="required", parallel_tool_calls=False, seed=0).choices[0]
    (call,) = asked.message.tool_calls
    assert (asked.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Bern")
    turns = [*HELLO, asked.message, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
    assert chat(turns, tools=TOOLS, max_tokens=3, seed=0).choices[0].message.content

    def indices(seed):
        chunks = chat(
            tools=TOOLS, tool_choice="required", stream=True, seed=seed, temperature=50, max_tokens=400
        )
        calls = (each for chunk in chunks for each in chunk.choices[0].delta.tool_calls or ())
        return [each.index for each in calls if each.id]

    assert [0, 1] in map(indices, range(40))


def test_reasoning_is_set_apart_and_has_a_budget(chat, llm):
    expected = llm.chat(HELLO, template={"thinking": True}, reasoning_budget=5, max_tokens=30)
    settings = {
        "max_tokens": 30,
        "temperature": 0,
        "extra_body": {"chat_template_kwargs": {"thinking": True}, "reasoning_budget": 5},
    }
    message = chat(**settings).choices[0].message
    assert 0 < len(message.reasoning_content) <= 5
    assert (message.reasoning_content, message.content) == (expected.reasoning, expected.text)
    deltas = [each.choices[0].delta for each in chat(stream=True, **settings)]
    assert "".join(getattr(each, "reasoning_content", "") for each in deltas) == expected.reasoning


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"prompt": [1] * (CTX + 1)}, 400, "4,097 tokens, but the context holds 4,096"),
        ({"prompt": "a" * 200_000}, 400, "the first 16,384 of its 200,000 characters"),
        ({"prompt": "a", "min_tokens": "2"}, 400, "min_tokens must be an integer"),
        ({"prompt": "a", "n": 33}, 400, "at most 32"),
        ({"prompt": "a", "temperature": -1}, 400, "temperature must be"),
        ({"prompt": "a", "draft": "/etc/model.gguf"}, 400, "'draft' is not supported"),
        ({"prompt": "\ud800"}, 400, "surrogate"),
        ({"prompt": "a" * 300_000}, 413, "at most 300,000 bytes"),
        (b'{"prompt": "a", "seed": NaN}', 400, "not JSON"),
        (b"[" * 100_000, 400, "not JSON"),
        *(
            (
                {
                    "prompt": "a",
                    "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
                },
                400,
                message,
            )
            for schema, message in [
                ({"description": "a" * 140_000}, "at most 131,072 bytes"),
                ({"$ref": "absent.json"}, "$ref"),
                ({"const": {f"{n:x}{n * 7919:030}" * 2: 1 for n in range(400)}}, "this server allows 16,384"),
            ]
        ),
    ],
    ids=range(13),
)
def test_refusals_have_openais_shape(server, body, status, message):
    got, reply, _ = server.call("/v1/completions", body)
    assert (got, list(reply["error"])) == (status, ["message", "type", "param", "code"])
    assert message in reply["error"]["message"]


def test_the_client_raises_its_own_errors(server, chat):
    with pytest.raises(openai.BadRequestError, match="context holds") as raised:
        chat([{"role": "user", "content": "a" * CTX}])
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")
    cornered = {"response_format": {"type": "json_object"}, "logit_bias": {"123": -1e39}}
    with pytest.raises(openai.APIError, match="no legal token"):
        list(server.client.completions.create(model="any", prompt="a", stream=True, extra_body=cornered))


@pytest.mark.parametrize("stream", [False, True])
def test_a_breach_of_what_masks_cannot_enforce_is_named(server, stream):
    schema = {"const": {"a": [1, 1]}, "properties": {"a": {"uniqueItems": True}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    for fields in (
        {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}},
        {"tools": tools, "tool_choice": "required"},
    ):
        fields |= {"seed": 0, "extra_body": {"reasoning_budget": 0}}  # or the random model may think for ever
        with pytest.raises(openai.APIError, match="uniqueItems at #/a"):
            list(server.client.chat.completions.create(model="any", messages=HELLO, stream=stream, **fields))


@pytest.mark.slow
def test_the_harness_gets_the_scores_of_the_model_in_process(server, llm, tmp_path, monkeypatch):
    for name, value in (tasks.OFFLINE | {"OPENAI_API_KEY": KEY}).items():
        monkeypatch.setenv(name, value)
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    from jaxir.evaluate.harness import JaxirLM
    from jaxir.evaluate.harness.tasks import find_tasks, run_tasks

    remote = LocalCompletionsAPI(
        f"{server.url}/v1/completions", "remote", auth_token=KEY, model="any", max_length=CTX, batch_size=4
    )
    found = find_tasks([str(tasks.write_task(tmp_path, kind, 3)) for kind in ("choice", "rolling")])
    ours, theirs = (run_tasks(model, found, log_samples=True) for model in (JaxirLM(llm), remote))
    for kind, samples in ours["samples"].items():
        expected, got = (
            np.float64([each["filtered_resps"] for each in own]) for own in (samples, theirs["samples"][kind])
        )
        np.testing.assert_allclose(got, expected, rtol=1e-6)


@pytest.mark.slow
def test_requests_made_from_the_description_cause_no_server_error(server, tmp_path):
    server.fuzz(tmp_path, 60, "--exclude-path-regex", "^/v1/(responses|messages)")  # see test_clients.py
    assert server.metric("jaxir_requests_total", status="200") > 100


def test_last_of_all_nothing_compiled_or_leaked_and_the_log_has_no_prompt(server):
    server.settle()
    assert server.metric("jaxir_compilations_total") == server.compiled
    assert server.metric("jaxir_pages_in_use") == 0
    assert "secret" not in server.log.read_text()
    assert "Traceback" not in server.log.read_text()
