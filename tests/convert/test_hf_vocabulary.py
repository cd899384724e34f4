import json
import shutil
from functools import cache

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors, trainers

from jaxir.convert.hf_vocabulary import vocabulary_metadata
from jaxir.errors import JaxirError
from jaxir.text import ChatTemplate, Tokenizer
from tests.support.data import hub_folder, reference

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRE = {SMOLLM: "smollm", "gpt2": "gpt-2", "EleutherAI/pythia-70m": "olmo"}
FRAGMENTS = [
    "Hello", " world", "I'm", "WE'RE", "e\u0301", "naïve", " ", "   ", "\t", "\n", "\r\n", "\u00a0",
    "3", "2024", "½", "3.14", "东京", "Привет", "🦙", "😶\u200d🌫️", "...", "def f(x):",
    "<|endoftext|>", "<|im_end|>", "<s>", "\x00",
]  # fmt: skip
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)
seeded = settings(derandomize=True, deadline=None, max_examples=200)


@cache
def both(name):
    """Ours and transformers', which is told to follow tokenizer.json: its GPT2Tokenizer class ignores
    the step that isolates SmolLM2's digits."""
    metadata = vocabulary_metadata(hub_folder(name), None)
    theirs = reference("transformers").PreTrainedTokenizerFast.from_pretrained(hub_folder(name))
    return metadata, Tokenizer(metadata), theirs


@pytest.mark.parametrize("name", PRE)
def test_real_tokenizers_equal_transformers(name):
    metadata, ours, theirs = both(name)
    assert metadata["tokenizer.ggml.pre"] == PRE[name]
    assert (len(ours), ours.adds_bos) == (len(theirs), False)

    @seeded
    @given(texts)
    def agree(text):
        ids = theirs.encode(text)
        assert ours.encode(text, special=True) == ids
        assert ours.decode(ids) == theirs.decode(ids)
        assert ours.encode(text) == theirs.encode(text, split_special_tokens=True)

    agree()


@pytest.mark.parametrize("roles", ["user", "system user", "user assistant user"])
def test_chat_equals_transformers(roles):
    metadata, ours, theirs = both(SMOLLM)
    messages = [{"role": role, "content": f"\n I'm the {role}:  12 é 🦙\n"} for role in roles.split()]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ChatTemplate(metadata, ours).encode(messages) == expected


def test_vocab_and_merges_alone(tmp_path):
    for name in ("vocab.json", "merges.txt", "config.json"):
        shutil.copy(hub_folder("gpt2") / name, tmp_path)
    ours, text = Tokenizer(vocabulary_metadata(tmp_path, None)), "".join(FRAGMENTS)
    assert ours.encode(text, special=True) == both("gpt2")[2].encode(text)


