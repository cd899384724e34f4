"""Every architecture against transformers and llama.cpp's converter."""

import shutil
from itertools import pairwise

import numpy as np
import pytest
import sentencepiece

import jaxir
from jaxir.convert.architectures import build_document
from jaxir.convert.gguf_writer import to_gguf
from jaxir.convert.sources import open_checkpoint
from jaxir.errors import JaxirError
from tests.support.data import hub_folder, reference
from tests.support.transformers_models import (
    IDS,
    llama_cpp_checkout,
    llama_cpp_convert,
    reference_logits,
    tiny_model,
)


def rope(kind="default", theta=100.0, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


def local_rope(local_theta, scaled):
    local = rope(theta=local_theta)["rope_parameters"]
    return {"rope_parameters": {"sliding_attention": local, "full_attention": scaled["rope_parameters"]}}


def long_rope(original):
    factors = {"short_factor": [1.0, 1.2, 1.5], "long_factor": [1.5, 3.0, 7.0]}
    return rope("longrope", partial_rotary_factor=0.75, **factors) | {ORIGINAL: original}


ORIGINAL = "original_max_position_embeddings"
YARN = {"factor": 4.0, ORIGINAL: 16}
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=0.5, high_freq_factor=2.0, **{ORIGINAL: 16})
UNGROUPED = {"num_key_value_heads": ...}
GPT2 = UNGROUPED | {"intermediate_size": ...}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
QWEN2_EXPERTS = EXPERTS | {"shared_expert_intermediate_size": 40}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 5}
GEMMA2 = GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.3}
MAMBA = GPT2 | {"num_attention_heads": ..., "state_size": 8, "time_step_rank": 3}
DEEPSEEK = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "routed_scaling_factor": 1.5,
}
DEEPSEEK_V3 = DEEPSEEK | {"q_lora_rank": 24, "n_group": 4, "topk_group": 2}
GLM = {"head_dim": 16} | rope(partial_rotary_factor=0.5)
GLM_MOE = GLM | {
    "num_hidden_layers": 3,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "routed_scaling_factor": 1.5,
    "n_group": 4,
    "topk_group": 2,
    "attention_bias": True,
    "use_qk_norm": True,
}
MINISTRAL_ROPE = {"factor": 8.0, ORIGINAL: 8, "llama_4_scaling_beta": 0.3, "mscale": 1.0}
MINISTRAL = {"head_dim": 16} | rope(
    "yarn", mscale_all_dim=0.7, beta_fast=0.5, beta_slow=0.1, **MINISTRAL_ROPE
)
QWEN3_VL = {"head_dim": 16} | rope(mrope_section=[4, 2, 2], mrope_interleaved=True)
SMOLLM3 = {"num_hidden_layers": 5} | rope()
OLMO3 = {"num_hidden_layers": 5, "sliding_window": 5} | local_rope(100.0, rope("yarn", **YARN))
LOCAL_LAST = {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]}

