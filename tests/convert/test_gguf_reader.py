import random
import struct
import warnings

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxir
from jaxir.convert.gguf_reader import read_gguf
from tests.support import models
from tests.support.transformers_models import reference_logits, tiny_model

IDS = [5, 9, 200, 17]


def refusal(path):
    with pytest.raises(jaxir.JaxirError) as caught:
        jaxir.load(path)
    return str(caught.value)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return jaxir.load(models.write(tmp_path_factory.mktemp("f32") / "model.gguf", *models.llama())).logits(
        IDS
    )


def test_it_reads_what_gguf_py_reads(tiny_file):
    ours, theirs = read_gguf(tiny_file), gguf.GGUFReader(tiny_file)
    fields = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert {key: v.tolist() if hasattr(v, "tolist") else v for key, v in ours.metadata.items()} == fields
    assert list(ours.tensors) == [tensor.name for tensor in theirs.tensors]
    for tensor in theirs.tensors:
        assert ours.tensors[tensor.name].read().tobytes() == tensor.data.tobytes()


@pytest.mark.parametrize(
    "keys",
    [
        {"general.alignment": 16},
        {"general.alignment": 64},
        {"llama.attention.head_count_kv": [2, 2]},
        {"general.file_type": 2},
    ],
    ids=str,
)
def test_other_spellings_give_the_same_model(tmp_path, expected, keys):
    metadata, tensors = models.llama()
    path = models.write(tmp_path / "named-Q4_0.gguf", metadata | keys, tensors)
    np.testing.assert_array_equal(jaxir.load(path).logits(IDS), expected)


def test_a_split_file_loads_from_any_part_and_names_a_missing_one(tmp_path, expected):
    models.write(tmp_path / "model.gguf", *models.llama(), split_max_tensors=12)
    first, second = sorted(tmp_path.iterdir())
    assert b"\x0d\0\0\0\0\0\0\0output.weight" in second.read_bytes()
    for part in (first, second):
        np.testing.assert_array_equal(jaxir.load(part).logits(IDS), expected)
    second.unlink()
    assert f"{second.name} is missing" in refusal(first)


def test_the_first_part_may_hold_only_metadata(tmp_path):
    metadata, tensors = models.llama()
    models.write(tmp_path / "model.gguf", metadata, tensors, split_max_tensors=12, small_first_shard=True)
    for part in tmp_path.iterdir():
        checkpoint = read_gguf(part)
        assert (list(checkpoint.tensors), checkpoint.metadata["llama.block_count"]) == (list(tensors), 2)


def test_parts_that_do_not_belong_together_are_refused(tmp_path):
    for name, size in {"a": 12, "b": 14}.items():
        models.write(tmp_path / f"{name}.gguf", *models.llama(), split_max_tensors=size)
    first, second, _, foreign = sorted(tmp_path.iterdir())
    second.write_bytes(second.read_bytes()[:-1024])
    assert f"{second.name}: the file is truncated" in refusal(first)
    second.write_bytes(first.read_bytes())
    assert f"{second.name} is not part 2 of 2" in refusal(first)
    second.write_bytes(foreign.read_bytes())
    assert "not of one model" in refusal(first)
    assert "cannot be found by its name" in refusal(first.rename(tmp_path / "renamed.gguf"))


def test_a_whole_byte_swapped_model_is_named(tmp_path):
    path = models.write(tmp_path / "model.gguf", *models.llama(), endianess=gguf.GGUFEndian.BIG)
    assert "byte-swapped" in refusal(path)


@pytest.mark.slow
def test_eight_heads_over_two_give_the_same_logits_from_gguf_and_from_safetensors(tmp_path):
    model = tiny_model("llama", num_attention_heads=8, num_key_value_heads=2, hidden_size=64)
    model.save_pretrained(tmp_path / "folder")
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}
    for name, weight in model.state_dict().items():
        rows = weight.numpy()
        if "q_proj" in name or "k_proj" in name:  # GGUF interleaves the two halves of each head
            rows = rows.reshape(-1, 2, 4, 64).swapaxes(1, 2).reshape(-1, 64)
        tensors[names.get_name(name, try_suffixes=[".weight"])] = rows
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": 2,
        "llama.context_length": 64,
        "llama.embedding_length": 64,
        "llama.feed_forward_length": 48,
        "llama.attention.head_count": 8,
        "llama.attention.head_count_kv": 2,
        "llama.attention.layer_norm_rms_epsilon": model.config.rms_norm_eps,
    }
    ids = IDS[:2] * 4
    for source in (tmp_path / "folder", models.write(tmp_path / "model.gguf", metadata, tensors)):
        logits = jaxir.load(source, precision="exact").logits(ids)
        np.testing.assert_allclose(logits, reference_logits(model, ids), atol=1e-4, rtol=0)


