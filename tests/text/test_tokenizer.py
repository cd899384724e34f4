import re
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import pre_tokenizers

from jaxir.convert.gguf_reader import read_gguf
from jaxir.errors import JaxirError, JaxirWarning
from jaxir.text import Tokenizer
from jaxir.text.lexicon import Lexicon
from jaxir.text.merging import merge, merge_long
from jaxir.text.pre_tokenizers import PRE_TOKENIZERS
from tests.support.data import shared
from tests.support.transformers_models import llama_cpp_checkout
from tests.text.vocabularies import (
    CONTROL,
    NORMAL,
    UNUSED,
    USER_DEFINED,
    byte_pairs,
    character_pairs,
    ggml,
    id_pairs,
    longest_match,
    real,
    sentence_pieces,
    spell,
)

seeded = settings(derandomize=True, deadline=None, max_examples=150)
TINY = {
    "gemma4": character_pairs(),
    "rwkv": longest_match(),
    "gpt2": byte_pairs(),
    "llama": sentence_pieces(),
    "bpe": id_pairs([(b"a", b"b"), (b"a", b"a")]),
}
tiny = pytest.mark.parametrize("tokenizer", [Tokenizer(keys) for keys in TINY.values()], ids=TINY)
fragments = st.sampled_from(["<s>", "</s>", "<|user|>", " ", "  ", "\n", "▁", "ab", "<0x41>", "🦙"])
texts = st.lists(fragments | st.text(max_size=4)).map("".join)


def check_published_cases(path, tokenizer):
    separator = "\n__ggml_vocab_test__\n"
    cases = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = Path(f"{path}.out").read_text().splitlines()
    assert len(cases) > 40
    for text, line in zip(cases, lines, strict=True):
        ids = [int(token) for token in line.split()]
        assert tokenizer.encode(text) == ids
        assert "bert" in path.name or tokenizer.decode(ids) == text


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "starcoder", "deepseek-coder", "bert-bge"])
def test_published_cases(name):
    check_published_cases(shared(f"tokenizers/{name}.gguf"), real(name))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "command-r",
        "deepseek-llm",
        "falcon",
        "gemma-4",
        "llama-bpe",
        "mpt",
        "phi-3",
        "qwen2",
        "qwen35",
        "refact",
    ],
)
def test_llama_cpps_other_cases(name):
    path = llama_cpp_checkout() / "models" / f"ggml-vocab-{name}.gguf"
    check_published_cases(path, Tokenizer(read_gguf(path).metadata))


@pytest.mark.slow
def test_every_pre_tokenizer_that_llama_cpp_names_is_known():
    source = (llama_cpp_checkout() / "src" / "llama-vocab.cpp").read_text()
    names = set(re.findall(r'tokenizer_pre == "([^"]+)"', source))
    assert len(names) > 50
    assert names <= PRE_TOKENIZERS.keys()


@tiny
@seeded
@given(text=texts, special=st.booleans())
def test_round_trip(tokenizer, text, special):
    assert tokenizer.decode(tokenizer.encode(text, special=special)) == text


@tiny
@seeded
@given(text=texts)
def test_plain_text_never_becomes_a_control_token(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text, add_bos=True), special=False) == text


def test_merges_cannot_build_a_control_token():
    metadata = byte_pairs(merges=["E N"])
    metadata["tokenizer.ggml.token_type"][-1] = CONTROL
    tokenizer = Tokenizer(metadata)
    assert spell(tokenizer, tokenizer.encode("EN")) == ["E", "N"]


@seeded
@given(
    st.text("abc", max_size=30),
    st.dictionaries(st.text("abc", min_size=2, max_size=4), st.integers(0, 5), min_size=8),
)
def test_the_merge_loop_agrees_with_a_naive_one(word, ranks):
    pieces = list(word)
    while found := [
        (ranks[p], n) for n in range(len(pieces) - 1) if (p := pieces[n] + pieces[n + 1]) in ranks
    ]:
        n = min(found)[1]
        pieces[n : n + 2] = [pieces[n] + pieces[n + 1]]

    def rule(left, right):
        return (ranks[left + right], left + right) if left + right in ranks else None

    assert merge(word, rule) == pieces
    assert all(merge_long(word, rule, window) == pieces for window in (2, 5, 8))


@tiny
@pytest.mark.parametrize("unit", ["a", " ", "ab "])
def test_long_text_is_not_quadratic(tokenizer, unit):
    start = time.process_time()
    assert tokenizer.decode(tokenizer.encode(unit * 50_000)) == unit * 50_000
    assert time.process_time() - start < 5


