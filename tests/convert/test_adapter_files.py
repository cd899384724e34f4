"""Adapters' files without PEFT: llama.cpp's format, saving, merging and the hub."""

import gguf
import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxir
from jaxir.cli import app
from jaxir.convert import to_gguf, to_orbax
from tests.support import models
from tests.support.adapters import random_adapter
from tests.support.hub import serving

Q, TABLE = "blk.1.attn_q.weight", "token_embd.weight"
KEYS = {
    "general.architecture": "llama",
    "general.type": "adapter",
    "adapter.type": "lora",
    "adapter.lora.alpha": np.float32(6),
}
SHAPES = {
    f"{Q}.lora_a": (4, 64),
    f"{Q}.lora_b": (64, 4),
    f"{TABLE}.lora_a": (262, 2),
    f"{TABLE}.lora_b": (64, 2),
}
FACTORS = {
    name: np.random.default_rng(0).normal(size=shape).astype("f2").astype("f4")
    for name, shape in SHAPES.items()
}


def products(adapter):
    return {key: each.scale * np.swapaxes(each.b, 2, 3) @ np.asarray(each.a) for key, each in adapter.items()}


def assert_same(got, expected):
    jax.tree.map(models.assert_close, products(got), products(expected))


def test_llama_cpps_factors_are_merged_as_it_applies_them(tiny, tiny_file, tmp_path):
    file = models.write(tmp_path / "lora.gguf", KEYS, FACTORS, {f"{Q}.lora_a": gguf.GGMLQuantizationType.F16})
    arguments = ["convert", tiny_file, "-o", tmp_path / "merged.gguf", "--type", "f32", "--adapter", file]
    assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0
    expected = dict(jaxir.read_weights(tiny.model))
    expected[Q] += 6 / 4 * FACTORS[f"{Q}.lora_b"] @ FACTORS[f"{Q}.lora_a"]
    expected[TABLE] += 6 / 2 * FACTORS[f"{TABLE}.lora_a"] @ FACTORS[f"{TABLE}.lora_b"].T
    from_pytree = to_orbax(tiny.model, tmp_path / "orbax", adapter=jaxir.load_adapter(file, tiny.model))
    for merged in (tmp_path / "merged.gguf", from_pytree):
        jax.tree.map(
            models.assert_close, dict(jaxir.read_weights(jaxir.load(merged, ctx=32).model)), expected
        )
    with pytest.raises(jaxir.JaxirError, match="it is the input"):
        to_gguf(tiny_file, file, adapter=file)


@pytest.mark.parametrize("name", ["adapter.gguf", "adapter"])
def test_a_saved_adapter_loads_and_can_be_replaced(tiny, tmp_path, name):
    for rank in (2, 3):
        adapter = random_adapter(tiny.model, rank=rank, targets=None)
        adapter |= random_adapter(tiny.model, rank=5, targets=["token_embd", "output"])
        jaxir.save_adapter(adapter, tiny.model, tmp_path / name)
        assert_same(jaxir.load_adapter(tmp_path / name, tiny.model), adapter)
    assert [each.name for each in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("name", ["adapter.gguf", "adapter"])
def test_a_document_of_ones_own_keeps_its_names(tmp_path, name):
    block = {"repeat": 2, "nodes": [{"op": "linear", "in": ["x"], "weight": "w{i}", "out": "x"}]}
    document = {
        "ir_version": 1,
        "family_hint": "ours",
        "model": {"vocab": 8, "d": 8, "n_layers": 2, "ctx": 8},
        "embed": {"nodes": [{"op": "embedding", "in": ["tokens"], "weight": "table", "out": "x"}]},
        "block": block,
        "head": {"nodes": [{"op": "linear", "in": ["x"], "weight": "head", "out": "logits"}]},
    }
    models.write_document(tmp_path / "model.gguf", document)
    model = jaxir.load(tmp_path / "model.gguf").model
    jaxir.save_adapter(adapter := random_adapter(model), model, tmp_path / name)
    assert_same(jaxir.load_adapter(tmp_path / name, model), adapter)


def test_saving_spares_a_model_and_a_failure_spares_the_old_adapter(tiny, tmp_path, monkeypatch):
    adapter, file = random_adapter(tiny.model), models.write_llama(tmp_path / "model.gguf")
    (tmp_path / "config.json").write_text("{}")
    for path, message in [
        (file, "is not an adapter"),
        (tmp_path, "holds a model"),
        (tmp_path / "config.json", "a file"),
    ]:
        with pytest.raises(jaxir.JaxirError, match=message):
            jaxir.save_adapter(adapter, tiny.model, path)
    jaxir.save_adapter(adapter, tiny.model, tmp_path / "old")

    def full_disk(path, data):
        if b"lora_A" in data:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(tmp_path), "write_bytes", full_disk)
    for name in ("old", "new"):
        with pytest.raises(jaxir.JaxirError, match="No space left"):
            jaxir.save_adapter(random_adapter(tiny.model, rank=2), tiny.model, tmp_path / name)
    assert {each.name for each in tmp_path.iterdir()} == {"model.gguf", "config.json", "old"}
    assert_same(jaxir.load_adapter(tmp_path / "old", tiny.model), adapter)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "qwen2"}, {}, "architecture 'qwen2', and the model's is 'llama'"),
        ({"general.type": "model"}, {}, "not an adapter"),
        ({"adapter.type": "control_vector"}, {}, "'control_vector'"),
        ({"adapter.alora.invocation_tokens": [1, 2]}, {}, "activated LoRA"),
        ({}, {"output_norm.weight": (64,)}, "output_norm.weight is no factor"),
        ({}, {f"{Q}.lora_a": (4, 32)}, "64 x 32, and this one's is 64 x 64"),
        ({}, {f"{Q}.lora_a": (3, 64)}, "one rank"),
        (
            {},
            {"blk.7.attn_q.weight.lora_a": (4, 64), "blk.7.attn_q.weight.lora_b": (64, 4)},
            "no matrix blk.7",
        ),
    ],
)
def test_a_mismatched_file_is_refused(tiny, tmp_path, keys, tensors, message):
    tensors = FACTORS | {name: np.ones(shape, np.float32) for name, shape in tensors.items()}
    with pytest.raises(jaxir.JaxirError, match=f"the adapter .*bad.gguf: .*{message}"):
        jaxir.load_adapter(models.write(tmp_path / "bad.gguf", KEYS | keys, tensors), tiny.model)


def test_adapters_by_their_hub_names(tiny, tmp_path, monkeypatch):
    adapters = [random_adapter(tiny.model, seed) for seed in range(2)]
    jaxir.save_adapter(adapters[0], tiny.model, tmp_path / "files")
    jaxir.save_adapter(adapters[1], tiny.model, tmp_path / "files" / "lora-F32.gguf")
    with serving(tmp_path / "cache", monkeypatch) as hub:
        hub.publish(tmp_path / "files")
        for name, adapter in zip(("org/name", "org/name:F32"), adapters, strict=True):
            assert_same(jaxir.load_adapter(name, tiny.model), adapter)
        with pytest.raises(jaxir.JaxirError, match="is a LoRA adapter, not a model"):
            jaxir.load("org/name:F32")
