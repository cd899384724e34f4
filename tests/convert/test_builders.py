"""The graphs that metadata builds: the specification's documents, what goes beyond them, and refusals."""

import json
from pathlib import Path

import numpy as np
import pytest

from jaxir import ir
from jaxir.convert.architectures import build_document
from jaxir.convert.checkpoint import Checkpoint, Tensor
from jaxir.convert.documents import DOCUMENT_KEY
from jaxir.errors import JaxirError
from jaxir.ir.container import APPENDIX_D
from tests.support.data import shared


def checkpoint(architecture, keys, tensors="", vocab=8):
    """Metadata, and tensors of which only the names matter."""
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    metadata |= {"general.architecture": architecture, "tokenizer.ggml.tokens": [""] * vocab}
    return Checkpoint(Path("model.gguf"), metadata, dict.fromkeys(tensors.split(), Tensor.of(np.zeros(1))))


def sizes(layers, width, heads, kv_heads, ctx, eps):
    return {
        "block_count": layers,
        "embedding_length": width,
        "context_length": ctx,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_epsilon": np.float32(eps),
        "attention.layer_norm_rms_epsilon": np.float32(eps),
    }


def check_rule_38(file, document):
    keys = {DOCUMENT_KEY: json.dumps(document), f"{DOCUMENT_KEY}_version": np.uint32(document["ir_version"])}
    ir.check_embedded({**file.metadata, **keys}, file.shapes, lambda: build_document(file, strict=True))