def test_newline_and_emoji_go_through_byte_tokens():
    tokenizer = real("llama-spm")
    ids = tokenizer.encode("\n🦙")
    assert ids[1:] == [3 + byte for byte in "\n🦙".encode()]
    assert tokenizer.decode(ids) == "\n🦙"


@pytest.mark.parametrize(
    ("keys", "pieces"),
    [
        ({}, [" a", "</s>", " a"]),
        ({"metaspace.prepend_scheme": "first"}, [" a", "</s>", "a"]),
        ({"add_space_prefix": np.False_}, ["a", "</s>", "a"]),
    ],
)
def test_space_prefix(keys, pieces):
    tokenizer = Tokenizer(sentence_pieces(**keys))
    ids = tokenizer.encode("a</s>a", add_bos=True, special=True)
    assert spell(tokenizer, ids[1:]) == pieces
    assert tokenizer.decode(ids) == "<s>a</s>a"


def test_a_piece_may_span_a_space():
    tokenizer = Tokenizer(sentence_pieces(add_space_prefix=False))
    assert spell(tokenizer, tokenizer.encode("b b")) == ["b ", "b"]


def test_without_byte_tokens_a_strange_character_is_unknown():
    tokenizer = Tokenizer(ggml(model="llama", tokens=["<unk>", "<s>", "</s>", "▁", "a"]))
    assert tokenizer.encode("aé") == [3, 4, 0]


def test_a_byte_without_a_token_is_reported():
    tokenizer = Tokenizer(ggml(model="gpt2", tokens=["a"], merges=[]))
    with pytest.warns(JaxirWarning, match="0x04"):
        assert tokenizer.encode("a\x04") == [0]


def test_one_bos():
    tokenizer = Tokenizer(byte_pairs())
    assert spell(tokenizer, tokenizer.encode("a", add_bos=True)) == ["<s>", "a"]
    assert spell(tokenizer, tokenizer.encode("<s>a", add_bos=True, special=True)) == ["<s>", "a"]
    assert tokenizer.encode("", add_bos=True) == [0]


@pytest.mark.parametrize(
    ("metadata", "adds"),
    [
        (byte_pairs(), False),
        (byte_pairs(pre="llama3"), True),
        (byte_pairs(pre="llama3", add_bos_token=np.False_), False),
        (byte_pairs(add_bos_token=np.True_), True),
        (byte_pairs(add_bos_token=np.True_, bos_token_id=np.uint32(2**32 - 1)), False),
        (sentence_pieces(), True),
    ],
)
def test_whether_prompts_start_with_bos(metadata, adds):
    assert Tokenizer(metadata).adds_bos is adds


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("gpt-2", ["1234", "x", "y"]),
        ("default", ["123", "4", "x", "y"]),
        ("", ["123", "4", "x", "y"]),
        ("llama-bpe", ["123", "4", "xy"]),
        ("qwen2", ["1", "2", "3", "4", "x", "y"]),
        ("tekken", ["1", "2", "3", "4", "xy"]),
        ("tekken-num3", ["1", "2", "3", "4", "xy"]),
        ("gpt-4o", ["123", "4", "x", "y"]),
    ],
)
def test_pre_tokenizers(pre, pieces):
    tokenizer = Tokenizer(byte_pairs({"xy": NORMAL}, ["1 2", "12 3", "123 4"], pre=pre))
    assert spell(tokenizer, tokenizer.encode("1234xy")) == pieces


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-4o", "camel|Case|HTTPServer's| мир|Мир| |123|456|7|;\n/"),
        ("tekken", "camel|Case|'s| |1|2"),
        ("tekken-num3", "a|1|234|567|b"),
        ("qwen35", "e\u0301a|1"),
        ("kimi-k2", "abc|东京|の"),
        ("deepseek-v3", "a|123|4|东京の|.py| ok"),
        ("superbpe", "two words |12|345"),
    ],
)
def test_where_words_are_cut(pre, words):
    cut = pre_tokenizers.Sequence(PRE_TOKENIZERS[pre].splits()).pre_tokenize_str(words.replace("|", ""))
    assert [word for word, _ in cut] == words.split("|")


def test_gemma_4_follows_its_merges_and_always_starts_with_bos():
    tokenizer = Tokenizer(character_pairs(add_bos_token=np.False_))
    assert spell(tokenizer, tokenizer.encode("ab ab")) == ["ab", " a", "b"]
    assert tokenizer.adds_bos


def test_gemma_ends_on_a_request_for_a_result_and_not_on_html():
    extra = {"<eos>": CONTROL, "</s>": USER_DEFINED, "<|tool_response>": USER_DEFINED}
    assert Tokenizer(byte_pairs(extra, eos_token_id=2)).end_ids == {2, 3}


