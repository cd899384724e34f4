"""RWKV-7 and Qwen3.5 against their references, from safetensors and from llama.cpp's converter."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxir
from jaxir.convert.architectures import build_document
from jaxir.convert.gguf_writer import to_gguf
from jaxir.convert.sources import open_checkpoint
from jaxir.errors import JaxirError
from jaxir.ir import parse_recurrence
from jaxir.trace.delta_rule import as_delta_rule
from tests.support.data import hub_folder, reference
from tests.support.rwkv_models import as_fla, rwkv_logits, save_rwkv, tiny_weights
from tests.support.transformers_models import (
    IDS,
    llama_cpp_checkout,
    llama_cpp_convert,
    reference_logits,
    tiny_model,
)
from tests.support.trees import check_tree

pytestmark = pytest.mark.filterwarnings("error::jaxir.errors.JaxirWarning")  # no tensor may go unread

ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
DENSE = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 16,
    "rope_parameters": ROPE,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
MIXTURE = DENSE | {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "intermediate_size": ...,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
QWENS = {"qwen3_5": DENSE, "qwen3_5_moe": MIXTURE}


def tiny_qwen(kind, **settings):
    """With slow decay, so that the first token still matters to the last."""
    model = tiny_model(f"{kind}_text", **QWENS[kind] | settings)
    for name, weight in model.state_dict().items():
        if name.endswith("A_log"):
            weight -= 4
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            weight -= 1
    return model


def save_as_published(model, kind, folder):
    """The text model inside a multimodal one, with a layer for drafting tokens."""
    from safetensors.torch import save_file

    weights = model.state_dict()
    stored = {name.replace("model.", "model.language_model."): w for name, w in weights.items()}
    stored |= {
        name.replace("model.layers.3", "mtp.layers.0"): w for name, w in weights.items() if ".3." in name
    }
    vector = weights["model.norm.weight"]
    for name in (
        "mtp.norm",
        "mtp.pre_fc_norm_hidden",
        "mtp.pre_fc_norm_embedding",
        "model.visual.merger.norm",
    ):
        stored[f"{name}.weight"] = vector
    stored["mtp.fc.weight"] = vector.repeat(len(vector), 2)
    folder.mkdir(exist_ok=True)
    save_file({name: w.clone() for name, w in stored.items()}, folder / "model.safetensors")
    config = {
        "model_type": kind,
        "architectures": [type(model).__name__.replace("CausalLM", "ConditionalGeneration")],
        "text_config": model.config.to_dict() | {"mtp_num_hidden_layers": 1},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def load(source):
    return jaxir.load(source, precision="exact", ctx=64)


def assert_logits(llm, expected):
    """In prefill, token by token, in uneven chunks, and after a cut."""
    np.testing.assert_allclose(whole := llm.logits(IDS), expected, atol=1e-4, rtol=0)
    for cuts in (range(1, len(IDS)), [4, 7, 8, 10]):
        session = llm.session()
        steps = [session.forward(chunk.tolist()) for chunk in np.split(np.array(IDS), cuts)]
        np.testing.assert_array_equal(np.concatenate(steps), whole)
    session.truncate(10)
    np.testing.assert_array_equal(session.forward(IDS[10:]), whole[10:])


def assert_same_model(ours, theirs):
    ours, theirs = open_checkpoint(ours), open_checkpoint(theirs)
    assert build_document(ours) == build_document(theirs)
    assert ours.shapes == theirs.shapes
    for name, tensor in theirs.tensors.items():
        np.testing.assert_array_equal(ours.tensors[name].values(), tensor.values())


@pytest.fixture(scope="module")
def rwkv_folder(tmp_path_factory):
    return save_rwkv(tmp_path_factory.mktemp("rwkv"), as_fla(tiny_weights()))


def test_rwkv_gives_the_logits_of_its_authors_package(rwkv_folder):
    assert_logits(load(rwkv_folder), rwkv_logits(tiny_weights(), IDS))


def test_every_layout_of_rwkv_is_one_model(rwkv_folder, tmp_path):
    assert_same_model(save_rwkv(tmp_path / "authors", tiny_weights()), rwkv_folder)
    assert_same_model(save_rwkv(tmp_path / "fused", as_fla(tiny_weights(), fused=True)), rwkv_folder)
    assert_same_model(to_gguf(rwkv_folder, tmp_path / "model.gguf", type="f32"), rwkv_folder)


def test_rwkv_with_a_blend_missing_is_refused(tmp_path):
    weights = tiny_weights()
    del weights["blocks.1.att.x_a"]
    with pytest.raises(JaxirError, match=r"x_r to x_g of 'blk\.1"):
        load(save_rwkv(tmp_path, weights))


@pytest.mark.slow
def test_rwkv_from_llama_cpps_converter(tmp_path):
    weights = tiny_weights(vocab=65536)
    folder = save_rwkv(tmp_path / "model", as_fla(weights))
    shutil.copy(Path(reference("rwkv").__file__).with_name("rwkv_vocab_v20230424.txt"), folder)
    written = llama_cpp_convert(folder, tmp_path / "model.gguf")
    assert_logits(load(written), rwkv_logits(weights, IDS))
    assert_same_model(folder, written)


@pytest.mark.parametrize("kind", QWENS)
def test_qwen_gives_the_logits_of_transformers(kind, tmp_path):
    model = tiny_qwen(kind)
    model.save_pretrained(text := tmp_path / "text")
    for folder in text, save_as_published(model, kind, tmp_path / "multimodal"):
        assert_logits(load(folder), reference_logits(model))
    assert_same_model(to_gguf(text, tmp_path / "model.gguf", type="f32"), text)


@pytest.mark.slow
@pytest.mark.parametrize("kind", QWENS)
def test_qwen_from_llama_cpps_converter(kind, tmp_path):
    llama_cpp_checkout()
    model = tiny_qwen(kind, vocab_size=50264)
    reference("transformers").AutoTokenizer.from_pretrained(hub_folder("gpt2")).save_pretrained(tmp_path)
    # Under an unknown model type, transformers leaves GPT-2's tokenizer as it is, and the converter knows it.
    edit_config(save_as_published(model, kind, tmp_path), model_type="unknown")
    written = llama_cpp_convert(tmp_path, tmp_path / "model.gguf")
    assert_logits(load(written), reference_logits(model))


def test_both_matrix_states_run_as_the_delta_rule(rwkv_folder, tmp_path):
    tiny_qwen("qwen3_5").save_pretrained(tmp_path)
    for folder, slot in (rwkv_folder, "wkv"), (tmp_path, "delta"):
        [node] = [n for n in load(folder).model.plan.document.block if n.attributes.get("state") == slot]
        assert as_delta_rule(parse_recurrence(node))


@pytest.mark.slow
def test_a_hybrid_gives_a_tree_the_bits_of_plain_decoding(tmp_path):
    tiny_qwen("qwen3_5").save_pretrained(tmp_path)
    check_tree(load(tmp_path).model)


@pytest.mark.slow
def test_plain_xla_gives_the_same_logits(rwkv_folder, tmp_path):
    (qwen := tiny_qwen("qwen3_5")).save_pretrained(tmp_path)
    for folder, expected in (
        (rwkv_folder, rwkv_logits(tiny_weights(), IDS)),
        (tmp_path, reference_logits(qwen)),
    ):
        llm = jaxir.load(folder, backend="xla", precision="exact", ctx=64)
        np.testing.assert_allclose(llm.logits(IDS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"linear_num_value_heads": 5}, "does not fit"),
        ({"layer_types": ["linear_attention"]}, "a flag for each layer"),
        ({"linear_key_head_dim": 2**30, "linear_num_key_heads": 2**30}, "does not fit"),
        ({"attn_output_gate": False}, "attn_output_gate"),
    ],
)
def test_a_qwen_that_cannot_be_honoured_is_refused(settings, message, tmp_path):
    tiny_qwen("qwen3_5").save_pretrained(tmp_path)
    edit_config(tmp_path, **settings)
    with pytest.raises(JaxirError, match=message):
        load(tmp_path)