MODELS = {
    "llama": ("llama", {"num_attention_heads": 8, "head_dim": 8} | rope()),
    "llama3-tied": ("llama", LLAMA3 | {"tie_word_embeddings": True}),
    "llama-linear-biased": ("llama", rope("linear", factor=3.0) | {"attention_bias": True, "mlp_bias": True}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2-yarn": ("qwen2", rope("yarn", **YARN)),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen2moe": ("qwen2_moe", QWEN2_EXPERTS),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"head_dim": 16, "norm_topk_prob": True}),
    "phi3-long-factors": ("phi3", long_rope(8) | {"sliding_window": 5}),
    "gemma2": ("gemma2", GEMMA2),
    "gemma3-linear": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 7} | local_rope(10000.0, rope("linear", factor=8.0)),
    ),
    "gpt2": ("gpt2", GPT2),
    "gptneox-parallel": ("gpt_neox", UNGROUPED | rope(theta=10000.0, partial_rotary_factor=0.5)),
    "gptneox-sequential": ("gpt_neox", UNGROUPED | {"use_parallel_residual": False}),
    "mamba": ("mamba", MAMBA),
    "deepseek-v2-yarn": (
        "deepseek_v2",
        DEEPSEEK | {"q_lora_rank": None} | rope("yarn", mscale=0.707, mscale_all_dim=0.707, **YARN),
    ),
    "deepseek-v3": ("deepseek_v3", DEEPSEEK_V3),
    "glm4": ("glm4", GLM),
    "glm4moe": ("glm4_moe", GLM_MOE),
    "ministral3": ("ministral3", MINISTRAL),
    "qwen3vl": ("qwen3_vl", QWEN3_VL | {"tie_word_embeddings": True}),
    "qwen3vlmoe": ("qwen3_vl_moe", QWEN3_VL | EXPERTS),
    "smollm3": ("smollm3", SMOLLM3),
    "olmo2": ("olmo2", rope()),
    "olmo3": ("olmo3", OLMO3),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen3-tuned-yarn": (
        "qwen3",
        {"head_dim": 16}
        | rope("yarn", beta_fast=2.0, beta_slow=0.5, truncate=False, attention_factor=1.3, **YARN),
    ),
    "phi3": ("phi3", {"tie_word_embeddings": True}),
    "phi3-short-factors": ("phi3", long_rope(32)),
    "mamba-biased-untied": ("mamba", MAMBA | {"use_bias": True, "tie_word_embeddings": False}),
    "deepseek-v3-no-dense": ("deepseek_v3", DEEPSEEK_V3 | {"first_k_dense_replace": 0}),
    "deepseek-v3-all-dense": ("deepseek_v3", DEEPSEEK_V3 | {"first_k_dense_replace": 3}),
    "glm4-yarn-tied": (
        "glm4",
        GLM | rope("yarn", **YARN) | {"attention_bias": False, "tie_word_embeddings": True},
    ),
    "ministral3-multimodal": ("mistral3", MINISTRAL | {"text_type": "ministral3"}),
    "devstral2": (
        "ministral3",
        MINISTRAL | rope("yarn", mscale_all_dim=0.0, **MINISTRAL_ROPE | {"llama_4_scaling_beta": 0.0}),
    ),
    "mistral-small3": (
        "mistral3",
        {"text_type": "mistral", "head_dim": 16, "sliding_window": None, "tie_word_embeddings": False},
    ),
    "qwen3vlmoe-square-yarn": (
        "qwen3_vl_moe",
        QWEN3_VL | EXPERTS | {"moe_intermediate_size": 16} | rope("yarn", mrope_section=[4, 2, 2], **YARN),
    ),
    "qwen3vl-biased": ("qwen3_vl", QWEN3_VL | {"attention_bias": True}),
    "smollm3-own-pattern": ("smollm3", {"no_rope_layers": [0, 1]} | rope("yarn", **YARN)),
    "smollm3-biased": ("smollm3", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    "olmo2-linear-tied": ("olmo2", rope("linear", factor=2.0) | {"tie_word_embeddings": True}),
    "olmo3-own-pattern": ("olmo3", OLMO3 | LOCAL_LAST | local_rope(30.0, rope("linear", factor=2.0))),
    "glm4moe-none-shared": ("glm4_moe", GLM_MOE | {"n_shared_experts": 0}),
    "glm4moe-air": (
        "glm4_moe",
        GLM_MOE
        | rope(partial_rotary_factor=0.25)
        | {"use_qk_norm": False, "n_group": 1, "topk_group": 1, "norm_topk_prob": False}
        | {"first_k_dense_replace": 0, "n_shared_experts": 2, "num_mtp_layers": 0},
    ),
}
LOST_BY_LLAMA_CPP = {  # its converter drops a setting of each of these
    "mistral-window": ("mistral", {"sliding_window": 5}),
    "qwen2moe-renormalised": ("qwen2_moe", QWEN2_EXPERTS | {"norm_topk_prob": True}),
    "qwen3moe-raw": ("qwen3_moe", EXPERTS),
    "gemma2-own-scale": ("gemma2", GEMMA2 | {"query_pre_attn_scalar": 7} | rope()),
    "gemma3-yarn-own-pattern": (
        "gemma3_text",
        GEMMA
        | {"layer_types": ["full_attention", "sliding_attention"], "final_logit_softcapping": 3.0}
        | local_rope(50.0, rope("yarn", **YARN)),
    ),
    "gptneox-tied-linear": (
        "gpt_neox",
        UNGROUPED | {"tie_word_embeddings": True} | rope("linear", factor=2.0),
    ),
    "ministral3-window-own-magnitude": (
        "ministral3",
        MINISTRAL
        | {"sliding_window": 5}
        | rope("yarn", mscale_all_dim=1.0, **MINISTRAL_ROPE | {"mscale": 2.0}),
    ),
    "smollm3-window": ("smollm3", SMOLLM3 | {"use_sliding_window": True, "sliding_window": 5}),
    "deepseek-v3-plain-yarn": ("deepseek_v3", DEEPSEEK_V3 | rope("yarn", **YARN)),
}
COVERED = ("olmo2", "qwen3_vl", "ministral3")


def cases(models):
    """Only the first model of each type is among the quick tests, and not if a relative covers its type."""
    first = {kind: name for name, (kind, _) in reversed(models.items()) if kind not in COVERED}
    return [
        pytest.param(*model, id=name, marks=() if name in first.values() else pytest.mark.slow)
        for name, model in models.items()
    ]


def assert_same_logits(source, model):
    expected = reference_logits(model)
    llm = jaxir.load(source, precision="exact", cache_bytes=2**22)
    np.testing.assert_allclose(llm.logits(IDS), expected, atol=1e-4, rtol=0)

    # LongRoPE turns every row another way once the sequence passes its original context.
    original = getattr(model.config, ORIGINAL, len(IDS))
    first = original + 1 if original < len(IDS) else 1
    session = llm.session()
    steps = [session.forward(IDS[:first]), *(session.forward([token]) for token in IDS[first:])]
    np.testing.assert_allclose(np.concatenate(steps), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("model_type", "settings"), cases(MODELS | LOST_BY_LLAMA_CPP))
