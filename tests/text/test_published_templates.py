"""What each published template writes itself must pass the masks and be read back."""

import json
import re

import pytest

from jaxir.errors import JaxirError
from jaxir.schema import Grammar, matcher
from jaxir.text import sandbox
from jaxir.text.reasoning import Phase
from jaxir.text.reply_grammar import ReplyForm
from jaxir.text.tools import read_tools
from tests.support.chats import TEMPLATES, prompt, published, read, template
from tests.support.data import reference

NOT_FOR_CHAT = ("tts", "ASR", "translategemma", "firefunction")  # they need other variables or messages
WITHOUT_CALLS = ("SmolLM3", "gemma-2", "rwkv", "Phi-3.5", "LFM2-8B", "LFM2.5-Instruct", "granite-3.3")
REFUSED = ["MiniMax-M3"]
QUICK = (
    *("Qwen3.5-4B", "google-gemma-4-31B-it", "openai-gpt-oss-120b", "LFM2.5-VL", "muse-glimmer"),
    *("mistralai-Mistral-Nemo-Instruct-2407", "deepseek-ai-DeepSeek-V3.2"),
)
CHATS = [name for name in TEMPLATES if not any(part in name for part in NOT_FOR_CHAT)]
CALLERS = [name for name in CHATS if name not in REFUSED and not any(part in name for part in WITHOUT_CALLS)]

ARGUMENTS = {
    "zone": 'São "Paulo", it\'s <b>&amp;</b> {a: [1]}\n\tC:\\new\\ 🦙',
    "days": -30,
    "rate": 0.25,
    "hidden": True,
    "code": "007",
    "word": "true",
    "units": ["mm", "°C", 2, False],
    "where": {"in": {"name": 'x "y"\n', "at": []}, "a-b": 1},
    "maybe": "red",
    "blank": "",
}
PROPERTIES = {
    "blank": {"type": "string"},
    "code": {"type": "string", "pattern": "^[0-9]{3}$"},
    "days": {"type": "integer", "maximum": 9},
    "hidden": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "rate": {"type": "number"},
    "units": {"type": "array", "items": {}},
    "where": {"type": "object", "additionalProperties": {}},
    "word": {"type": "string"},
    "zone": {"type": "string"},
}
TOOLS = read_tools(
    [
        {
            "name": "get-weather.v2",
            "parameters": {"type": "object", "properties": PROPERTIES, "required": ["days"]},
        },
        {"name": "get"},
    ]
)
CALLS = [["get-weather.v2", ARGUMENTS], ["get", {}]]
QUESTION = {"role": "user", "content": "Question?"}
THINKING = {"enable_thinking": True, "thinking": True}
ENDS = re.compile(
    r"<\|(endoftext|im_end|eot_id|eom_id|eot|call|calls|return|end_of_text|END_OF_TURN_TOKEN|role_end|end_of_msg"
    r"|ifm\|im_end|content_model_end_sampling)\|>|<\|tool_response>|<.end▁of▁sentence.>|<end_of_(turn|sentence)>"
    r"|<turn\|>|<seed:eos>|\[e~\[|<SPECIAL_12>|<sep>|</assistant>|<.hy_eos|<\|message_sep\|>\s*$|\n<\|end\|>"
    r"|<\|end\|>\s*($|<\|endof)|<\|START_OF_TURN_TOKEN\|>"
)


def each_of(names):
    return pytest.mark.parametrize(
        "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in names]
    )


def calling(calls, **fields):
    listed = [{"function": {"name": name, "arguments": json.dumps(arguments)}} for name, arguments in calls]
    return {"role": "assistant", "content": None, "tool_calls": listed, **fields}


