import json
import subprocess
import sys

import gguf
import jax
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Storage

import jaxir
from jaxir import host
from jaxir.ops import native
from tests.reference import published
from tests.support import models
from tests.support.data import ROOT

IDS = [5, 9, 2, 14, 7]


def refusal(source, **keywords):
    with pytest.raises(jaxir.JaxirError) as caught:
        jaxir.load(source, **keywords)
    return str(caught.value)


def test_importing_starts_no_back_end():
    code = "import jaxir, jax._src.xla_bridge as bridge; print(bridge.backends_are_initialized())"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "False"


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_formats_that_change_from_layer_to_layer_stay_packed(tmp_path, backend):
    metadata, tensors = models.llama(layers=3, width=256)
    rng, names = np.random.default_rng(0), ["Q4_K", "Q6_K", "Q5_0", "Q5_K", "Q4_1", "Q5_1", "Q8_0", "Q4_0"]
    storages = {name: Storage[rng.choice(names)] for name, array in tensors.items() if array.ndim == 2}
    packed = {
        name: models.random_blocks(rng, storage, *tensors[name].shape) for name, storage in storages.items()
    }
    widened = {name: gguf.dequantize(data, storages[name]) for name, data in packed.items()}
    path = models.write(tmp_path / "packed.gguf", metadata, tensors | packed, storages)
    llm = jaxir.load(path, backend=backend, precision="exact")
    expected = jaxir.load(models.write(tmp_path / "f32.gguf", metadata, tensors | widened), precision="exact")
    models.assert_close(llm.logits(IDS), expected.logits(IDS), 1e-3)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(llm.model)) < 1.05 * path.stat().st_size


def test_more_output_rows_than_tokens(tmp_path):
    metadata, tensors = models.llama()
    tensors["output.weight"] = np.concatenate([tensors["output.weight"], 100 * tensors["output.weight"][:10]])
    llm = jaxir.load(models.write(tmp_path / "model.gguf", metadata, tensors))
    assert llm.logits(IDS).shape == (5, models.VOCAB)
    assert max(llm.generate(IDS, temperature=1.0, ignore_eos=True).tokens) < models.PADDING


def test_rope_factors_are_applied(tmp_path):
    metadata, tensors = models.llama()
    slowed = metadata | {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": np.float32(4)}
    expected = jaxir.load(models.write(tmp_path / "linear.gguf", slowed, tensors), precision="exact").logits(
        IDS
    )
    tensors["rope_freqs.weight"] = np.full(8, 4, np.float32)
    llm = jaxir.load(models.write(tmp_path / "factors.gguf", metadata, tensors), precision="exact")
    models.assert_close(llm.logits(IDS), expected)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "novel"}, "architecture 'novel' is not supported"),
        ({"general.type": "adapter"}, "LoRA adapter"),
        ({"general.architecture": "clip"}, "projector"),
        ({"prism.hadamard.version": np.uint32(1)}, "has the key prism.hadamard.version"),
        ({"llama.block_count": 1}, "never reads: blk.1.attn_norm.weight"),
        ({"llama.block_count": 3}, "blk.2.attn_norm.weight"),
        ({"llama.block_count": "two"}, "llama.block_count"),
        ({"llama.attention.head_count_kv": 4}, "has the width 32, but needs 64"),
    ],
    ids=str,
)
def test_a_file_that_cannot_run_says_why(tmp_path, keys, message):
    assert message in refusal(models.write_llama(tmp_path / "model.gguf", metadata=keys))


def test_an_unsupported_storage_type_is_named(tmp_path):
    metadata, tensors = models.llama(width=256)
    tensors["output.weight"] = np.zeros((models.VOCAB, 292), np.uint8)
    path = models.write(tmp_path / "model.gguf", metadata, tensors, {"output.weight": Storage.Q8_K})
    assert "'output.weight' has the storage type Q8_K" in refusal(path)


