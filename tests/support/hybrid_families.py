"""Tiny random models of Granite, Nemotron-H, LFM2 and Qwen3-Next."""

import jax
import numpy as np

import jaxir
from tests.support.transformers_models import tiny_model

M, A = "linear_attention", "full_attention"
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}

GRANITE = ROPE | {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
GRANITE_MOE = GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 24}
GRANITE_HYBRID = GRANITE_MOE | {
    "num_hidden_layers": 3,
    "layer_types": [M, A, M],
    "shared_intermediate_size": 40,
    "position_embedding_type": "nope",
    "mamba_n_heads": 4,
    "mamba_d_state": 12,
    "mamba_chunk_size": 8,
}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
ATTENTION_ONLY = {"layer_types": [A] * 3, "position_embedding_type": "rope"}

NEMOTRON = {
    "num_hidden_layers": ...,
    "hybrid_override_pattern": "M-M*-",
    "head_dim": 12,
    "mamba_num_heads": 6,
    "mamba_head_dim": 10,
    "n_groups": 2,
    "ssm_state_size": 8,
    "conv_kernel": 3,
    "chunk_size": 8,
    "layer_norm_epsilon": 0.01,
}
NEMOTRON_MOE = NEMOTRON | {
    "hybrid_override_pattern": "ME*EM",
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "moe_shared_expert_intermediate_size": 40,
    "routed_scaling_factor": 1.5,
}
LATENT = {"moe_latent_size": 20, "n_group": 4, "topk_group": 2}

LFM = ROPE | {"num_hidden_layers": 3, "layer_types": ["conv", A, "conv"], "norm_eps": 0.01}
LFM2 = LFM | {"block_multiple_of": 16, "block_ffn_dim_multiplier": 1.3}
LFM2_MOE = LFM | {
    "num_dense_layers": 1,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
}

QWEN3_NEXT = {
    "num_hidden_layers": 3,
    "layer_types": [M, A, M],
    "head_dim": 16,
    "rope_parameters": ROPE["rope_parameters"] | {"partial_rotary_factor": 0.5},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}

CONVERTED = {
    "granite-hybrid-moe": ("granitemoehybrid", GRANITE_HYBRID),
    "nemotron-latent-moe": ("nemotron_h", NEMOTRON_MOE | LATENT),
    "lfm2-moe": ("lfm2_moe", LFM2_MOE),
    "qwen3next": ("qwen3_next", QWEN3_NEXT),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite-moe": ("granitemoe", GRANITE_MOE | {"tie_word_embeddings": True}),
    "granite-moe-shared": ("granitemoeshared", GRANITE_MOE | {"shared_intermediate_size": 40}),
    "granite-hybrid-groups": (
        "granitemoehybrid",
        GRANITE_HYBRID | NO_EXPERTS | {"mamba_n_groups": 2, "attention_bias": True, "intermediate_size": 40},
    ),
    "granite-4-attention-only": ("granitemoehybrid", GRANITE_HYBRID | NO_EXPERTS | ATTENTION_ONLY),
    "nemotron": ("nemotron_h", NEMOTRON | {"mlp_bias": True}),
    "nemotron-raw-moe": ("nemotron_h", NEMOTRON_MOE | {"norm_topk_prob": False}),
    "lfm2": ("lfm2", LFM2),
}
"""Those of which llama.cpp's converter keeps every setting."""
MODELS = CONVERTED | {
    "granite-hybrid-rope": (
        "granitemoehybrid",
        GRANITE_HYBRID | {"position_embedding_type": "rope", "mamba_conv_bias": False, "mamba_d_conv": 2},
    ),
    "granite-wide-mamba-only": (
        "granitemoehybrid",
        GRANITE_HYBRID | {"layer_types": [M] * 3, "mamba_expand": 3},
    ),
    "granite-hybrid-biased": (
        "granitemoehybrid",
        GRANITE_HYBRID | {"layer_types": [A, M, M], "mamba_proj_bias": True},
    ),
    "granite-4-moe-without-positions": ("granitemoehybrid", GRANITE_HYBRID | {"layer_types": [A] * 3}),
    "nemotron-mixed-biased": (
        "nemotron_h",
        NEMOTRON_MOE | LATENT | {"hybrid_override_pattern": "*M-E", "mlp_bias": True, "use_bias": True},
    ),
    "lfm2-biased-untied": (
        "lfm2",
        LFM2 | {"conv_bias": True, "conv_L_cache": 4, "tie_word_embeddings": False, "rope_parameters": YARN},
    ),
    "lfm2-moe-unbiased": ("lfm2_moe", LFM2_MOE | {"use_expert_bias": False, "num_dense_layers": 0}),
    "lfm2-moe-raw-scaled": ("lfm2_moe", LFM2_MOE | {"norm_topk_prob": False, "routed_scaling_factor": 1.5}),
    "qwen3next-raw-biased": ("qwen3_next", QWEN3_NEXT | {"norm_topk_prob": False, "attention_bias": True}),
    "qwen3next-dense-layers": ("qwen3_next", QWEN3_NEXT | {"decoder_sparse_step": 2}),
    "qwen3next-wide-values": ("qwen3_next", QWEN3_NEXT | {"linear_value_head_dim": 12}),
}


def tiny(name, **changes):
    """With slow decay, so that the first token still matters to the last."""
    model_type, settings = MODELS[name]
    model = tiny_model(model_type, **settings | changes)
    for tensor, weight in model.state_dict().items():
        if tensor.endswith("A_log"):
            weight -= 4
        elif model_type == "qwen3_next" and tensor.endswith("norm.weight") and "linear_attn" not in tensor:
            weight -= 1
    return model


def saved(name, folder, **changes):
    (model := tiny(name, **changes)).save_pretrained(folder)
    return model


def lowered_step(model):
    """The program for one token, as text."""
    return jax.jit(jaxir.forward).lower(model, jaxir.init_state(model, 1, 32), np.int32([[0]])).as_text()