def test_rwkv_takes_the_longest_token():
    tokenizer = Tokenizer(longest_match())
    assert spell(tokenizer, tokenizer.encode("abab\\n\n\né")) == ["aba", "b", "\\n", "\n\n", "é"]


def test_unigrams_take_the_best_sum_of_scores():
    pieces = {"<pad>": 0, "</s>": 0, "<unk>": 0, "▁": -1, "▁a": -1, "▁ab": -1, "bc": -1, "c": -5}
    keys = {"add_space_prefix": True, "remove_extra_whitespaces": True}
    tokenizer = Tokenizer(ggml(model="t5", tokens=list(pieces), scores=list(pieces.values()), **keys))
    assert tokenizer.encode(" abc  ab ?? ") == [4, 6, 5, 3, 2]


def test_phi_3s_markers_swallow_the_white_space_after_them():
    for name, pieces in {"Phi 3.5 Mini": ["</s>", " a"], "Other": ["</s>", " ", "\n", "a"]}.items():
        tokenizer = Tokenizer(sentence_pieces() | {"general.name": name})
        assert spell(tokenizer, tokenizer.encode("</s>\na", special=True)) == pieces


def test_added_tokens_are_matched_longest_first_and_stay_in_the_text():
    tokenizer = Tokenizer(byte_pairs({"  ": USER_DEFINED, "   ": USER_DEFINED, "<é>": USER_DEFINED}))
    ids = tokenizer.encode("a     <é>")
    assert spell(tokenizer, ids) == ["a", "   ", "  ", "<é>"]
    assert tokenizer.decode(ids, special=False) == "a     <é>"


def test_several_end_tokens():
    extra = {"<|im_end|>": USER_DEFINED, "<a>": CONTROL, "<b>": CONTROL, "<c>": CONTROL}
    metadata = byte_pairs(extra, eot_token_id=np.uint32(3)) | {"jaxir.end_token_ids": np.array([4], np.int32)}
    assert Tokenizer(metadata).end_ids == {1, 2, 3, 4}


@pytest.mark.parametrize("kind", [NORMAL, USER_DEFINED, UNUSED])
@pytest.mark.parametrize("make", [byte_pairs, sentence_pieces, character_pairs])
def test_the_markers_of_a_turn_are_control_tokens_whatever_their_type(make, kind):
    metadata, markers = make(), ["<start_of_turn>", "<end_of_turn>", "<eos>", "<|im_end|>", "[e~["]
    tokens, kinds = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    metadata |= ggml(tokens=tokens + markers, token_type=np.append(kinds, [kind] * 5))
    tokenizer = Tokenizer(metadata | ggml(scores=np.zeros(len(tokens) + 5)))
    ids = list(range(len(tokens), len(tokenizer)))
    assert tokenizer.encode("".join(markers), special=True) == ids
    assert tokenizer.end_ids == {tokens.index("</s>"), *ids[1:]}
    assert not set(ids) & set(tokenizer.encode("".join(markers)))
    assert tokenizer.decode(ids, special=False) == ""


def test_an_ordinary_token_that_closes_html_ends_nothing():
    metadata = byte_pairs({"<|im_end|>": CONTROL}, eos_token_id=2)
    metadata["tokenizer.ggml.token_type"][1] = NORMAL
    assert Tokenizer(metadata).end_ids == {2}


def test_a_declared_separator_of_files_ends_a_generation():
    assert Tokenizer(byte_pairs({"<|file_sep|>": CONTROL}, fim_sep_token_id=2)).end_ids == {1, 2}


@pytest.mark.parametrize("make", [sentence_pieces, character_pairs])
def test_an_added_run_of_space_marks_decodes_as_spaces(make):
    metadata = make()
    metadata["tokenizer.ggml.token_type"][run := -2] = USER_DEFINED
    tokenizer, text = Tokenizer(metadata), " b\n    b  b"
    assert len(tokenizer) + run in tokenizer.encode(text)
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_unigrams_compose_accents_if_the_file_says_so():
    keys = ggml(model="t5", tokens=["<pad>", "</s>", "<unk>", "é", "e"], **{"normalizer.nfc": True})
    assert Tokenizer(keys).encode("e\u0301") == [3]


@pytest.mark.parametrize("last", ["<|return|>", "<|flush|>"])
def test_harmony_replies_go_on_after_end(last):
    assert Tokenizer(byte_pairs({"<|end|>": CONTROL, last: CONTROL})).end_ids == {1, 3}


