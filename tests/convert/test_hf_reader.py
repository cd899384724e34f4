"""Hugging Face folders: the layouts that they come in, and the ways in which they go wrong."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxir
from jaxir.convert import hf_reader
from jaxir.convert.architectures import build_document
from jaxir.convert.hf_reader import read_folder
from jaxir.errors import JaxirError
from tests.support.data import reference
from tests.support.transformers_models import SIZES, tiny_model

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
EXPERT = "model.layers.0.block_sparse_moe.experts.1.w1.weight"
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 16}
SETTINGS = {
    "mixtral": {"num_local_experts": 12},  # so that expert 10 sorts before expert 2
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "gemma3_text": {"head_dim": 8, "num_hidden_layers": 6},
    "mamba": {"intermediate_size": ...},
    "deepseek_v3": {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8},
}


def model_of(model_type):
    return tiny_model(model_type, **SETTINGS.get(model_type, {}))


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    kept = {name: value for name, value in config.items() if name not in without}
    (folder / "config.json").write_text(json.dumps(kept | changes))
    return folder


def edit_weights(folder, changes):
    """A change to None removes the tensor."""
    weights = load_file(folder / WEIGHTS) | changes
    save_file({name: weight for name, weight in weights.items() if weight is not None}, folder / WEIGHTS)
    return folder


def assert_same_model(folder, expected_folder):
    ours, expected = read_folder(folder), read_folder(expected_folder)
    assert build_document(ours) == build_document(expected)
    assert ours.shapes == expected.shapes
    for name, tensor in expected.tensors.items():
        np.testing.assert_array_equal(ours.tensors[name].values(), tensor.values(), err_msg=name)


@pytest.fixture
def folder(tmp_path):
    return saved(model_of("mixtral"), tmp_path / "model")


@pytest.fixture
def sharded(tmp_path):
    return saved(model_of("mixtral"), tmp_path / "sharded", max_shard_size="40KB")


def test_shards_hold_the_same_model(sharded, folder):
    assert len(list(sharded.glob("*.safetensors"))) > 4
    assert_same_model(sharded, folder)


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_experts_may_be_stored_fused(model_type, tmp_path):
    model = model_of(model_type)
    fused = saved(model, tmp_path / "fused", save_original_format=False)
    separate = saved(model, tmp_path / "separate")
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(fused / WEIGHTS).keys() - load_file(
        separate / WEIGHTS
    )
    assert_same_model(fused, separate)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("model_type", SETTINGS)
def test_16_bit_weights_stay_so_and_lose_nothing(model_type, dtype, tmp_path):
    model = model_of(model_type).to(getattr(reference("torch"), dtype))
    narrow = saved(model, tmp_path / "narrow")
    assert (
        read_folder(narrow).tensors["token_embd.weight"].nbytes
        == 2 * SIZES["vocab_size"] * SIZES["hidden_size"]
    )
    assert_same_model(narrow, saved(model.float(), tmp_path / "wide"))


def test_a_tensor_is_read_only_when_it_is_asked_for(folder, monkeypatch):
    names, read = [], hf_reader._read
    monkeypatch.setattr(hf_reader, "_read", lambda path, name: names.append(name) or read(path, name))
    tensors = read_folder(folder).tensors
    assert not names
    tensors["blk.1.attn_q.weight"].read()
    assert names == ["model.layers.1.self_attn.q_proj.weight"]


@pytest.mark.parametrize(
    ("model_type", "newer", "older"),
    [
        (
            "llama",
            {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}},
            {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 50},
        ),
        (
            "gpt_neox",
            {"rope_parameters": {"partial_rotary_factor": 0.5, "rope_theta": 50.0}},
            {"rotary_pct": 0.5, "rotary_emb_base": 50},
        ),
        (
            "llama",
            {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}},
            {
                "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
                "rope_scaling": {"type": "linear", "factor": 2.0},
            },
        ),
        (
            "qwen3",
            {"rope_parameters": YARN | {"attention_factor": 1.0}},
            {"rope_scaling": YARN | {"attn_factor": 0.8782488562869419}},
        ),
        ("qwen3", {"rope_parameters": YARN}, {"rope_parameters": YARN | {ORIGINAL: 8}, ORIGINAL: 16}),
        ("mistral", {"sliding_window": None}, {"sliding_window": 5, "layer_types": ["full_attention"] * 2}),
        ("mamba", {"time_step_rank": 2}, {"time_step_rank": "auto"}),
        ("mistral", {"sliding_window": 4096}, {}),
    ],
)
def test_older_spellings_of_a_setting_mean_the_same(model_type, newer, older, tmp_path):
    expected = edit_config(saved(model_of(model_type), tmp_path / "newer"), **newer)
    assert_same_model(edit_config(shutil.copytree(expected, tmp_path / "older"), newer, **older), expected)


def test_gemma_3_with_a_vision_tower_is_read_as_its_language_model(tmp_path):
    transformers = reference("transformers")
    text = SIZES | SETTINGS["gemma3_text"] | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    whole = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=dict(text), vision_config=vision)
    )
    alone = transformers.Gemma3ForCausalLM(whole.config.text_config)
    alone.model.load_state_dict(whole.model.language_model.state_dict())

    folder = edit_config(
        saved(whole, tmp_path / "whole"), text_config=text
    )  # as sparse as the published ones
    assert_same_model(folder, saved(alone, tmp_path / "alone"))


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("llama", "model.layers.0.self_attn.rotary_emb.cos_cached"),
        ("deepseek_v3", "model.layers.2.eh_proj.weight"),
    ],
)
def test_buffers_and_remnants_of_a_drafting_layer_are_left_out(model_type, name, tmp_path):
    plain = saved(model_of(model_type), tmp_path / "plain")
    assert_same_model(
        edit_weights(shutil.copytree(plain, tmp_path / "more"), {name: np.ones(4, "f4")}), plain
    )


@pytest.mark.parametrize("name", ["score.weight", "model.layers.0.self_attn.q_proj.lora_A.weight"])
def test_an_unknown_tensor_is_refused(folder, name):
    with pytest.raises(JaxirError, match=f"never reads: {name}"):
        jaxir.load(edit_weights(folder, {name: np.ones(4, "f4")}))


def test_an_adapter_beside_the_weights_is_never_passed_over(folder):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(JaxirError, match="has no adapter_model"):
        jaxir.load(folder)
    with pytest.raises(JaxirError, match="holds a PEFT adapter"):
        jaxir.load_embedder(folder)


def test_suppressed_tokens_come_from_the_generation_config(folder):
    (edit_config(folder, suppress_tokens=[3]) / "generation_config.json").write_text(
        '{"suppress_tokens": [5, 7]}'
    )
    assert read_folder(folder).metadata["tokenizer.ggml.suppress_tokens"].tolist() == [5, 7]


def test_a_missing_shard_is_named(sharded):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(JaxirError, match=f"lacks the shard {shard.name}"):
        jaxir.load(sharded)


def test_an_index_cannot_point_outside_its_folder(sharded, folder):
    (sharded / INDEX).write_text(
        json.dumps({"weight_map": {"lm_head.weight": f"../{folder.name}/{WEIGHTS}"}})
    )
    with pytest.raises(JaxirError, match="must name a file of this folder"):
        jaxir.load(sharded)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "LFS pointer"),
        (lambda _: b"<!DOCTYPE html><html>Not found</html>", "HTML"),
        (lambda _: b"", "empty"),
        (lambda data: data[:-1024], "truncated"),
    ],
)
def test_weights_that_are_something_else_say_what(folder, spoil, message):
    (folder / WEIGHTS).write_bytes(spoil((folder / WEIGHTS).read_bytes()))
    with pytest.raises(JaxirError, match=f"{WEIGHTS}: .*{message}"):
        jaxir.load(folder)


@pytest.mark.parametrize(
    ("name", "new_name", "message"),
    [
        ("config.json", "adapter_config.json", "LoRA adapter"),
        ("config.json", "params.json", "has no config.json"),
        (WEIGHTS, "pytorch_model.bin", "pickle files are not read"),
    ],
)
def test_other_kinds_of_folder_say_what_they_are(folder, name, new_name, message):
    (folder / name).rename(folder / new_name)
    with pytest.raises(JaxirError, match=message):
        jaxir.load(folder)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("llama", {"model_type": "t5"}, "'t5' is not supported.*docs/ir.md"),
        ("llama", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantised safetensors"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic"}}, "rope_type is 'dynamic'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"hidden_size": None}, "lacks hidden_size"),
        ("llama", {"hidden_size": "wide"}, "hidden_size .* must be an integer"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads .* must be from 1"),
        ("llama", {"num_hidden_layers": 10**9}, "declares 1000000000 layers"),
        ("llama", {"head_dim": 10**9}, "heads of size 1000000000"),
        ("llama", {"head_dim": 6}, "_proj.weight' has the shape .* does not fit"),
        ("llama", {"is_causal": False}, "is_causal is False"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("llama", {"rope_scaling": YARN | {"extrapolation_factor": 2}}, "extrapolation_factor is 2"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window is True"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, r"mlp_only_layers is \[0\]"),
        ("phi3", {"rope_parameters": {"rope_type": "longrope", "short_factor": ["1"]}}, "list of numbers"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50"),
        ("deepseek_v3", {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"}, "topk_method"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(model_type, changes, message, tmp_path):
    with pytest.raises(JaxirError, match=message):
        jaxir.load(edit_config(saved(model_of(model_type), tmp_path), **changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({EXPERT: None}, "expert 1 of .* is missing"),
        ({EXPERT: np.ones((2, 2), "f4")}, "differ in shape or type"),
        ({EXPERT: np.ones((2, 2), "i1")}, "has the type I8"),
        ({"lm_head.weight": None}, "lacks lm_head.weight"),
        ({"model.norm.weight": None}, "output_norm.weight"),
    ],
)
def test_a_missing_or_unfit_tensor_is_named(folder, changes, message):
    with pytest.raises(JaxirError, match=message):
        jaxir.load(edit_weights(folder, changes))
