import math

import pytest

from jaxir import Completion, JaxirError
from jaxir.api.bodies.completions import read_request
from jaxir.api.openai_format import CHAT_URL, COMPLETIONS_URL, response_body
from jaxir.engine.results import TokenLogprob, Usage

HELLO = [{"role": "user", "content": "hello"}]
ONE = {"const": 1}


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
    assert call.prompts == [body["messages"]]
    assert call.keywords == {"max_tokens": 9, "logprobs": 0, "schema": {}}


@pytest.mark.parametrize(
    ("fields", "keywords"),
    [
        ({"top_k": -1, "max_tokens": -1, "seed": -1}, {"top_k": 0, "max_tokens": None}),
        ({"n_predict": 3, "repeat_last_n": -1}, {"max_tokens": 3, "repeat_window": 2**31 - 1}),
        ({"max_tokens": 3, "max_completion_tokens": 0}, {"max_tokens": 0}),
        ({"stop_token_ids": [1], "min_tokens": 2}, {"end_tokens": [1], "min_tokens": 2}),
        ({"allowed_token_ids": [1], "stop": ["", "a"]}, {"allowed_tokens": [1], "stop": ["a"]}),
        ({"logit_bias": [[1, 2.5], [2, False]]}, {"logit_bias": {1: 2.5, 2: -math.inf}}),
        ({"thinking_budget_tokens": 4}, {"reasoning_budget": 4}),
        ({"reasoning_effort": "none", "reasoning_budget": -1}, {"reasoning_effort": "none"}),
        ({"continue_final_message": True, "add_generation_prompt": False}, {"continue_final_message": True}),
        ({"cache_prompt": True, "typical_p": 1.0, "dry_multiplier": 0, "dry_base": 1.75, "priority": 3}, {}),
        ({"use_beam_search": False, "skip_special_tokens": True, "bad_words": [], "grammar": ""}, {}),
        ({"response_format": {"type": "json_object"}}, {"schema": {"type": "object"}}),
        ({"response_format": {"type": "json_object", "schema": ONE}}, {"schema": ONE}),
        ({"response_format": {"type": "json_schema", "schema": ONE}}, {"schema": ONE}),
        ({"json_schema": ONE, "response_format": {"type": "text"}}, {"schema": ONE}),
        ({"guided_json": ONE}, {"schema": ONE}),
        ({"structured_outputs": {"json": ONE, "regex": None, "disable_fallback": False}}, {"schema": ONE}),
        ({"structured_outputs": {"choice": ["a", "b"]}}, {"schema": ["a", "b"]}),
    ],
)
def test_what_the_clients_of_vllm_and_llama_cpp_send(fields, keywords):
    assert read_request(CHAT_URL, {"messages": HELLO} | fields).compiled() == keywords


@pytest.mark.parametrize("fields", [{"guided_regex": "a+b"}, {"structured_outputs": {"regex": "a+b"}}])
def test_a_regular_expression_as_the_format(fields):
    grammar = read_request(COMPLETIONS_URL, {"prompt": "a"} | fields).compiled()["schema"]
    assert list(map(grammar.accepts, ["aab", "b", "aba"])) == [True, False, False]


def test_the_template_gets_messages_and_tools_as_they_were_written():
    tools = [{"function": {"parameters": {}, "name": "f", "strict": None}, "type": "function"}]
    messages = [{"content": "a", "role": "user", "name": "Ann"}]
    call = read_request(CHAT_URL, {"messages": messages, "tools": tools})
    assert repr((call.prompts, call.keywords)) == repr(([messages], {"tools": tools}))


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
        ({"typical_p": 0.9}, "'typical_p' is not supported: it can only be 1$"),
        ({"mirostat": 2, "mirostat_tau": 5}, "'mirostat' is not supported"),
        ({"grammar": 'root ::= "a"'}, "'grammar' is not supported"),
        ({"cache_salt": "a"}, "'cache_salt' is not supported"),
        ({"structured_outputs": {"grammar": "a"}}, "'structured_outputs.grammar' is not supported"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "there are guided_regex and guided_choice"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot both be true"),
        ({"response_format": {"type": "xml"}}, "response_format.type must be one of 'text', .* not 'xml'"),
        ({"n": 0}, "n must be greater than or equal to 1, not 0"),
        ({"stream": "false"}, "stream must be true or false, not 'false'"),
        ({"stop": 1}, "stop must be text or a list, not 1"),
        ({"logit_bias": [["a", 1]]}, "logit_bias must map token ids"),
        ({"messages": []}, "messages must have at least 1 item, not 0"),
        ({"messages": [*HELLO, {"content": "a"}]}, r"^messages\[1\] needs 'role'"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": 1}]}]},
            r"^messages\[0\].content\[0\].text must be text, not 1",
        ),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema"),
    ],
)
def test_nothing_is_dropped_in_silence(fields, cause):
    with pytest.raises(JaxirError, match=cause):
        read_request(CHAT_URL, {"messages": HELLO} | fields)


def test_too_many_prompts_are_named():
    with pytest.raises(JaxirError, match="prompt must have at most 1024 items"):
        read_request(COMPLETIONS_URL, {"prompt": ["a"] * 1025})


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