PUBLISHED = {
    "gemma3_270m": checkpoint(
        "gemma3",
        sizes(18, 640, 4, 1, 32768, 1e-6)
        | {"attention.key_length": 256, "attention.sliding_window": 512, "rope.freq_base": 1e6},
        vocab=262144,
    ),
    "phi3_longrope": checkpoint(
        "phi3",
        sizes(3, 64, 4, 2, 128, 1e-5)
        | {
            "feed_forward_length": 128,
            "rope.dimension_count": 8,
            "rope.scaling.original_context_length": 32,
            "rope.scaling.attn_factor": np.float32(1.4**0.5),
        },
        "blk.0.attn_qkv.weight rope_factors_short.weight rope_factors_long.weight output.weight",
        vocab=512,
    ),
    "deepseek_v3_4layers": checkpoint(
        "deepseek2",
        sizes(4, 7168, 128, 1, 163840, 1e-6)
        | {
            "attention.key_length": 576,
            "attention.key_length_mla": 192,
            "attention.value_length_mla": 128,
            "attention.kv_lora_rank": 512,
            "rope.dimension_count": 64,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 40.0,
            "rope.scaling.original_context_length": 4096,
            "rope.scaling.yarn_log_multiplier": np.float32(0.1),
            "leading_dense_block_count": 3,
            "expert_count": 256,
            "expert_used_count": 8,
            "expert_gating_func": 2,
            "expert_weights_norm": True,
            "expert_weights_scale": 2.5,
        },
        "blk.0.attn_k_b.weight blk.0.attn_q_a.weight blk.3.exp_probs_b.bias blk.3.ffn_gate_shexp.weight "
        "output.weight",
        vocab=129280,
    ),
    "gpt2_tiny": checkpoint("gpt2", sizes(2, 128, 2, 2, 128, 1e-5), "output.weight", vocab=8192),
    "pk_llama": checkpoint("llama", sizes(2, 16, 2, 2, 16, 1e-5), "output.weight", vocab=15),
    "moe_tiny": checkpoint(
        "llama",
        sizes(2, 128, 2, 2, 128, 1e-5) | {"expert_count": 4, "expert_used_count": 2},
        "blk.0.ffn_gate_inp.weight output.weight",
        vocab=8192,
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_documents_are_the_graphs_of_their_metadata(name):
    document = json.loads(shared(f"ir/documents/{name}.ir.json").read_text())
    check_rule_38(PUBLISHED[name], document)

    document["block"]["nodes"][0]["eps"] *= 2
    with pytest.raises(JaxirError, match="not that architecture's graph"):
        check_rule_38(PUBLISHED[name], document)


SMALL = sizes(6, 32, 4, 2, 64, 1e-5) | {
    "feed_forward_length": 48,
    "attention.sliding_window": 5,
    "attention.key_length_mla": 12,
    "attention.value_length_mla": 8,
    "attention.kv_lora_rank": 16,
    "rope.freq_base": 100.0,
    "rope.dimension_count": 8,
    "expert_count": 4,
    "expert_used_count": 2,
    "wkv.head_size": 8,
    "ssm.group_count": 2,
    **{f"ssm.{key}": 4 for key in ("conv_kernel", "inner_size", "state_size", "time_step_rank")},
}
NEEDED = "blk.0.attn_k_b.weight blk.0.ssm_dt.weight blk.0.ssm_d "
SCALED = {"rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 16}
LINEAR, YARNED = (SCALED | {"rope.scaling.type": kind} for kind in ("linear", "yarn"))


def small(architecture, keys=None, tensors=""):
    return checkpoint(architecture, SMALL | (keys or {}), NEEDED + tensors)


def nodes_of(file, op):
    document = build_document(file)
    return [node for part in ("block", "head") for node in document[part]["nodes"] if node["op"] == op]


@pytest.mark.parametrize("architecture", APPENDIX_D)
def test_a_plain_file_runs_by_the_graph_of_the_specification(architecture):
    file = small(architecture)
    assert ir.parse_document(build_document(file)) == ir.parse_document(build_document(file, strict=True))


def test_mistral_is_llama_without_experts():
    mistral = build_document(small("mistral", tensors="blk.0.ffn_gate_inp.weight"))
    assert mistral == build_document(small("llama")) | {"family_hint": "mistral"}


@pytest.mark.parametrize(
    ("architecture", "layers", "size"), [("gemma2", 46, 7.5), ("gemma3", 62, 7.5), ("gemma3", 46, 16)]
)
def test_only_the_largest_gemmas_scale_attention_by_their_width(architecture, layers, size):
    file = small(architecture, {"block_count": layers, "embedding_length": 30, "attention.key_length": 16})
    assert nodes_of(file, "attention")[0]["scale"] == pytest.approx(size**-0.5)


@pytest.mark.parametrize(("cap", "text"), [(0, "30.0"), (np.float32(3.3), "3.3")])
def test_the_logit_cap_is_spelt_as_the_specification_says(cap, text):
    [capping] = nodes_of(small("gemma2", {"final_logit_softcapping": cap}), "expr")
    assert capping["expr"] == f"tanh(x / {text}) * {text}"


@pytest.mark.parametrize(
    ("keys", "scoring"),
    [
        ({"block_count": 47, "vocab_size": 154880}, "sigmoid"),
        ({"block_count": 48, "nextn_predict_layers": 1, "vocab_size": 154880}, "sigmoid"),
        ({"block_count": 47, "vocab_size": 154880, "expert_gating_func": 1}, None),
        ({"block_count": 47, "vocab_size": 102400}, None),
    ],
)
def test_glm_4_7_flash_routes_by_a_sigmoid_though_its_file_is_silent(keys, scoring):
    assert nodes_of(small("deepseek2", keys), "moe_ffn")[0].get("scoring") == scoring


@pytest.mark.parametrize(
    ("keys", "magnitude"),
    [
        ({}, 1.1386),
        ({"yarn_attn_factor": 0.878}, 1),
        ({"yarn_attn_factor": 0.7426, "factor": 32.0}, 1),
        ({"yarn_attn_factor": 1.3}, 1.3),
        ({"yarn_attn_factor": 0.878, "yarn_truncate": True}, 0.878),
    ],
)
def test_yarns_magnitude(keys, magnitude):
    file = small("qwen3", YARNED | {f"rope.scaling.{key}": value for key, value in keys.items()})
    assert nodes_of(file, "rope")[0].get("attn_factor", 1) == pytest.approx(magnitude, abs=1e-3)


def test_any_mixture_may_have_groups():
    file = small("qwen3moe", {"expert_group_count": 2, "expert_group_used_count": 1})
    assert nodes_of(file, "moe_ffn")[0]["groups"] == {"n": 2, "top": 1}


def test_gemma_3_without_a_window_has_only_global_layers():
    [rotation] = nodes_of(small("gemma3", {"attention.sliding_window": 0}), "rope")
    assert rotation["theta"] == {"per_layer": [100] * 6}


@pytest.mark.parametrize("architecture", ["llama", "deepseek2", "qwen35"])
def test_layers_that_draft_tokens_do_not_run(architecture):
    longer = small(architecture, {"block_count": 7, "nextn_predict_layers": 1})
    assert build_document(longer) == build_document(small(architecture))


def test_a_count_may_be_repeated_for_every_layer():
    repeated = small("llama", {"attention.head_count_kv": np.full(6, 2, np.uint32)})
    assert build_document(repeated) == build_document(small("llama"))


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors"),
    [
        ("llama", {}, "rope_freqs.weight"),
        ("qwen2", YARNED, ""),
        ("gptneox", LINEAR, ""),
        ("phi3", LINEAR, ""),
        ("gemma2", LINEAR, ""),
        ("gemma3", YARNED, ""),
        ("deepseek2", LINEAR, ""),
    ],
)
def test_scaling_without_a_specified_graph_runs_but_cannot_be_embedded(architecture, keys, tensors):
    file = small(architecture, keys, tensors)
    assert nodes_of(file, "rope") != nodes_of(small(architecture), "rope")
    with pytest.raises(JaxirError, match="builds no graph"):
        check_rule_38(file, build_document(file))


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors"),
    [
        ("llama", {}, "blk.0.attn_output.bias"),
        ("llama", {"rope.scaling.factor": 2.0}, ""),
        ("llama", {"rope.scale_linear": 2.0}, ""),
        ("qwen2moe", {"expert_weights_norm": True}, ""),
        ("gemma2", {"attention.scale": 0.1}, ""),
        ("gemma3", {"final_logit_softcapping": 30.0}, ""),
        ("gemma3", {"attention.sliding_window_pattern": 3}, ""),
        ("gemma3", {"rope.freq_base_swa": 50.0}, ""),
    ],
)
def test_what_the_specification_overlooks_is_honoured_except_by_rule_38(architecture, keys, tensors):
    file, plain = small(architecture, keys, tensors), build_document(small(architecture))
    assert build_document(file) != plain
    check_rule_38(file, plain)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (small("t5"), "'t5' is not supported.*docs/ir.md"),
        (checkpoint("llama", {}), "lacks the key llama"),
        (small("llama", {"attention.head_count": 0}), "head_count .* must be from 1"),
        (small("llama", {"attention.head_count_kv": np.arange(6)}), "must be one integer"),
        (small("llama", {"block_count": 2**31}), "block_count .* must be from 1"),
        (small("llama", {"rope.freq_base": "high"}), "must be a finite number"),
        (small("llama", {"rope.scaling.type": "dynamic"}), "'dynamic' is not supported"),
        (small("llama", YARNED, "rope_freqs.weight"), "both YaRN and rope_freqs"),
        (small("qwen2", YARNED | {"rope.scaling.factor": 0.0}), "factor .* must be above 0"),
        (small("qwen2", YARNED | {"rope.freq_base": 1.0}), "freq_base .* must be above 1"),
        (small("qwen2", YARNED | {"rope.dimension_count": 2**31}), "dimension_count .* must be from 1"),
        (small("qwen3", YARNED | {"rope.scaling.yarn_attn_factor": 0.5}), "yarn_attn_factor of 0.5"),
        (small("gemma2", {"rope.freq_base_swa": 50.0}), "freq_base_swa"),
        (small("gpt-oss", {"rope.freq_base_swa": 50.0}), "freq_base_swa"),
        (small("gpt-oss", {"expert_group_count": 2}), "expert_group_count"),
        (small("qwen35", {"rope.section_order": "zyxt"}), "section_order"),
        (small("qwen3", {"attention.causal": False}), "bidirectional"),
        (small("gemma2", {"embedding_length": -1}), "embedding_length .* must be from 1"),
        (small("gemma3", {"attention.sliding_window_pattern": np.ones(2)}), "a flag for each layer"),
        (small("phi3", tensors="rope_factors_long.weight"), "only one of"),
        (small("phi3", tensors="blk.0.ffn_gate_inp.weight"), "mixture of experts"),
        (small("qwen2moe", tensors="blk.0.ffn_gate_up_exps.weight"), "in one tensor"),
        (small("mamba", {"ssm.dt_b_c_rms": True}), "Falcon-Mamba"),
        (small("deepseek2", {"expert_gating_func": 3}), "expert_gating_func 3"),
        (small("deepseek2", {"attention.temperature_scale": 0.1}), "temperature_scale"),
        (small("llama", {"attention.rope_pattern": np.ones(6, bool)}), "rope_pattern"),
        (small("smollm3", {"attention.rope_pattern": np.ones(5, bool)}), "a flag for each layer"),
        (small("glm4", {"rope.dimension_sections": "all"}), "an array of integers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_metadata_that_cannot_be_honoured_is_refused(file, message):
    with pytest.raises(JaxirError, match=message):
        build_document(file)