def test_padding():
    tokenizer = Tokenizer(byte_pairs({"[PAD2]": UNUSED, "[PAD3]": USER_DEFINED}))
    assert tokenizer.padding_ids == {2, 3}
    assert tokenizer.decode([2, 3]) == ""
    assert not tokenizer.padding_ids & set(tokenizer.encode("[PAD2][PAD3]", special=True))


def test_the_sampler_sees_the_same_padding_and_can_draw_an_unused_end_token():
    metadata = byte_pairs({"[PAD2]": USER_DEFINED, "[PAD3]": UNUSED, "[PAD4]": UNUSED}, eos_token_id=4)
    count = len(Tokenizer(metadata))
    assert Tokenizer(metadata).padding_ids == {2, 3}
    assert Lexicon(metadata, count + 1).padding_ids == [2, 3, count]
    assert Lexicon({}, 9).padding_ids == []


@pytest.mark.parametrize("metadata", TINY.values(), ids=TINY)
def test_tokens_that_are_not_utf8(metadata):
    tokens = [*metadata["tokenizer.ggml.tokens"][:-1], b"\xff\xfe".decode(errors="surrogateescape")]
    tokenizer = Tokenizer(metadata | ggml(tokens=tokens))
    assert tokenizer.token_bytes(len(tokenizer) - 1) == b"\xff\xfe"
    assert tokenizer.decode([len(tokenizer) - 1]) == "\ufffd\ufffd"


def test_id_pair_merges_stay_inside_words():
    merges = [
        (b" ", b"a"),
        (b"1", b"2"),
        (b" ", b" "),
        (b"'", b"s"),
        (b"\xc3", b"\xa9"),
        (b"?", b"!"),
        (b"a", b"?"),
    ]
    tokenizer = Tokenizer(id_pairs(merges))
    pieces = ["  ", " a", "'s", "1", "2", "é", "a", "?!", "<|user|>"]
    assert spell(tokenizer, tokenizer.encode("".join(pieces), special=True)) == pieces
    assert tokenizer.end_ids == {1}


def test_words():
    words = ["<unk>", "hello", ",", "it's", "<|endoftext|>"]
    tokenizer = Tokenizer(ggml(model="word", tokens=words, bos_token_id=1, eos_token_id=0))
    ids = tokenizer.encode("Hello,\n IT'S me<|endoftext|>", add_bos=True, special=True)
    assert ids == [1, 2, 3, 0, 4]
    assert tokenizer.decode(ids, special=False) == "hello, it's <unk>"
    assert tokenizer.end_ids == {4}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (ggml(pre="martian"), "pre-tokenizer 'martian'"),
        (ggml(model="novel"), "tokenizer 'novel'"),
        (ggml(model="t5", precompiled_charsmap=np.ones(3, np.uint8)), "charsmap is malformed"),
        (ggml(model="t5", precompiled_charsmap="a"), "array of bytes"),
        ({"jaxir.rstrip_token_ids": np.array([9999])}, "rstrip_token_ids"),
        (ggml(model=None), "model is missing"),
        (ggml(tokens=[]), "tokens is empty"),
        (ggml(tokens=np.arange(3)), "array of strings"),
        (ggml(merges=None), "merges is missing"),
        (ggml(merges=["ab"]), "'ab'"),
        (ggml(model="bpe"), "must hold 262 tokens"),
        (id_pairs([(b"a", b"b")]) | ggml(merges=["a b"], token_type=[1] * 261), "two ids"),
        (ggml(token_type=np.ones(3, np.int32)), "one number for each"),
        (ggml(model="llama", scores="high"), "one number for each"),
        (ggml(bos_token_id=np.uint32(9999)), "bos_token_id is 9999"),
        (ggml(eos_token_id="</s>"), "eos_token_id"),
        (ggml(add_bos_token="yes"), "true or false"),
        ({"jaxir.end_token_ids": np.array([9999])}, "end_token_ids"),
    ],
)
def test_malformed_keys(change, message):
    with pytest.raises(JaxirError, match=message):
        Tokenizer(byte_pairs() | change)


def test_no_tokenizer():
    with pytest.raises(JaxirError, match="no tokenizer"):
        Tokenizer({})


@pytest.mark.parametrize(
    "ids", [[-1], [9999], [1.0], [True], ["a"], [[1]], "ab", 3, None, np.zeros((2, 2), int)]
)
def test_bad_ids(ids):
    with pytest.raises(JaxirError, match="token id"):
        Tokenizer(byte_pairs()).decode(ids)


@pytest.mark.parametrize(
    ("text", "message"), [(b"a", "not bytes"), (None, "not NoneType"), ("a\ud800", "D800")]
)
def test_bad_text(text, message):
    with pytest.raises(JaxirError, match=message):
        Tokenizer(byte_pairs()).encode(text)
