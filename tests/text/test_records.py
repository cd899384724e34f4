"""The IR's chat profile. Expected texts are written out from section 8 of its specification."""

import json

import pytest

from jaxir.errors import JaxirError
from jaxir.text import ChatTemplate, Record, StateTokens, TextStream, Tokenizer, render_chat
from jaxir.text.reasoning import Phase
from jaxir.text.reply_grammar import ReplyForm
from jaxir.text.reply_reader import CALL_MARK, ReplyReader
from tests.text.vocabularies import CONTROL, SPECIALS, byte_pairs, ggml, id_pairs

TOOL_MARKERS = ["<|system|>", "<|tool_call|>", "<|tool|>"]
PLAIN = {
    "name": "plain",
    "version": 1,
    "user": {"open": "U[", "close": "]"},
    "assistant": {"open": "A[", "close": "]"},
    "generation_prompt": "A[",
    "stop": {"eos": ["]"], "turn": []},
}
TURN = {"mode": "turn", "open": "S[", "close": "]"}
WITH_TOOLS = {
    "name": "paperkiln",
    "version": 2,
    "system": {"mode": "turn", "open": "<|system|>", "close": ""},
    "user": {"open": "<|user|>", "close": ""},
    "assistant": {"open": "<|assistant|>", "close": "<|endoftext|>"},
    "tool": {"open": "<|tool|>", "close": ""},
    "tool_call": {"open": "<|tool_call|>", "join": "\n"},
    "tools": {"join": "\n\n", "sep": "\n"},
    "generation_prompt": "<|assistant|>",
    "stop": {"eos": ["<|endoftext|>"], "turn": ["<|user|>", "<|assistant|>", "<|system|>", "<|tool|>"]},
    "reserved": SPECIALS[1:] + TOOL_MARKERS,
}
DECLARED = id_pairs(controls=TOOL_MARKERS) | {"paperkiln.chat_template": json.dumps(WITH_TOOLS)}


def message(role, content="", **members):
    return {"role": role, "content": content, **members}


def call(name="f", arguments="{}", **members):
    return {"function": {"name": name, "arguments": arguments}, **members}


def calling(*calls):
    return message("assistant", tool_calls=list(calls))


def load(metadata):
    tokenizer = Tokenizer(metadata)
    return tokenizer, ChatTemplate(metadata, tokenizer)


S, U, A, T = message("system", " s "), message("user", " u "), message("assistant", "a"), message("tool", "t")
THOUGHT = message("assistant", "<think>x</think>\n\na")


@pytest.mark.parametrize(
    ("fields", "messages", "options", "text"),
    [
        ({"bos": "^"}, [U, A, U], {}, "^U[ u ]A[a]U[ u ]A["),
        ({}, [U, A], {"generation_prompt": False, "tools": []}, "U[ u ]A[a]"),
        ({"system": TURN, "content": "trim"}, [S, U], {}, "S[s]U[u]A["),
        ({"system": {"mode": "fold", "join": "|"}, "content": "trim"}, [S, U], {}, "U[ s |u]A["),
        ({"system": TURN, "default_system": " d ", "content": "trim"}, [U], {}, "S[d]U[u]A["),
        ({"system": TURN, "default_system": "d"}, [message("system"), U], {}, "S[]U[ u ]A["),
        ({"content": "trim"}, [message("user", "\x1c\u3000u\u200b\x85")], {}, "U[u\u200b]A["),
        ({"generation_prompt_nothink": "N["}, [U], {"thinking": False}, "U[ u ]N["),
        ({"generation_prompt_nothink": "N["}, [U], {"thinking": None}, "U[ u ]A["),
        ({}, [U], {"thinking": False}, "U[ u ]A["),
        (
            {"past_assistant": "strip_think"},
            [U, THOUGHT, U, THOUGHT],
            {"generation_prompt": False},
            "U[ u ]A[a]U[ u ]A[<think>x</think>\n\na]",
        ),
        (
            WITH_TOOLS,
            [S, U],
            {"tools": [{"é": 1}, {}]},
            '<|system|> s \n\n{"é": 1}\n{}<|user|> u <|assistant|>',
        ),
        (WITH_TOOLS, [message("system"), U], {"tools": [{}]}, "<|system|>{}<|user|> u <|assistant|>"),
        (
            WITH_TOOLS,
            [
                U,
                calling(call(id="1"), {"function": {"name": "g"}}),
                T | {"tool_call_id": "1"},
                T | {"tool_call_id": None},
            ],
            {},
            "<|user|> u <|assistant|><|tool_call|>f\n{}<|tool_call|>g\n<|endoftext|>"
            "<|tool|>t<|tool|>t<|assistant|>",
        ),
    ],
)
def test_rendering(fields, messages, options, text):
    assert render_chat(Record.from_json(PLAIN | fields), messages, **options) == text


