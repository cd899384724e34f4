"""Gemma 4 and gpt-oss against transformers and llama.cpp's converter."""

import json
import shutil

import numpy as np
import pytest

import jaxir
from jaxir.convert.architectures import build_document
from jaxir.convert.gguf_writer import to_gguf
from jaxir.convert.sources import open_checkpoint
from jaxir.errors import JaxirError
from tests.convert.test_architectures import assert_same_logits, rope, tokenizers  # noqa: F401
from tests.support.data import reference
from tests.support.transformers_models import IDS, llama_cpp_convert, tiny_model
from tests.support.trees import check_tree

LOCAL, GLOBAL = "sliding_attention", "full_attention"
GEMMA = {
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 5,
    "layer_types": [LOCAL, GLOBAL],
    "final_logit_softcapping": 3.3,
    "rope_parameters": {
        LOCAL: rope(theta=50.0)["rope_parameters"],
        GLOBAL: rope("proportional", partial_rotary_factor=0.25)["rope_parameters"],
    },
}
SMALL_GEMMA = GEMMA | {
    "num_hidden_layers": 8,
    "layer_types": [LOCAL, GLOBAL] * 4,
    "num_kv_shared_layers": 4,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 6,
    "vocab_size_per_layer_input": 96,
}
LARGE_GEMMA = GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24}
GPT_OSS = {
    "head_dim": 16,
    "intermediate_size": 64,
    "sliding_window": 5,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    **rope("yarn", factor=4.0, original_max_position_embeddings=16, beta_fast=2.0, truncate=False),
}
MODELS = {
    "gemma4-shared-keys-own-embeddings": ("gemma4_text", SMALL_GEMMA),
    "gemma4-experts-keys-as-values": (
        "gemma4_text",
        LARGE_GEMMA | EXPERTS | {"hidden_size_per_layer_input": 0},
    ),
    "gemma4-unified": ("gemma4_unified_text", LARGE_GEMMA),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "gpt-oss-mxfp4": ("gpt_oss", GPT_OSS),
}
SLOW = ("gemma4-unified", "gpt-oss")  # each is nearly another of these


def saved(name, folder, **more):
    """The model, with gains near 1 and gates that reach their clamp, and its files in `folder`."""
    model_type, settings = MODELS[name]
    model = tiny_model(model_type, **settings | more)
    for key, weight in model.state_dict().items():
        if model_type != "gpt_oss" and weight.ndim == 1:
            weight += 0.5 if key.endswith(("q_norm.weight", "k_norm.weight")) else 1
        elif key.endswith("gate_up_proj") and model_type == "gpt_oss":
            weight *= 5
        elif key.endswith("experts.down_proj") and model_type == "gpt_oss":
            weight /= 16
    model.save_pretrained(folder)
    if name.endswith("mxfp4"):
        store_as_mxfp4(model, folder)
    return model


def store_as_mxfp4(model, folder):
    """Random codes go into the files, and what transformers decodes from them into the model."""
    torch = reference("torch")
    from safetensors.torch import save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored, generator = dict(model.state_dict()), torch.Generator().manual_seed(1)
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, columns, rows = (weight := stored.pop(name)).shape
        shape, least = (experts, rows, columns // 32), 124 if "gate" in name else 118
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(least, least + 3, shape, generator=generator, dtype=torch.uint8)
        weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(stored, folder / "model.safetensors")
    change_config(folder, quantization_config={"quant_method": "mxfp4"})


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in MODELS])
def test_safetensors_give_the_logits_of_transformers(name, tmp_path):
    assert_same_logits(tmp_path, saved(name, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4-shared-keys-own-embeddings", "gpt-oss"])
def test_a_tree_gets_the_bits_of_plain_decoding(name, tmp_path):
    saved(name, tmp_path)
    check_tree(jaxir.load(tmp_path, ctx=64).model)


def write_gemma_tokenizer(folder):
    """The converter insists on pairs of characters with a fallback to bytes."""
    library = reference("tokenizers")
    pieces = {
        piece: n for n, piece in enumerate(["<pad>", "<eos>", "<bos>", *map(chr, range(33, 125)), "ab"])
    }
    tokenizer = library.Tokenizer(library.models.BPE(pieces, [("a", "b")], byte_fallback=True))
    tokenizer.decoder = library.decoders.Sequence([library.decoders.ByteFallback()])
    fast = reference("transformers").PreTrainedTokenizerFast
    fast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>", bos_token="<bos>").save_pretrained(
        folder
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in MODELS if name not in SLOW])
def test_llama_cpps_files_give_the_logits_of_transformers(name, tokenizers, tmp_path):  # noqa: F811
    if name.startswith("gemma"):
        model = saved(name, folder := tmp_path / "model")
        write_gemma_tokenizer(folder)
    else:
        model = saved(name, folder := shutil.copytree(tokenizers, tmp_path / "model"), vocab_size=50264)
    assert_same_logits(llama_cpp_convert(folder, tmp_path / "model.gguf"), model)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("ignore:llama.cpp will not run")
