"""Families plan at the sizes that they are published in, and read every tensor. No weight is in memory."""

import math
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Storage

from jaxir.convert import hf_reader
from jaxir.convert.checkpoint import Tensor
from jaxir.convert.documents import in_current_layout, plan_for
from tests.convert.test_architectures import ORIGINAL, local_rope, rope
from tests.support.data import reference
from tests.support.transformers_models import build_model


def sizes(layers, width, inner, heads, kv_heads, vocab, **more):
    return more | {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
    }


MINISTRAL = {"text_type": "ministral3", "head_dim": 128}
QWEN_EXPERTS = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
GLM_AIR = {"head_dim": 128, "attention_bias": True}
GLM = GLM_AIR | {
    "n_routed_experts": 160,
    "moe_intermediate_size": 1536,
    "first_k_dense_replace": 3,
    "routed_scaling_factor": 2.5,
    "use_qk_norm": True,
}
OLMO3 = {"max_position_embeddings": 65536} | local_rope(
    5e5, rope("yarn", 5e5, factor=8.0, **{ORIGINAL: 8192})
)
TIED, UNTIED = ({"tie_word_embeddings": flag} for flag in (True, False))
GRANITE_4 = TIED | {
    "layer_types": ["attention" if layer % 10 == 5 else "mamba" for layer in range(40)],
    "mamba_d_state": 128,
}
GRANITE_MICRO = GRANITE_4 | {"num_local_experts": 0, "shared_intermediate_size": 8192, "mamba_n_heads": 64}
GRANITE_SMALL = GRANITE_4 | {
    "num_local_experts": 72,
    "num_experts_per_tok": 10,
    "shared_intermediate_size": 1536,
}
NEMOTRON_9B = {
    "hybrid_override_pattern": "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-",
    "mamba_head_dim": 80,
}
NEMOTRON_30B = {
    "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4,
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}
NEMOTRON_120B = {
    "hybrid_override_pattern": "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*E" + "ME" * 4,
    "n_routed_experts": 512,
    "num_experts_per_tok": 22,
    "moe_latent_size": 1024,
    "moe_intermediate_size": 2688,
    "moe_shared_expert_intermediate_size": 5376,
}
LFM2_8B = {"layer_types": ["full_attention" if i in (2, 6, 10, 14, 18, 21) else "conv" for i in range(24)]}
PUBLISHED = {  # the model's type, its settings, and its text model's weights in billions
    "Ministral-3-3B": ("mistral3", sizes(26, 3072, 9216, 32, 8, 131072, **MINISTRAL | TIED), 3.4),
    "Ministral-3-14B": ("mistral3", sizes(40, 5120, 16384, 32, 8, 131072, **MINISTRAL | UNTIED), 13.5),
    "Devstral-2-123B": ("ministral3", sizes(88, 12288, 28672, 96, 8, 131072), 123),
    "Qwen3-VL-8B": ("qwen3_vl", sizes(36, 4096, 12288, 32, 8, 151936), 8.2),
    "Qwen3-VL-235B-A22B": (
        "qwen3_vl_moe",
        sizes(94, 4096, 12288, 64, 4, 151936, moe_intermediate_size=1536, **QWEN_EXPERTS),
        235,
    ),
    "GLM-4-32B": ("glm4", sizes(61, 6144, 23040, 48, 2, 151552, attention_bias=False), 32.6),
    "GLM-4.5-Air": ("glm4_moe", sizes(46, 4096, 10944, 96, 8, 151552, **GLM_AIR), 106),
    "GLM-4.5": ("glm4_moe", sizes(92, 5120, 12288, 96, 8, 151552, **GLM), 355),
    "SmolLM3-3B": ("smollm3", sizes(36, 2048, 11008, 16, 4, 128256), 3.1),
    "OLMo-2-13B": ("olmo2", sizes(40, 5120, 13824, 40, 40, 100352), 13.7),
    "Olmo-3-32B": ("olmo3", sizes(64, 5120, 27648, 40, 8, 100278, **OLMO3), 32.2),
    "Qwen3-Next-80B-A3B": ("qwen3_next", {}, 80),
    "Granite-3.3-8B": ("granite", sizes(40, 4096, 12800, 32, 8, 49159, **TIED), 8.2),
    "Granite-3.1-3B-A800M": (
        "granitemoe",
        sizes(32, 1536, 512, 24, 8, 49155, num_local_experts=40, num_experts_per_tok=8, **TIED),
        3.3,
    ),
    "Granite-4.0-H-Micro": ("granitemoehybrid", sizes(40, 2048, 8192, 32, 8, 100352, **GRANITE_MICRO), 3.2),
    "Granite-4.0-H-Small": ("granitemoehybrid", sizes(40, 4096, 768, 32, 8, 100352, **GRANITE_SMALL), 32),
    "Nemotron-Nano-9B-v2": ("nemotron_h", sizes(56, 4480, 15680, 40, 8, 131072, **NEMOTRON_9B), 8.9),
    "Nemotron-3-Nano-30B": ("nemotron_h", sizes(52, 2688, 1856, 32, 2, 131072, **NEMOTRON_30B), 31.6),
    "Nemotron-3-Super-120B": ("nemotron_h", sizes(88, 4096, 2688, 32, 2, 131072, **NEMOTRON_120B), 120),
    "LFM2-1.2B": ("lfm2", sizes(16, 2048, 12288, 32, 8, 65536, full_attn_idxs=[2, 5, 8, 10, 12, 14]), 1.17),
    "LFM2-8B-A1B": ("lfm2_moe", sizes(24, 2048, 7168, 32, 8, 65536, **LFM2_8B), 8.3),
}