def own_reply(chat, message, **variables):
    """What the template writes for a message after the prompt, and the phase in which it starts."""
    reasoning, header = chat.reasoning(**variables), chat._format(variables).turn.header
    asked = prompt(chat, [QUESTION], **variables).rpartition("Question?")[2]
    whole = prompt(chat, [QUESTION, message], add_generation_prompt=False, **variables).rpartition(
        "Question?"
    )[2]
    phase, reply = reasoning.first_phase(asked), whole.removeprefix(asked)
    if not whole.startswith(asked) or (phase is Phase.THINKING and reasoning.closer not in reply):
        phase, reply = Phase.MAY_THINK, whole.removeprefix(header.rstrip())  # it writes the past another way
        reply = reply.removeprefix(f"\n{reasoning.opener}") if reasoning.closer not in reply else reply
        if reasoning.closer and reasoning.opener not in reply and reply.strip().startswith("Thought"):
            phase = Phase.THINKING
    return ENDS.split(reply)[0], phase


def takes_markers_as_control_tokens(grammar, reply):
    position = matcher.Position()
    for n, part in enumerate(re.split(r"(<(?!/?b>|!)[^<>\s]+>|\[[A-Z_]{4,}\])", reply)):
        is_marker = bool(n % 2) and "=" not in part
        if (position := matcher.read(grammar._table, position, part.encode(), control=is_marker)) is None:
            return False
    return True


def test_most_templates_are_understood():
    published(QUICK[0])
    assert len(CALLERS) >= 60


@each_of(CALLERS)
def test_its_own_calls_pass_the_mask_and_are_read_back(name):
    chat, variables = template(published(name)), {"tools": TOOLS, **THINKING}
    format, reasoning = chat.tool_format(**variables), chat.reasoning(**variables)
    several = [CALLS, CALLS[::-1]] if chat._format(variables)._prober.takes_many_calls else []
    for calls in [CALLS[:1], CALLS[1:], *several]:
        reply, phase = own_reply(chat, calling(calls, reasoning_content="Thought."), **variables)
        for required in (False, True):
            if required and name.startswith("Apertus"):  # whose calls stand inside the thought
                reply, phase = own_reply(chat, calling(calls), **variables)
            form = ReplyForm(reasoning, phase, None, format, json.dumps(TOOLS), required, parallel=True)
            assert form.grammar.accepts(reply), reply
            assert takes_markers_as_control_tokens(form.grammar, reply)
            assert read(form, reply) == ("Thought." * ("Thought." in reply), "", calls)
        assert not form.grammar.accepts(reply.replace("-30", "30").replace("get", "got"))


@each_of(CHATS)
def test_no_thought_or_marker_is_left_in_the_answer(name):
    chat, variables = template(published(name)), {"tools": TOOLS if "tool_use" in name else None, **THINKING}
    message = {"role": "assistant", "content": '{"a": "<b>"}', "reasoning": "Thought."}
    reply, phase = own_reply(chat, message, **variables)
    reasoning = chat.reasoning(**variables)
    if name == "NVIDIA-Nemotron-Nano-v2":  # which writes a last message as the start of a thought
        reply, phase = f"Thought.\n</think>\n\n{message['content']}", Phase.THINKING
    for schema in (None, Grammar.from_schema({"type": "object"})):
        form, text = ReplyForm(reasoning, phase, schema), reply.strip() if schema else reply
        thought, answer, _ = read(form, text)
        assert (thought, answer.strip()) == ("Thought." * ("Thought." in reply), message["content"])
        assert not schema or form.grammar.accepts(text), text


def said(role, text):
    return {"role": role, "content": text}