@pytest.mark.parametrize(
    ("fields", "messages", "options", "problem"),
    [
        ({}, [], {}, "non-empty"),
        ({}, [S, U], {}, "no system message"),
        ({}, [U, U], {}, "needs 'assistant'"),
        ({}, [A, U], {}, "needs 'user'"),
        ({}, [message("narrator")], {}, "narrator"),
        ({}, [U, A], {}, "needs a user message"),
        ({}, [U], {"generation_prompt": False}, "end on an assistant"),
        ({}, [{"role": "user"}], {}, "content"),
        ({}, [U | {"loss": True}], {}, "loss"),
        ({}, [U | {"tool_call_id": None}], {}, "tool_call_id"),
        ({}, [U, A | {"tool_calls": None}, U], {}, "uses tools"),
        ({}, [U], {"tools": [{}]}, "no tool definitions"),
        ({"reserved": ["x"], "past_assistant": "strip_think"}, [U, THOUGHT, U], {}, "reserves"),
        (WITH_TOOLS, [S], {}, "needs a user message"),
        (WITH_TOOLS, [U, A, S, U], {}, "'system'"),
        (WITH_TOOLS, [U, A, T], {}, "'tool'"),
        (WITH_TOOLS, [U, calling(call(), call()), T], {}, "needs a tool message"),
        (WITH_TOOLS, [U, calling(call()), A, U], {}, "needs 'tool'"),
        (WITH_TOOLS, [U, calling(call()), T | {"tool_call_id": "1"}], {}, "tool_call_id"),
        (WITH_TOOLS, [U, calling(), U], {}, "non-empty list"),
        (WITH_TOOLS, [U, calling(call("")), T], {}, "with a name"),
        (WITH_TOOLS, [U, calling(call("a\nb")), T], {}, "newline"),
        (WITH_TOOLS, [U, calling(call(type="code")), T], {}, "type"),
        (WITH_TOOLS, [U, calling(call(id=1)), T], {}, "id must be"),
        (WITH_TOOLS, [U, calling(call(arguments={})), T], {}, "arguments"),
        (WITH_TOOLS, [U, calling(call(arguments="<|tool|>")), T], {}, "reserves"),
        (WITH_TOOLS, [U], {"tools": [{"a": "<|user|>"}]}, "reserves"),
        (WITH_TOOLS, [U], {"tools": [{"a": [1.0]}]}, "only integer"),
        (WITH_TOOLS, [U], {"tools": ["f"]}, "JSON objects"),
    ],
)
def test_refused_conversations(fields, messages, options, problem):
    record = Record.from_json(PLAIN | fields)
    with pytest.raises(JaxirError, match=problem):
        render_chat(record, messages, **options)


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ([], "JSON object"),
        ({"name": "a"}, "lacks the field 'version'"),
        (PLAIN | {"colour": 1}, "'colour'"),
        (PLAIN | {"content": "shout"}, "'shout'"),
        (PLAIN | {"system": {"mode": "aside"}}, "'aside'"),
        (PLAIN | {"system": {"mode": "fold"}}, "system.join"),
        (PLAIN | {"user": {"open": "", "close": "", "pad": ""}}, "'pad'"),
        (PLAIN | {"reserved": "x"}, "reserved"),
        (PLAIN | {"tools": WITH_TOOLS["tools"]}, "needs both"),
        (WITH_TOOLS | {"system": {"mode": "none"}}, "system.mode 'turn'"),
    ],
)
def test_refused_records(fields, problem):
    with pytest.raises(JaxirError, match=problem):
        Record.from_json(fields)


def test_the_four_specials_imply_the_first_record():
    tokenizer, chat = load(id_pairs() | ggml(unknown_token_id=0) | {"tokenizer.chat_template": "unused"})
    ids = chat.encode([S, message("user", "<unk>")])
    assert ids == [2, *tokenizer.encode(" s \n\n<unk>"), 3]
    assert (chat.end_ids, chat.stops) == ({1, 2, 3}, ())
    with pytest.raises(JaxirError, match="reserves"):
        chat.encode([message("user", "<|assistant|>")])


def test_a_word_vocabulary_implies_the_legacy_record():
    _, chat = load(ggml(model="word", tokens=["<unk>", "user", "assistant", ":", "u", "a"]))
    assert chat.encode([U, A, U]) == [1, 3, 4, 2, 3, 5, 1, 3, 4, 2, 3]
    assert chat.stops == ("user:", "assistant:")