def test_a_model_too_large_for_memory_is_refused_before_it_is_read(tiny_file, monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 1000)
    assert "too large for memory: its weights take 1" in refusal(tiny_file)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"precision": "high"}, "precision must be"),
        ({"kv_format": "q2"}, "kv_format must be"),
        ({"ctx": 0}, "ctx must be"),
        ({"cache_bytes": 100}, "cache_bytes=100 is too small"),
        ({"ctx": 300, "cache_bytes": 50_000}, "300 tokens needs 163,840"),
        ({"ir": "absent.json"}, "cannot read the document absent.json"),
        ({"ir": 3}, "ir must be"),
    ],
    ids=str,
)
def test_bad_settings(tiny_file, keywords, message):
    assert message in refusal(tiny_file, **keywords)


@pytest.mark.parametrize("source", ["absent.gguf", "./absent", "a/b/c"])
def test_a_missing_path_is_not_taken_for_a_hub_name(source):
    assert refusal(source).startswith("there is no file or folder")


def test_the_context_is_the_least_that_model_caller_and_cache_allow(tiny_file):
    assert [
        jaxir.load(tiny_file, **k).ctx for k in ({}, {"ctx": 50}, {"ctx": 999}, {"cache_bytes": 50_000})
    ] == [320, 50, 320, 96]
    with pytest.raises(jaxir.JaxirError, match="The model allows 320: load it with a larger ctx"):
        jaxir.load(tiny_file, ctx=50).logits([1] * 51)


def test_where_the_document_comes_from(tmp_path):
    document, path = published.published("pk_llama"), tmp_path / "model.gguf"
    weights = models.write_document(path, document)
    embedded = jaxir.load(path).logits(IDS)
    doubled = json.loads(json.dumps(document))
    doubled["head"]["nodes"].append({"op": "add", "in": ["logits", "logits"], "out": "logits"})
    (tmp_path / "given.json").write_text(json.dumps(doubled, indent=1), encoding="utf-16", newline="\r\n")
    for given in (doubled, json.dumps(doubled), tmp_path / "given.json"):
        np.testing.assert_array_equal(jaxir.load(path, ir=given).logits(IDS), 2 * embedded)

    (tmp_path / "model.ir.json").write_text(json.dumps(doubled))
    assert "rule 29" in refusal(path)
    models.write(path, {"general.architecture": "paperkiln"}, weights)
    np.testing.assert_array_equal(jaxir.load(path).logits(IDS), 2 * embedded)

    doubled["head"]["nodes"][-1]["op"] = "teleport"
    assert "teleport" in refusal(path, ir=doubled)


def test_a_file_labelled_llama_must_embed_llamas_graph(tmp_path, tiny):
    document = json.loads(tiny.model.plan.document.text)
    document["head"]["nodes"][0]["eps"] = 0.5
    keys = {"paperkiln.ir": json.dumps(document), "paperkiln.ir_version": np.uint32(1)}
    assert "rule 38" in refusal(models.write_llama(tmp_path / "model.gguf", metadata=keys))


def test_without_kernels_it_runs_and_says_so_once(tiny_file, monkeypatch):
    expected = jaxir.load(tiny_file, precision="exact").logits(IDS)
    with monkeypatch.context() as patch, pytest.warns(jaxir.JaxirWarning, match="plain XLA") as caught:  # noqa: PT031
        patch.setattr(native, "_find", lambda _: None)
        patch.setattr(native, "_library", native.functools.cache(native._library.__wrapped__))
        llm, _ = jaxir.load(tiny_file, precision="exact"), jaxir.load(tiny_file)
    assert len(caught) == 1
    models.assert_close(llm.logits(IDS), expected)


def test_a_vocabulary_alone_is_a_tokenizer_and_no_model(tmp_path):
    path = models.write(tmp_path / "vocabulary.gguf", models.llama()[0], {})
    assert jaxir.load_tokenizer(path).encode("hi") == [104, 105]
    assert "no tensors" in refusal(path)
