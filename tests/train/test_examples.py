"""Which tokens of a row are learned."""

import json

import pytest

import jaxir
from jaxir.evaluate.batch.reading import open_rows
from jaxir.train.examples import SUBJECTS, read_examples
from tests.support import chats, models

END = "<|im_end|>"
FORGETFUL = (  # as Qwen3's: only the last reply keeps its reasoning
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def turns(*texts, **last):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [*messages[:-1], messages[-1] | last]


def learned(llm, tmp_path, content, limit=320, overflow="error"):
    """For each sequence, the text of its learned tokens."""
    (path := tmp_path / "rows").write_text(content if isinstance(content, str) else json.dumps(content))
    with open_rows(path, subjects=SUBJECTS) as rows:
        found, _ = read_examples(rows, llm._prompts, limit, overflow)
    examples = [each for row in found for each in row]
    assert all((each.targets[:-1] == each.tokens[1:])[each.targets[:-1] >= 0].all() for each in examples)
    return [llm.tokenizer.decode(each.targets[each.targets >= 0]) for each in examples]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"messages": turns("a", "b", "c", "d", "e")}, [f"b{END}d{END}"]),
        ({"messages": turns("a", "b", "c", "d", weight=0)}, [f"b{END}"]),
        ({"messages": turns(END, f"x{END}y")}, [f"x{END}y{END}"]),
        ({"custom_id": "1", "body": {"messages": turns("a", "b")}}, [f"b{END}"]),
        ({"prompt": turns("a", "b", "c"), "completion": turns("c", "d")[1:]}, [f"d{END}"]),
        ({"prompt": "two and", "completion": " two"}, [" two<|endoftext|>"]),
        ([{"text": "xyz"}, {"text": f"xyz{END}"}], ["yz<|endoftext|>", f"yz{END}"]),
        ('id,Text\n1,"x, y"\n', [", y<|endoftext|>"]),
    ],
)
def test_the_loss_is_on_what_the_model_would_write(tiny, tmp_path, content, expected):
    assert learned(tiny, tmp_path, content) == expected


def test_a_template_that_rewrites_its_history(tmp_path):
    file = models.write_llama(tmp_path / "model.gguf", metadata={"tokenizer.chat_template": FORGETFUL})
    messages = turns("a", "b", reasoning_content="1") + turns("c", "d", reasoning_content="2")
    texts = learned(jaxir.load(file, ctx=2), tmp_path, {"messages": messages})
    assert texts == [f"<think>1</think>b{END}", f"<think>2</think>d{END}"]


def test_a_prompt_that_the_history_spells_otherwise(tmp_path):
    template = models.CHATML.replace("assistant\n{% endif", "assistant\n<think>{% endif")
    file = models.write_llama(tmp_path / "model.gguf", metadata={"tokenizer.chat_template": template})
    assert learned(jaxir.load(file, ctx=2), tmp_path, {"messages": turns("a", "A b")}) == [f"A b{END}"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"text": "%s"}' % ("x" * 40), "has 41 tokens, and the limit is 40"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "nothing to learn"),
        ('{"messages": "hello"}', "list of objects"),
        ('{"question": "a"}', "needs text, messages"),
        ('{"text": 5}', "token ids"),
        ('{"text": ', "JSON"),
    ],
)
def test_a_bad_row_is_named(tiny, tmp_path, row, message):
    with pytest.raises(jaxir.JaxirError, match=f"rows, line 3: .*{message}"):
        learned(tiny, tmp_path, f'{{"text": "fine"}}\n\n{row}\n', limit=40)


def test_long_rows_can_be_skipped(tiny, tmp_path):
    assert len(learned(tiny, tmp_path, [{"text": "x" * 40}, {"text": "x" * 39}], 40, "skip")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", chats.TEMPLATES)
def test_under_a_published_template_each_reply_is_learned_once_and_no_question(tmp_path, name):
    metadata = {"tokenizer.chat_template": chats.published(name)}
    llm = jaxir.load(models.write_llama(tmp_path / "model.gguf", metadata=metadata), ctx=2)
    messages = [{"role": "system", "content": "ASKED"}, *turns("ASKED 1", "SAID 1", "ASKED 2", "SAID 2")]
    try:
        llm.model.lexicon.template.encode(messages[:-1])
    except jaxir.JaxirError:
        pytest.skip("the template refuses this conversation")
    text = "".join(learned(llm, tmp_path, {"messages": messages}, limit=10**5))
    assert [text.count(each) for each in ("SAID 1", "SAID 2", "ASKED")] == [1, 1, 0]