def test_a_converted_file_keeps_the_graph_and_weights_of_its_folder(name, tmp_path):
    saved(name, tmp_path)
    written = open_checkpoint(to_gguf(tmp_path, tmp_path / "model.gguf", type="f32"))
    folder = open_checkpoint(tmp_path)
    assert build_document(written) == build_document(folder)
    for key, tensor in folder.tensors.items():
        assert written.tensors[key].storage == tensor.storage
        np.testing.assert_array_equal(written.tensors[key].read(), tensor.read())


@pytest.mark.slow
@pytest.mark.parametrize(
    "scaled",
    [
        rope("yarn", factor=4.0, original_max_position_embeddings=16),
        rope("proportional", factor=3.0, partial_rotary_factor=0.5),
    ],
    ids=["yarn", "linear"],
)
def test_gemma_scales_the_positions_of_its_global_layers(scaled, tmp_path):
    settings = GEMMA["rope_parameters"] | {GLOBAL: scaled["rope_parameters"]}
    assert_same_logits(tmp_path, saved("gemma4-unified", tmp_path, rope_parameters=settings))


def test_gemma_loads_as_it_is_published(tmp_path):
    """Inside a multimodal model, with the older names of its settings, and keys that no layer needs."""
    weights = saved("gemma4-shared-keys-own-embeddings", tmp_path).state_dict()  # which skips without torch
    from safetensors.torch import save_file

    expected = build_document(open_checkpoint(tmp_path))
    del weights["lm_head.weight"]
    weights |= {n.replace("layers.0", "layers.4"): w for n, w in weights.items() if "0.self_attn.k" in n}
    stored = {name.replace("model.", "model.language_model.", 1): w.clone() for name, w in weights.items()}
    for tower in ("vision_tower", "audio_tower", "embed_vision", "embed_audio"):
        stored[f"model.{tower}.layers.0.weight"] = weights["model.norm.weight"].clone()
    save_file(stored, tmp_path / "model.safetensors")
    change_config(tmp_path, per_layer_config=..., global_head_dim=16, num_global_key_value_heads=None)
    text = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": text}))
    assert jaxir.load(tmp_path, ctx=len(IDS)).model.plan.document.json == expected


def test_layers_that_share_keys_take_no_cache(tmp_path):
    saved("gemma4-shared-keys-own-embeddings", tmp_path)
    pools = jaxir.load(tmp_path, ctx=len(IDS)).model.plan.pools.values()
    assert sorted((pool.key_dim, pool.layers) for pool in pools) == [(8, 2), (16, 2)]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma4-unified", {"num_kv_shared_layers": 1}, "shared needs an earlier application"),
        ("gemma4-unified", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4-unified", {"per_layer_config": {"0": {"head_dim": 16}}}, "per_layer_config"),
        ("gemma4-unified", {"layer_types": [LOCAL] * 3, "per_layer_config": {}}, "for each layer"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gpt-oss-mxfp4", {"quantization_config": {"quant_method": "awq"}}, "quantised safetensors"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(name, changes, message, tmp_path):
    saved(name, tmp_path)
    change_config(tmp_path, **changes)
    with pytest.raises(JaxirError, match=message):
        jaxir.load(tmp_path)
