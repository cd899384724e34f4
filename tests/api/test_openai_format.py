import pytest

from jaxir import Completion, JaxirError
from jaxir.api.openai_format import CHAT_URL, COMPLETIONS_URL, read_request, response_body
from jaxir.engine.results import TokenLogprob, Usage

HELLO = [{"role": "user", "content": "hello"}]


def test_a_chat_body_becomes_keywords():
    body = {
        "messages": [{"role": "developer", "content": "Be brief"}, *HELLO],
        "max_completion_tokens": 9,
        "stop": None,
        "user": "someone",
        "logprobs": True,
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {}}},
    }
    call = read_request(CHAT_URL, body)
    assert call.prompts == [[{"role": "system", "content": "Be brief"}, *HELLO]]
    assert call.keywords == {"max_tokens": 9, "logprobs": 0, "schema": {}}


@pytest.mark.parametrize(
    ("prompt", "prompts"),
    [("a", ["a"]), ([1, 2], [[1, 2]]), (["a", "b"], ["a", "b"]), ([[1], [2]], [[1], [2]])],
)
def test_the_four_forms_of_a_prompt(prompt, prompts):
    call = read_request(COMPLETIONS_URL, {"prompt": prompt, "echo": False, "logprobs": 0})
    assert (call.prompts, call.keywords) == (prompts, {"logprobs": 0})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": None}, "needs 'messages'"),
        ({"echo": True}, "'echo' is not supported"),
        ({"temprature": 0}, "'temprature' is not supported"),
        ({"n": 0}, "n must be"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema"),
    ],
)
def test_nothing_is_dropped_in_silence(fields, cause):
    with pytest.raises(JaxirError, match=cause):
        read_request(CHAT_URL, {"messages": HELLO} | fields)


def test_responses(tiny):
    tokens, calls = list("éa".encode()), [{"id": "call_0", "type": "function", "function": {"name": "f"}}]
    scores = [TokenLogprob(token, -1.0, {token: -1.0}) for token in tokens]
    text = Completion("éa", tokens, "length", scores, Usage(2, 3), "", [])
    body = response_body(read_request(COMPLETIONS_URL, {"prompt": "a"}), [text], tiny.tokenizer, "1", 0)
    logprobs = body["choices"][0]["logprobs"]
    assert (logprobs["tokens"], logprobs["text_offset"]) == (["\\xc3", "\\xa9", "a"], [0, 1, 1])

    reply = Completion("", tokens, "tool_calls", None, Usage(2, 3), "why", calls)
    body = response_body(read_request(CHAT_URL, {"messages": HELLO}), [reply], tiny.tokenizer, "1", 0)
    message = body["choices"][0]["message"]
    assert (message["content"], message["reasoning_content"], message["tool_calls"]) == (None, "why", calls)