def trained(normalizer=None, pre_tokenizer=None, specials=("<s>", "</s>"), alphabet=(), **options):
    tokenizer = tokenizers.Tokenizer(models.BPE(**options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    trainer = trainers.BpeTrainer(
        special_tokens=list(specials), initial_alphabet=list(alphabet), show_progress=False
    )
    tokenizer.train_from_iterator(FRAGMENTS[:12], trainer)
    return tokenizer


def write(folder, description=None, **files):
    """A tokenizer.json, with changes to a tiny byte-level one, and other JSON files: all with a BOM."""
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tiny = json.loads(trained(None, byte_level, alphabet=byte_level.alphabet()).to_str())
    for name, value in {"tokenizer": tiny | (description or {}), **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(value), encoding="utf-8-sig")
    return folder


@pytest.mark.parametrize(
    ("number", "whole_words", "name"), [("{1,3}", True, "llama-bpe"), ("", False, "qwen2")]
)
def test_split_patterns_are_recognised(tmp_path, number, whole_words, name):
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
        + number
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    steps = [
        pre_tokenizers.Split(Regex(pattern), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]
    theirs = trained(
        None, pre_tokenizers.Sequence(steps), alphabet=steps[1].alphabet(), ignore_merges=whole_words
    )
    metadata = vocabulary_metadata(write(tmp_path, json.loads(theirs.to_str())), None)
    assert metadata["tokenizer.ggml.pre"] == name
    text = "".join(FRAGMENTS)
    assert Tokenizer(metadata).encode(text, special=True) == theirs.encode(text).ids


@pytest.mark.parametrize(
    "stages",
    [
        {"normalizer": normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])},
        {"normalizer": normalizers.Replace(" ", "▁")},
        {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first", split=False)},
    ],
    ids=["always", "never", "first"],
)
def test_sentence_piece_style(tmp_path, stages):
    specials = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = trained(specials=specials, byte_fallback=True, **stages)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    description = json.loads(tokenizer.to_str())
    del description["added_tokens"][3:]
    theirs = tokenizers.Tokenizer.from_str(json.dumps(description))
    ours = Tokenizer(vocabulary_metadata(write(tmp_path, description), None))

    @seeded
    @given(texts.map("I".__add__))
    def agree(text):
        assert ours.encode(text, add_bos=ours.adds_bos, special=True) == theirs.encode(text).ids

    agree()


def test_roles_and_several_end_tokens(tmp_path):
    write(
        tmp_path,
        special_tokens_map={"bos_token": {"content": "<s>"}},
        tokenizer_config={"eos_token": "</s>", "pad_token": None, "add_bos_token": True},
        config={"eos_token_id": 7, "pad_token_id": -1},
        generation_config={"eos_token_id": [8, 9]},
    )
    metadata = vocabulary_metadata(tmp_path, None)
    tokenizer = Tokenizer(metadata)
    assert (tokenizer.bos_id, tokenizer.adds_bos, tokenizer.end_ids) == (0, True, {1, 7, 8, 9})
    assert metadata["tokenizer.ggml.eos_token_id"].dtype == np.uint32
    assert "tokenizer.ggml.padding_token_id" not in metadata


def test_padding(tmp_path):
    count = len(vocabulary_metadata(write(tmp_path), None)["tokenizer.ggml.tokens"])
    metadata = vocabulary_metadata(tmp_path, count + 2)
    assert metadata["tokenizer.ggml.tokens"][-1] == f"[PAD{count + 1}]"
    assert Tokenizer(metadata).padding_ids == {count, count + 1}
    with pytest.raises(JaxirError, match="the model has 9 rows"):
        vocabulary_metadata(tmp_path, 9)


def test_templates(tmp_path):
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    metadata = vocabulary_metadata(write(tmp_path, tokenizer_config={"chat_template": named}), None)
    assert (metadata["tokenizer.chat_template"], metadata["tokenizer.chat_template.tool_use"]) == ("a", "b")
    (tmp_path / "chat_template.jinja").write_text("é", encoding="utf-8-sig")
    assert vocabulary_metadata(tmp_path, None)["tokenizer.chat_template"] == "é"


def test_no_tokenizer(tmp_path):
    assert vocabulary_metadata(tmp_path, 10) == {}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {"type": "Unigram"}}, "Unigram"),
        ({"model": {"type": "BPE", "vocab": []}}, "malformed"),
        ({"added_tokens": [{"id": 10**12, "content": "a"}]}, "ids from 0"),
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}}, "add_prefix_space"),
        ({"pre_tokenizer": {"type": "ByteLevel", "use_regex": False}}, "no known pre-tokenizer"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "Whitespace"),
        ({"pre_tokenizer": None}, "neither"),
    ],
)
def test_what_is_not_understood_is_named(tmp_path, change, message):
    with pytest.raises(JaxirError, match=message):
        vocabulary_metadata(write(tmp_path, change), None)


@pytest.mark.parametrize(
    ("data", "message"), [(b"{", "not valid JSON"), (b"\xff", "not valid"), (b"[]", "object")]
)
def test_bad_json(tmp_path, data, message):
    (tmp_path / "tokenizer.json").write_bytes(data)
    with pytest.raises(JaxirError, match=message):
        vocabulary_metadata(tmp_path, None)
