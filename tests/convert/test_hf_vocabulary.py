import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, processors, trainers

from jaxir.convert.hf_vocabulary import vocabulary_metadata
from jaxir.errors import JaxirError
from jaxir.text import ChatTemplate, Tokenizer
from tests.support.data import hub_folder, reference
from tests.support.models import quick_and_slow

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


@pytest.mark.parametrize("name", quick_and_slow(PRE, 1))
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
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    assert vocabulary_metadata(tmp_path, None)["tokenizer.ggml.pre"] == "qwen2"


@pytest.mark.parametrize("name", ["google-bert/bert-base-cased", "sentence-transformers/all-MiniLM-L6-v2"])
def test_word_pieces_equal_transformers(tmp_path, name):
    theirs = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    theirs.no_padding()
    theirs.no_truncation()
    for file in ("vocab.txt", "tokenizer.json"):
        shutil.copy(hf_hub_download(name, "tokenizer_config.json"), tmp_path)
        shutil.copy(hf_hub_download(name, file), tmp_path)
        ours, text = Tokenizer(vocabulary_metadata(tmp_path, None)), "".join(FRAGMENTS) + " 한글 [MASK]##a"
        assert ours.encode(text, add_bos=ours.adds_bos, special=True) == theirs.encode(text).ids[:-1]
        assert ours.decode(ours.encode("unaffable words")) == "unaffable words"


def test_a_lone_sentencepiece_model(tmp_path):
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["".join(FRAGMENTS[:20])] * 9),
            model_writer=file,
            model_type="bpe",
            vocab_size=340,
            byte_fallback=True,
            user_defined_symbols=["..."],
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    (tmp_path / "added_tokens.json").write_text('{"<|user|>": 340}')
    ours, text = Tokenizer(vocabulary_metadata(tmp_path, 342)), "".join(FRAGMENTS).replace("...", "")
    assert ours.encode(text, add_bos=ours.adds_bos) == theirs.encode(text, add_bos=True)
    assert (ours.encode("<|user|>", special=True), ours.padding_ids, ours.end_ids) == ([340], {341}, {2})
    whole = (tmp_path / "tokenizer.model").read_bytes()
    pointer, not_utf8 = b"version https://git-lfs.github.com/spec/v1", whole.replace(b"<unk>", b"<un\xff>")
    first_piece = whole[: 2 + whole[1]]
    for damaged in (whole[:-9], whole[:2000], first_piece, b"", pointer, not_utf8):
        (tmp_path / "tokenizer.model").write_bytes(damaged)
        with pytest.raises(JaxirError, match="not a whole SentencePiece model"):
            vocabulary_metadata(tmp_path, None)


@pytest.mark.parametrize(
    "setting",
    [{"model_type": "char"}, {"normalization_rule_name": "nfkc"}, {"remove_extra_whitespaces": True}],
)
def test_a_sentencepiece_model_that_would_give_other_ids_is_refused(tmp_path, setting):
    plain = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a b"]), model_writer=file, vocab_size=6, minloglevel=2, **plain | setting
        )
    with pytest.raises(JaxirError, match="only if it is BPE and leaves text as it is"):
        vocabulary_metadata(tmp_path, None)


@pytest.mark.slow
def test_rwkvs_vocabulary_equals_its_authors(tmp_path):
    package = Path(reference("rwkv").__path__[0])
    from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

    theirs = TRIE_TOKENIZER(shutil.copy(package / "rwkv_vocab_v20230424.txt", tmp_path))
    ours = Tokenizer(vocabulary_metadata(tmp_path, 65536))
    assert all(ours.token_bytes(token) == data for token, data in theirs.idx2token.items() if token)
    assert ours.end_ids == {0, 261}

    @seeded
    @given(texts)
    def agree(text):
        assert ours.encode(text) == theirs.encode(text)

    agree()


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


UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD, SHORT = r"[^\r\n\p{L}\p{N}]?", "(?:'[sSdDmMtT]|'[lL][lL]|'[vVrR][eE])"
REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
CASED = rf"{LEAD}{UPPER}*{LOWER}+{SHORT}?|{LEAD}{UPPER}+{LOWER}*{SHORT}?|\p{{N}}{{1,3}}" + REST.replace(
    "n]*", "n/]*"
)