def weightless(model_type, settings, folder, monkeypatch):
    """The folder of a model, with the names and shapes of transformers' own."""
    with reference("torch").device("meta"):
        model = build_model(model_type, settings)
    model.config.save_pretrained(folder)
    (folder / hf_reader.WEIGHTS).touch()
    weights = {name: w for name, w in model.state_dict().items() if name not in model.all_tied_weights_keys}
    tensors = {name: Tensor(tuple(weight.shape), Storage.BF16, None) for name, weight in weights.items()}
    monkeypatch.setattr(
        hf_reader, "read_safetensors", lambda _, wanted: {n: t for n, t in tensors.items() if wanted(n)}
    )
    return hf_reader.read_folder(folder)


def billions_planned(checkpoint):
    plan_for(checkpoint)  # which refuses a tensor that is not read
    return sum(map(math.prod, checkpoint.shapes.values())) / 1e9


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "settings", "billions"), PUBLISHED.values(), ids=PUBLISHED)
def test_a_family_plans(model_type, settings, billions, tmp_path, monkeypatch):
    checkpoint = weightless(model_type, settings, tmp_path, monkeypatch)
    assert billions_planned(checkpoint) == pytest.approx(billions, rel=0.02)


@pytest.mark.slow
def test_deepseek_v3_plans_in_its_older_layout(tmp_path, monkeypatch):
    current = weightless("deepseek_v3", {}, tmp_path, monkeypatch)
    tensors = {n: t for n, t in current.tensors.items() if not n.endswith(("k_b.weight", "v_b.weight"))}
    tensors |= {f"blk.{i}.attn_kv_b.weight": Tensor((32768, 512), Storage.Q4_K, None) for i in range(61)}
    metadata = {key: value for key, value in current.metadata.items() if not key.endswith("_mla")}
    for key, size in {"key_length": 192, "value_length": 128, "head_count_kv": 128}.items():
        metadata[f"deepseek2.attention.{key}"] = np.uint32(size)
    older = replace(current, metadata=metadata, tensors=tensors)
    assert billions_planned(in_current_layout(older)) == pytest.approx(671, rel=0.01)
