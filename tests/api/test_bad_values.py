import numpy as np
import pytest

from jaxir import JaxirError
from jaxir.api.bodies.completions import read_request
from jaxir.api.chat import ChatKeywords, chat_requests
from jaxir.api.openai_format import CHAT_URL

HELLO = [{"role": "user", "content": "hello"}]


def options_of(llm, **fields):
    call = read_request(CHAT_URL, {"messages": HELLO} | fields)
    return chat_requests(llm._prompts, HELLO, False, **call.keywords)[0].options


@pytest.mark.parametrize("name", ChatKeywords.__annotations__)
def test_no_keyword_takes_a_value_of_no_use(tiny, name):
    for value in (10**400, -(10**5000), [10**5000], float("nan"), object(), np.zeros(2), {1: "x"}):
        if name != "schema" or not isinstance(value, dict):  # where unknown keywords mean nothing
            with pytest.raises(JaxirError, match=r"^.{,200}$"):
                tiny.chat(HELLO, **{name: value})


@pytest.mark.parametrize("value", ["false", "no", "", 2, [False]])
def test_a_switch_is_never_read_by_its_truth(tiny, value):
    for call in (
        lambda: options_of(tiny, ignore_eos=value),
        lambda: options_of(tiny, parallel_tool_calls=value),
        lambda: options_of(tiny, chat_template_kwargs={"enable_thinking": value}),
        lambda: tiny.chat(HELLO, stream=value),
        lambda: tiny.session(evict=value),
    ):
        with pytest.raises(JaxirError, match="must be true or false"):
            call()


def test_what_a_switch_takes(tiny):
    found = [options_of(tiny, ignore_eos=each).ignore_eos for each in (False, 0, None, True, 1, np.True_)]
    assert found == [False] * 3 + [True] * 3


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temperature": 10**400}, "temperature must be a number"),
        ({"logit_bias": {"1": -(10**400)}}, "logit_bias must be a number"),
        ({"tools": [{"function": {"name": 1}}]}, "name must be text"),
        ({"tools": [{"function": {"name": "f", "description": 1}}]}, "description"),
        ({"chat_template_kwargs": {"messages": "x"}}, "cannot replace the messages"),
        ({"chat_template_kwargs": {"tools": [{}]}}, "give tools beside"),
        ({"reasoning_effort": 1}, "reasoning_effort must be text"),
        ({"logprobs": True, "top_logprobs": True}, "top_logprobs must be an integer"),
    ],
)
def test_a_field_of_the_wrong_type_is_named(tiny, fields, cause):
    with pytest.raises(JaxirError, match=cause):
        options_of(tiny, **fields)
