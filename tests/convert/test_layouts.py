"""One model in each of the forms that its files have been published in."""

import json
import subprocess
from dataclasses import replace

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Storage

from jaxir.convert import to_gguf
from jaxir.convert.architectures import build_document
from jaxir.convert.checkpoint import Tensor
from jaxir.convert.gguf_writer import write_gguf
from jaxir.convert.sources import open_checkpoint, open_model
from jaxir.errors import JaxirError
from tests.convert.test_architectures import DEEPSEEK_V3, MODELS, assert_same_logits
from tests.convert.test_hybrids import assert_same_model, edit_config
from tests.convert.test_portability import llama_logits  # noqa: F401
from tests.support.transformers_models import IDS, reference_logits, tiny_model, with_experts_as_published

LATENT = DEEPSEEK_V3 | {"kv_lora_rank": 32}


def saved(name, folder):
    (model := tiny_model(MODELS[name][0], **MODELS[name][1])).save_pretrained(folder)
    return model


def with_attn_kv_b(folder, storage=Storage.F32, keeps_halves=False, **changes):
    """A DeepSeek, with its file as llama.cpp's converter wrote them before it cached the latent."""
    (model := tiny_model("deepseek_v3", **LATENT)).save_pretrained(folder)
    current = open_checkpoint(folder)
    tensors = {
        n: t
        for n, t in current.tensors.items()
        if keeps_halves or not n.endswith(("k_b.weight", "v_b.weight"))
    }
    for i, layer in enumerate(model.model.layers):
        weight = layer.self_attn.kv_b_proj.weight.detach().numpy()
        blocks = gguf.quantize(weight, storage).view(np.uint8)
        tensors[f"blk.{i}.attn_kv_b.weight"] = Tensor(weight.shape, storage, blocks.copy)
        weight[:] = gguf.dequantize(blocks, storage)
    sizes = {"key_length": 12 + 8, "value_length": 10, "head_count_kv": 4} | changes
    metadata = {key: value for key, value in current.metadata.items() if not key.endswith("_mla")}
    metadata |= {f"deepseek2.attention.{key}": np.uint32(size) for key, size in sizes.items()}
    metadata |= {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": [f"t{n}" for n in range(96)]}
    write_gguf(path := folder / "older.gguf", metadata, tensors)
    return model, path


@pytest.mark.parametrize("keeps_halves", [False, True])
def test_deepseeks_older_layout_is_the_same_model(keeps_halves, tmp_path):
    _, path = with_attn_kv_b(tmp_path, keeps_halves=keeps_halves)
    assert_same_model(path, tmp_path)
    assert_same_model(to_gguf(path, tmp_path / "again.gguf", type="f32"), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("storage", [Storage.F32, Storage.BF16, Storage.Q4_0], ids=lambda each: each.name)
def test_deepseeks_older_layout_gives_the_logits_of_transformers(storage, tmp_path):
    model, path = with_attn_kv_b(tmp_path, storage)
    assert open_checkpoint(path).tensors["blk.0.attn_v_b.weight"].storage == storage
    assert_same_logits(path, model)


@pytest.mark.slow
def test_llama_cpp_reads_that_older_layout_alike(llama_logits, tmp_path):  # noqa: F811
    model, path = with_attn_kv_b(tmp_path)
    for file in (path, to_gguf(path, tmp_path / "again.gguf", type="f32")):
        run = subprocess.run([llama_logits, file, *map(str, IDS)], capture_output=True, check=True)
        np.testing.assert_allclose(
            np.frombuffer(run.stdout, np.float32), reference_logits(model).ravel(), atol=1e-3
        )


def test_a_document_may_name_attn_kv_b(tmp_path):
    _, path = with_attn_kv_b(tmp_path)
    document = build_document(open_checkpoint(path))
    assert "blk.0.attn_k_b.weight" in open_checkpoint(path, document).tensors
    document["block"]["nodes"][1]["weight"] = "blk.{i}.attn_kv_b.weight"
    assert "blk.0.attn_kv_b.weight" in open_checkpoint(path, document).tensors


@pytest.mark.parametrize(
    ("changes", "message"), [({"value_length": 9}, "does not fit"), ({"key_length": 8}, "from 1 to 7")]
)
def test_an_older_layout_that_does_not_fit_is_refused(changes, message, tmp_path):
    with pytest.raises(JaxirError, match=message):
        open_checkpoint(with_attn_kv_b(tmp_path, **changes)[1])


@pytest.mark.parametrize("inner", [24, 16, 32], ids=["oblong", "square gate_up", "square down"])
def test_qwen3_vls_experts_may_be_transposed(inner, tmp_path):
    from safetensors.torch import load_file, save_file

    model = tiny_model("qwen3_vl_moe", **MODELS["qwen3vlmoe"][1] | {"moe_intermediate_size": inner})
    for folder in ("saved", "published"):
        model.save_pretrained(tmp_path / folder)
    path = tmp_path / "published" / "model.safetensors"
    save_file(with_experts_as_published(load_file(path)), path)
    assert_same_model(path.parent, tmp_path / "saved")


def test_glms_draft_layers_in_a_folder_are_no_part_of_the_model(tmp_path):
    saved("glm4moe", tmp_path)
    edit_config(tmp_path, num_hidden_layers=2, num_nextn_predict_layers=1)
    assert open_model(tmp_path)[1].document.json["model"]["n_layers"] == 2


def test_glms_multimodal_files_pair_halves(tmp_path):
    saved("glm4", tmp_path)
    file = open_checkpoint(tmp_path)
    file = replace(file, metadata={**file.metadata, "glm4.rope.dimension_sections": np.array([2, 1, 1, 0])})
    [rotation] = [node for node in build_document(file)["block"]["nodes"] if node["op"] == "rope"]
    assert rotation["pairing"] == "neox"


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("olmo3", {"rope_theta": 100.0, "rope_scaling": YARN}),
        ("glm4", {"rope_theta": 100.0, "partial_rotary_factor": 0.5}),
        ("smollm3", {"rope_theta": 100.0, "rope_scaling": None}),
    ],
)
def test_settings_may_be_spelt_as_transformers_4_did(name, older, tmp_path):
    saved(name, tmp_path)
    expected, config = (
        build_document(open_checkpoint(tmp_path)),
        json.loads((tmp_path / "config.json").read_text()),
    )
    derived = ("rope_parameters", "layer_types", "no_rope_layers")
    (tmp_path / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if k not in derived} | older)
    )
    assert build_document(open_checkpoint(tmp_path)) == expected


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("olmo3", {"layer_types": ["chunked_attention"] * 5}, "layer_types"),
        ("olmo3", {"layer_types": ["full_attention"]}, "layer_types"),
        ("olmo3", {"sliding_window": None}, "lacks sliding_window"),
        ("olmo3", {"rope_parameters": {"sliding_attention": YARN, "full_attention": YARN}}, "rope_type"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("smollm3", {"num_hidden_layers": 2**30}, "the limit is"),
        ("glm4", {"hidden_act": "gelu"}, "hidden_act"),
        ("mistral-small3", {"text_config": {"model_type": "mistral4"}}, "'mistral4'"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(name, settings, message, tmp_path):
    saved(name, tmp_path)
    edit_config(tmp_path, **settings)
    with pytest.raises(JaxirError, match=message):
        open_checkpoint(tmp_path)