def test_token_strings_that_are_not_utf8_load_as_bytes(tmp_path):
    tokens = [token.encode() for token in models.byte_vocabulary()["tokenizer.ggml.tokens"]]
    tokens[models.START] = b"\xff\xfe"
    path = models.write_llama(tmp_path / "model.gguf", metadata={"tokenizer.ggml.tokens": tokens})
    assert jaxir.load(path).tokenizer.token_bytes(models.START) == b"\xff\xfe"


def header(*pieces, tensors=0, keys=1):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + b"".join(pieces) + bytes(64)


KEY = struct.pack("<Q", 1) + b"k"


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>\n<html><body>404", "HTML page"),
        (b"GGUF\0\0\0\3" + bytes(64), "byte-swapped"),
        (b"GGUF\1\0\0\0" + bytes(64), "version 1"),
        (b"GGUF\3", "truncated"),
        (b'\x10\0\0\0\0\0\0\0{"a": {}}', "safetensors"),
        (b"PK\3\4" + bytes(64), "not a GGUF"),
        (header(tensors=2**60), "declares 1,152,921,504,606,846,976 tensors"),
        (header(keys=2**60), "metadata keys"),
        (header(struct.pack("<Q", 2**60)), "truncated or corrupt"),
        (header(KEY, struct.pack("<IIQ", 9, 8, 2**60)), "array items"),
        (header(KEY, struct.pack("<IIQQ", 9, 8, 2, 2**60)), "needs 1,152,921,504,606,846,976 bytes"),
        (header(KEY, struct.pack("<I", 99)), "unknown metadata type 99"),
        (header(KEY, struct.pack("<I", 9), struct.pack("<IQ", 9, 1) * 20), "nested past the limit"),
        (header(KEY, struct.pack("<IQIQ", 1, 32, 999, 0), tensors=1, keys=0), "unknown storage type 999"),
        (header(KEY, struct.pack("<IQIQ", 1, 33, 8, 0), tensors=1, keys=0), "Q8_0 cannot store"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_model_is_named(tmp_path, contents, message):
    (tmp_path / "model.gguf").write_bytes(contents)
    assert message in refusal(tmp_path / "model.gguf")


def test_a_file_cut_short_is_refused(tmp_path, tiny_file):
    (tmp_path / "model.gguf").write_bytes(tiny_file.read_bytes()[:-1024])
    assert "truncated: tensor 'output.weight'" in refusal(tmp_path / "model.gguf")


def test_too_many_strings_are_refused_before_they_are_read(tmp_path):
    with (tmp_path / "model.gguf").open("wb") as file:
        file.write(header(KEY, struct.pack("<IIQ", 9, 8, 5_000_000)))
        file.truncate(50_000_000)
    assert "past the limit of 4,194,304" in refusal(tmp_path / "model.gguf")


@given(seed=st.integers(0, 2**32), edits=st.integers(1, 6))
def test_a_damaged_header_gives_only_jaxir_errors(tmp_path_factory, tiny_file, seed, edits):
    rng, data = random.Random(seed), bytearray(tiny_file.read_bytes())
    tables = data.index(b"token_embd.weight")
    for _ in range(edits):
        at = rng.choice([rng.randrange(500), tables + rng.randrange(-400, 1200)])
        data[at] = rng.choice([0, 1, 0x7F, 0xFF, rng.randrange(256)])
    path = tmp_path_factory.getbasetemp() / "damaged.gguf"
    path.write_bytes(data)
    try:
        with warnings.catch_warnings(action="ignore"):
            assert jaxir.load(path).ctx > 0
    except jaxir.JaxirError as error:
        assert str(error)  # noqa: PT017