def test_markers_and_architecture_imply_a_record_when_there_is_no_jinja():
    metadata = byte_pairs({"<|im_start|>": CONTROL, "<|im_end|>": CONTROL})
    qwen3 = metadata | {"general.architecture": "qwen3"}
    tokenizer, chat = load(qwen3)
    text = "<|im_start|>user\n u <|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    assert chat.encode([U], enable_thinking=False) == tokenizer.encode(text, special=True)
    assert load(qwen3 | {"tokenizer.chat_template": "own"})[1].encode([U]) == tokenizer.encode("own")
    assert not load(metadata | {"general.architecture": "gemma3"})[1].available


@pytest.mark.parametrize(
    ("record", "problem"), [("{", "not valid JSON"), (json.dumps(WITH_TOOLS), "control token")]
)
def test_a_bad_declaration_fails_at_chat(record, problem):
    _, chat = load(id_pairs() | {"paperkiln.chat_template": record})
    with pytest.raises(JaxirError, match=problem):
        chat.encode([U])


def read_reply(tokenizer, chat, ids):
    """As a chat without tools reads it."""
    stream = TextStream(tokenizer, marks={chat.call_id: CALL_MARK})
    reader = ReplyReader(
        ReplyForm(chat.reasoning(), Phase.ANSWERING, format=chat.tool_format()), "call_{}".format
    )
    pieces = [reader.push(stream.push(token)) for token in ids] + [reader.push(stream.flush(), final=True)]
    return {"content": "".join(each.text for each in pieces), "tool_calls": reader.tool_calls}


def test_a_reply_with_calls_goes_back_into_the_conversation():
    tokenizer, chat = load(DECLARED)
    generated = tokenizer.encode("Hm<|tool_call|>f\n{\n}<|tool_call|>g\n<|endoftext|>", special=True)
    reply = read_reply(tokenizer, chat, generated)
    calls = [call("f", "{\n}", id="call_0", type="function"), call("g", "", id="call_1", type="function")]
    assert reply == {"content": "Hm", "tool_calls": calls}
    start = chat.encode([U]) + generated
    assert chat.encode([U, {"role": "assistant", **reply}, T, T])[: len(start)] == start


@pytest.mark.parametrize(
    ("text", "special"),
    [
        ("a<|tool_call|>f\n{}", False),
        ("<|tool_call|>f\n<|tool_call|>g", True),
        ("<|tool_call|>\n{}", True),
        ("", True),
    ],
)
def test_a_reply_without_sound_calls_is_all_content(text, special):
    tokenizer, chat = load(DECLARED)
    ids = tokenizer.encode(text, special=special)
    assert read_reply(tokenizer, chat, ids) == {"content": tokenizer.decode(ids, False), "tool_calls": []}


STATEFUL = id_pairs() | {"paperkiln.state_tokens.k": 2}
STATE = StateTokens(STATEFUL, Tokenizer(STATEFUL))


def ids(letters):
    """End, user, assistant, any text, and the two state ids."""
    return [{"E": 1, "U": 2, "A": 3, "x": 9, "0": 260, "1": 261}[letter] for letter in letters]


def test_chat_prompts_get_state_blocks():
    assert load(STATEFUL)[1].encode([message("user"), message("assistant"), message("user")]) == ids(
        "UAE01UA"
    )


@pytest.mark.parametrize(
    ("held", "text", "result"),
    [
        ("", "UxAxEUxAxE", "UxAxE01UxAxE01"),
        ("", "xEUxEAxE", "xEUxEAxE"),
        ("", "UAEE", "UAE01E"),
        ("UxAxE", "UxA", "01UxA"),
        ("UxAxE01", "UxA", "UxA"),
        ("UxAx", "UxA", "E01UxA"),
        ("UxAx", "xE", "xE01"),
    ],
)
def test_inserting_state_blocks(held, text, result):
    assert STATE.insert(ids(text), after=ids(held)) == ids(result)
    STATE.check(ids(result), after=ids(held))


@pytest.mark.parametrize("raw", ["01", "xE01", "UxE01", "UAE0", "UAE10", "UAE0x1", "UAEx01", "UAE0101"])
def test_misplaced_state_ids_are_refused(raw):
    with pytest.raises(JaxirError, match="whole block"):
        STATE.check(ids(raw))


def test_without_state_tokens_ids_pass_through():
    assert StateTokens({}, Tokenizer(id_pairs())).insert(ids("UAE")) == ids("UAE")