@pytest.mark.parametrize(
    ("pattern", "whole_words", "name"),
    [
        (SHORT + "|" + LEAD + r"\p{L}+|\p{N}{1,3}" + REST, True, "llama-bpe"),
        (SHORT + "|" + LEAD + r"\p{L}+|\p{N}{1,3}" + REST, False, "dbrx"),
        (SHORT + "|" + LEAD + r"\p{L}+|\p{N}{1}" + REST, False, "qwen2"),
        (CASED, True, "gpt-4o"),
        (CASED.replace(f"{SHORT}?", "").replace("{1,3}", ""), True, "tekken"),
    ],
    ids=lambda value: str(value)[:9],
)
def test_split_patterns_are_recognised_however_they_are_spelt(tmp_path, pattern, whole_words, name):
    steps = [
        pre_tokenizers.Split(Regex(pattern), "removed", invert=True),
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
    ("stages", "model_type"),
    [
        (
            {"normalizer": normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])},
            "llama",
        ),
        ({"normalizer": normalizers.Replace(" ", "▁")}, "gemma3"),
        ({"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first", split=False)}, "mistral"),
        ({"normalizer": normalizers.Replace(" ", "▁")}, "gemma4_text"),
    ],
    ids=["always", "never", "first", "merges"],
)
def test_sentence_piece_style(tmp_path, stages, model_type):
    specials = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = trained(specials=specials, byte_fallback=True, **stages)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    description = json.loads(tokenizer.to_str())
    del description["added_tokens"][3:]
    theirs = tokenizers.Tokenizer.from_str(json.dumps(description))
    write(tmp_path, description, config={"model_type": model_type, "bos_token_id": 1})
    ours = Tokenizer(vocabulary_metadata(tmp_path, None))

    @seeded
    @given(texts.map("I".__add__).filter(lambda text: model_type != "gemma4_text" or "\r\n" not in text))
    def agree(text):
        assert ours.encode(text, add_bos=ours.adds_bos, special=True) == theirs.encode(text).ids

    agree()


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("model_type", ["gemma3", "gemma4_text"])
def test_gemmas_added_runs_of_spaces_equal_transformers(tmp_path, model_type, normalized):
    runs = ["▁" * count for count in (2, 3, 4)]
    pieces = ["<unk>", "▁", "\n", *"if x:y", "▁x", *runs]
    merges = [("▁", "x"), *((run[1:], "▁") for run in reversed(runs)), ("▁▁", "▁▁")]
    vocab = {piece: token for token, piece in enumerate(each for each in pieces if each != " ")}
    theirs = tokenizers.Tokenizer(models.BPE(vocab, merges))
    theirs.normalizer, theirs.decoder = normalizers.Replace(" ", "▁"), tokenizers.decoders.Replace("▁", " ")
    theirs.add_tokens([AddedToken(run, normalized=normalized) for run in runs])
    write(tmp_path, json.loads(theirs.to_str()), config={"model_type": model_type})
    metadata = vocabulary_metadata(tmp_path, None)
    ours, text = Tokenizer(metadata), "if x:\n    y\n   x\n  y"
    assert ours.encode(text) == theirs.encode(text).ids
    assert ours.decode(ours.encode(text)) == text
    tokens, kinds = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    assert (tokens[-1], kinds[-1]) == (("    ", 4) if normalized else ("▁▁▁▁", 1))  # as llama.cpp needs them


def test_markers_that_swallow_white_space(tmp_path):
    theirs = tokenizers.Tokenizer.from_str(write(tmp_path).joinpath("tokenizer.json").read_text("utf-8-sig"))
    theirs.add_special_tokens([AddedToken("<l>", lstrip=True), AddedToken("<r>", rstrip=True)])
    ours = Tokenizer(vocabulary_metadata(write(tmp_path, json.loads(theirs.to_str())), None))
    text = "a \n<l> b <r>\n c<r> <s> <l>"
    assert ours.encode(text, special=True) == theirs.encode(text).ids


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


def test_glms_further_ends_get_the_roles_that_llama_cpp_stops_on(tmp_path):
    theirs = tokenizers.Tokenizer.from_str(write(tmp_path).joinpath("tokenizer.json").read_text("utf-8-sig"))
    theirs.add_special_tokens(markers := ["<|user|>", "<|observation|>"])
    ends = [theirs.token_to_id(marker) for marker in markers]
    write(tmp_path, json.loads(theirs.to_str()), generation_config={"eos_token_id": [1, *ends]})
    metadata = vocabulary_metadata(tmp_path, None)
    assert [metadata[f"tokenizer.ggml.{role}_token_id"] for role in ("eot", "eom")] == ends

    # llama.cpp's converter gives GLM-4 no eom.
    del metadata["tokenizer.ggml.eom_token_id"], metadata["jaxir.end_token_ids"]
    assert Tokenizer(metadata).end_ids == {1, *ends}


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


def test_a_multimodal_model_may_keep_its_template_with_its_processor(tmp_path):
    write(tmp_path, config={"model_type": "qwen3_vl"}, chat_template={"chat_template": "a"})
    assert vocabulary_metadata(tmp_path, None)["tokenizer.chat_template"] == "a"


def test_no_tokenizer(tmp_path):
    assert vocabulary_metadata(tmp_path, 10) == {}


def after_split(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, {"type": "ByteLevel", "add_prefix_space": False}]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {"type": "WordLevel"}}, "WordLevel"),
        ({"model": {"type": "BPE", "vocab": []}}, "malformed"),
        ({"added_tokens": [{"id": 10**12, "content": "a"}]}, "ids from 0"),
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}}, "add_prefix_space"),
        ({"pre_tokenizer": {"type": "ByteLevel", "use_regex": False}}, "no known pre-tokenizer"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "Whitespace"),
        ({"pre_tokenizer": after_split("(")}, "malformed"),
        ({"pre_tokenizer": after_split(r"((.*)*\2*)*\2\2(?!)")}, "fails on a short text"),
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
