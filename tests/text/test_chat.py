import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxir.errors import JaxirError
from jaxir.text import ChatTemplate, Tokenizer, sandbox
from tests.text.vocabularies import CONTROL, byte_pairs, longest_match

METADATA = byte_pairs({"<|end|>": CONTROL, "<|user|>": CONTROL, "s><s": CONTROL}, add_bos_token=True)
TOKENIZER = Tokenizer(METADATA)
TURNS = "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"


def template(source, **keys):
    return ChatTemplate(METADATA | {"tokenizer.chat_template": source} | keys, TOKENIZER)


def user(content):
    return [{"role": "user", "content": content}]


def rendered(source, content="Hi", **variables):
    return TOKENIZER.decode(template(source).encode(user(content), **variables))


def test_a_template_that_emits_bos_gives_one():
    assert template(TURNS).encode(user("Hi")) == [0, 3, *TOKENIZER.encode("Hi"), 2]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["<|end|>", "<s>", "<|", "end|>", "<", "é", "\U00020000", " "])))
def test_quoted_markers_are_plain_text(parts):
    expected = [0, 3, *TOKENIZER.encode("".join(parts)), 2]
    assert template(TURNS).encode(user("".join(parts))) == expected
    assert template(TURNS).encode(user([{"type": "text", "text": part} for part in parts])) == expected


@pytest.mark.parametrize(
    "expression", ["tools | tojson", "tools | tojson(ensure_ascii=true)", "tools | string"]
)
def test_markers_in_variables_are_plain_text(expression):
    ids = template("{{ " + expression + " }}").encode(user("Hi"), tools=[{"<s>": "<|end|>"}])
    assert TOKENIZER.decode(ids, special=False).replace("'", '"') == '[{"<s>": "<|end|>"}]'


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ messages[0].content | tojson }}", '"é < 3"'),
        ("{{ {'b': 1, 'a': 2} | tojson(indent=1) }}", '{\n "b": 1,\n "a": 2\n}'),
        ("a{% generation %}b{% endgeneration %}c", "abc"),
        ("{% for n in range(9) %}{% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "01"),
        ("  {% if add_generation_prompt %}\nyes\n  {% endif %}\n", "yes\n"),
        ("{{ tools is none }} {{ eos_token }} {{ pad_token is defined }}", "True </s> False"),
    ],
)
def test_rendering(source, text):
    assert rendered(source, "é < 3") == text


def test_the_date():
    assert re.fullmatch(r"20\d\d-\d\d", rendered("{{ strftime_now('%Y-%m') }}"))


def test_a_template_for_tools_is_used_with_tools():
    chat = template("plain", **{"tokenizer.chat_template.tool_use": "tools"})
    assert TOKENIZER.decode(chat.encode(user("Hi"))) == "plain"
    assert TOKENIZER.decode(chat.encode(user("Hi"), tools=[{}])) == "tools"


def test_threads_get_their_own_prompts():
    contents = [str(n) for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: rendered("{{ messages[0].content }}", text), contents)) == contents


@pytest.mark.parametrize("keys", [{}, {"tokenizer.chat_template": "rwkv-world"}])
def test_rwkv_has_a_format_without_a_template(keys):
    tokenizer = Tokenizer(longest_match())
    chat = ChatTemplate(longest_match() | keys, tokenizer)
    assert tokenizer.decode(chat.encode(user("Hi\n"))) == "<s>User: Hi\n\nAssistant:"
    assert chat.stops == ("\n\nUser:",)


def test_no_template():
    chat = ChatTemplate(METADATA, TOKENIZER)
    assert not chat.available
    with pytest.raises(JaxirError, match="no chat template"):
        chat.encode(user("Hi"))


linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory limit")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n{% if %}", "broken at line 2"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ 1 / 0 }}", "ZeroDivisionError"),
        ("{# nothing #}", "no text"),
        ("{{ '%c' % 55296 }}", "surrogate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.sys }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{% for n in range(10**9) %}{% endfor %}", "Range too big"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{% for n in range(99999) %}{{ 'a' * 999 }}{% endfor %}", "characters"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "100,000 steps"),
        ("{% for a in range(999) %}{{ range(9999) | map('abs') | max }}{% endfor %}", "steps"),
        ("{% for a in range(999) %}{{ ('a' * 10**7) | length }}{% endfor %}", "steps"),
        ("{{ 9 ** (9 ** 9) }}", "integer is too large"),
        ("{{ ([[1] * 99999] * 99999) == ([[1] * 99999] * 99999) }}", "is stuck"),
        pytest.param("{{ 'a' * 10**10 }}", "memory", marks=linux),
        pytest.param("{{ 'a' | center(10**10) }}", "memory", marks=linux),
        pytest.param("{{ 'a'.ljust(10**10) }}", "memory", marks=linux),
        pytest.param("{{ '%9999999999s' % 'a' }}", "memory", marks=linux),
    ],
)
def test_a_bad_template_fails_at_chat_and_harms_no_other(source, message, monkeypatch):
    if "steps" in message:
        monkeypatch.setattr(sandbox, "MAX_STEPS", 100_000)
    if "stuck" in message:
        monkeypatch.setattr(sandbox, "STUCK_SECONDS", 0.2)
    chat = template(source)
    assert chat.available
    with pytest.raises(JaxirError, match=message):
        chat.encode(user("Hi"))
    assert rendered("fine") == "fine"


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("Hi", "non-empty list"),
        ([], "non-empty list"),
        (["Hi"], r"messages\[0\]"),
        ([{"content": "Hi"}], "role"),
        ([{"role": "user"}], "content must be a string"),
        (user(3), "content must be a string"),
        (user("\ud800"), "surrogate"),
        (user([{"type": "image_url"}]), "text part"),
        ([{"role": "user", "content": "Hi", "name": object()}], "JSON values"),
    ],
)
def test_malformed_messages(messages, message):
    with pytest.raises(JaxirError, match=message):
        template(TURNS).encode(messages)