def test_safetensors_give_the_logits_of_transformers(model_type, settings, tmp_path):
    model = tiny_model(model_type, **settings)
    model.save_pretrained(tmp_path)
    assert_same_logits(tmp_path, model)


WITHOUT = {  # a feature of one of these models, and the settings that take it away
    ("glm4", "half a head turns"): rope(partial_rotary_factor=1.0),
    ("glm4moe", "half a head turns"): rope(partial_rotary_factor=1.0),
    ("glm4moe", "groups"): {"topk_group": 4},
    ("glm4moe", "renormalising"): {"norm_topk_prob": False},
    ("glm4moe", "the experts' scale"): {"routed_scaling_factor": 1.0},
    ("glm4moe", "head norms"): {"use_qk_norm": False},
    **{
        ("ministral3", name): {"rope_parameters": MINISTRAL["rope_parameters"] | {name: value}}
        for name, value in [("llama_4_scaling_beta", 0.0), ("mscale_all_dim", 1.0), ("beta_fast", 32.0)]
    },
    ("ministral3-window-own-magnitude", "window"): {"sliding_window": None},
    ("qwen3vl", "theta"): rope(theta=500000.0, mrope_section=[4, 2, 2]),
    ("qwen3vlmoe", "routing"): {"num_experts_per_tok": 6},
    ("smollm3", "a layer that does not turn"): {"no_rope_layer_interval": 6},
    ("smollm3-window", "window"): {"use_sliding_window": False},
    ("olmo3", "window"): {"sliding_window": 64},
    ("olmo3", "a global layer"): {"layer_types": ["sliding_attention"] * 5},
    ("olmo3", "scaling"): local_rope(100.0, rope()),
    ("olmo3-own-pattern", "local theta"): local_rope(100.0, rope("linear", factor=2.0)),
}


@pytest.mark.parametrize(("name", "feature"), WITHOUT)
def test_a_feature_binds_in_the_reference(name, feature):
    """So a graph that lacked it could not agree. Tensors need no such test: none may go unread."""
    model_type, settings = (MODELS | LOST_BY_LLAMA_CPP)[name]
    model, plainer = (
        tiny_model(model_type, **settings),
        tiny_model(model_type, **settings | WITHOUT[name, feature]),
    )
    plainer.load_state_dict(model.state_dict(), strict=False)
    assert np.abs(reference_logits(model) - reference_logits(plainer)).max() > 1e-2


def test_a_recurrent_model_gives_the_same_in_any_chunks(tmp_path):
    tiny_model("mamba", **MAMBA).save_pretrained(tmp_path)
    llm = jaxir.load(tmp_path, ctx=64)
    session = llm.session()
    chunks = [session.forward(IDS[start:end]) for start, end in pairwise([0, 4, 7, 8, 10])]
    np.testing.assert_array_equal(np.concatenate(chunks), llm.logits(IDS[:10]))


def test_a_window_survives_a_cut_and_ids_or_positions_out_of_range(tmp_path):
    tiny_model("mistral", sliding_window=4).save_pretrained(tmp_path)
    llm = jaxir.load(tmp_path, ctx=64)
    session = llm.session()
    session.forward(IDS * 2)
    session.truncate(10)
    for refused in ([3, 96], [-1], [3] * 55):
        with pytest.raises(JaxirError):
            session.forward(refused)
    np.testing.assert_array_equal(session.forward([7]), llm.logits([*IDS[:10], 7])[-1:])


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """The converter insists on a tokenizer that it knows: GPT-2's, or SentencePiece's, by family."""
    llama_cpp_checkout()
    folder = tmp_path_factory.mktemp("tokenizers")
    tokenizer = reference("transformers").AutoTokenizer.from_pretrained(hub_folder("gpt2"))
    tokenizer.add_tokens(["[gMASK]", "<|user|>", "<|observation|>"], special_tokens=True)  # GLM's
    tokenizer.save_pretrained(folder)
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a tiny model"]), model_writer=file, model_type="char", minloglevel=2
        )
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "settings"), cases(MODELS))
def test_llama_cpps_files_give_the_logits_of_transformers(model_type, settings, tokenizers, tmp_path):
    model = tiny_model(model_type, **settings, vocab_size=50264)
    folder = shutil.copytree(tokenizers, tmp_path / "model")
    model.save_pretrained(folder)
    assert_same_logits(llama_cpp_convert(folder, tmp_path / "model.gguf"), model)


@pytest.mark.parametrize(("model_type", "settings"), cases(MODELS | LOST_BY_LLAMA_CPP))
@pytest.mark.filterwarnings("ignore:llama.cpp will not run")
def test_a_converted_file_keeps_the_graph_and_weights_of_its_folder(model_type, settings, tmp_path):
    tiny_model(model_type, **settings).save_pretrained(tmp_path)
    written = open_checkpoint(to_gguf(tmp_path, tmp_path / "model.gguf", type="f32"))
    folder = open_checkpoint(tmp_path)
    assert build_document(written) == build_document(folder)
    for name, tensor in folder.tensors.items():
        np.testing.assert_array_equal(written.tensors[name].values(), tensor.values())