S, D, U, A, T = (
    lambda n, role=role: said(role, f"Said{n}")
    for role in ("system", "developer", "user", "assistant", "tool")
)
CUT = {
    "role": "assistant",
    "tool_calls": [{"id": "c1", "function": {"name": "get", "arguments": '{"a": "Said9'}}],
}
HISTORIES = {
    "systems": [S(1), S(2), D(3), U(4), A(5), S(6), U(7), D(8)],
    "a developer": [D(1), U(2)],
    "repeated roles": [U(1), U(2), A(3), A(4), U(5), U(6)],
    "a greeting": [S(1), A(2), U(3)],
    "an empty reply": [
        U(1),
        {"role": "assistant", "content": "", "tool_calls": [], "reasoning_content": "Hm"},
        U(2),
    ],
    "several calls": [S(1), U(2), calling([["get", {"a": "Said3"}], ["get", {"a": "Said4"}]]), T(5), T(6)],
    "a user after a result": [U(1), calling([["get", {"a": "Said2"}]]), T(3), U(4), A(5), U(6)],
    "text before a call": [U(1), A(2), calling([["get", {"a": "Said3"}]], reasoning_content="Hm"), T(4)],
    "cut arguments": [U(1), CUT, T(2)],
}


@each_of(CHATS)
def test_no_message_is_lost(name):
    chat = template(published(name))
    for kind, messages in HISTORIES.items():
        needs_tools = "tool_use" in name or (name not in REFUSED and "call" in json.dumps(messages))
        text = prompt(chat, messages, tools=TOOLS if needs_tools else None)
        assert sorted(re.findall(r"Said\d", text)) == sorted(re.findall(r"Said\d", json.dumps(messages))), (
            kind
        )


@each_of([name for name in CHATS if not re.search("Apriel|llm-jp", name)])  # which show no past thought
def test_past_reasoning_reaches_the_template_under_any_name(name):
    chat = template(source := published(name))
    reads_it = bool(re.search(r"reasoning_content|\.(thinking|reasoning)\b|'thinking'|'thoughts'", source))
    for field in ("reasoning_content", "reasoning", "thinking"):
        messages = [QUESTION, calling(CALLS[1:], content="So.", **{field: "Thought."}), T(1)]
        text = prompt(chat, messages, tools=None if name in REFUSED else TOOLS, **THINKING)
        assert ("Thought." in text) == reads_it


@pytest.mark.parametrize("name", REFUSED)
def test_a_format_that_is_not_understood_is_refused(name):
    with pytest.raises(JaxirError, match="format that is not supported"):
        template(published(name)).tool_format()


@pytest.mark.slow
@pytest.mark.parametrize("name", CHATS)
def test_it_renders_as_in_transformers(name):
    reference("transformers")
    from transformers.utils.chat_template_utils import render_jinja_template

    source = published(name)
    chat, reply = template(source), {"role": "assistant", "content": " é < 3\n"}
    messages = [QUESTION, reply | ({"reasoning_content": ""} if "IFM" in name else {}), U(1)]
    described = {
        "type": "object",
        "properties": {"a": {"type": "string", "description": "A."}},
        "required": ["a"],
    }
    tools = read_tools([{"name": "f", "description": "F.", "parameters": described}])
    conversations = [] if "tool_use" in name else [(messages, None)]
    if conversations and "gemma-2" not in name:
        conversations.append(([S(2), *messages], None))
    if (
        chat._format({})._prober.lists_tools and name != "llama-cpp-deepseek-r1"
    ):  # which transformers cannot render
        conversations.append((messages, tools))
    tokens = {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"}
    for conversation, listed in conversations:
        for thinking in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
            variables = {"tools": listed, "add_generation_prompt": True, **thinking}
            (expected,), _ = render_jinja_template(
                [conversation], chat_template=source, **tokens, **variables
            )
            assert prompt(chat, conversation, **variables) == expected


def test_a_plain_chat_probes_little_and_only_once(monkeypatch):
    renders, render = [], sandbox.render
    monkeypatch.setattr(sandbox, "render", lambda *given: renders.append(given) or render(*given))
    chat = template(published("Qwen3.5-4B") + "{# not probed yet #}")
    for most in (10, 1):
        renders.clear()
        chat.encode([QUESTION], enable_thinking=most > 1)
        assert chat.reasoning().closer == "</think>"
        assert 1 <= len(renders) <= most
