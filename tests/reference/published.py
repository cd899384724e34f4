"""The documents that other exporters wrote, with the two full-size models scaled down."""

import json

from tests.support.data import shared

NAMES = (
    "deepseek_v3_4layers",
    "gemma3_270m",
    "gpt2_tiny",
    "moe_tiny",
    "phi3_longrope",
    "pk_flex_expr",
    "pk_flex_shaw_weight_index",
    "pk_kimi_linear_attention",
    "pk_kimi_recurrence",
    "pk_llama",
    "pk_llama_attnres_rec_untagged",
    "pk_mamba_recurrence",
    "pk_mamba_ssm_scan",
    "pk_mor_window",
    "pk_srd_recurrence",
    "pk_state",
    "swa_tiny",
    "tp_mamba1_recurrence",
)

# For each key, wherever it occurs, the numbers to replace.
SMALLER = {
    "deepseek_v3_4layers": {
        "vocab": {129280: 96},
        "d": {7168: 32},
        "ctx": {163840: 128},
        "max_len": {163840: 128},
        "heads": {128: 4},
        "groups": {128: 4},
        "head_dim": {576: 24, 64: 8},
        "sizes": {512: 16, 128: 12, 64: 8},
        "kv_rank": {512: 16},
        "qk_nope": {128: 12},
        "qk_rope": {64: 8},
        "n_rot": {64: 8},
        "v_head_dim": {128: 12},
        "scale": {0.13523377: 0.25},
        "n_experts": {256: 16},
        "top_k": {8: 4},
    },
    "gemma3_270m": {
        "vocab": {262144: 96},
        "d": {640: 32},
        "ctx": {32768: 128},
        "max_len": {32768: 128},
        "head_dim": {256: 8},
        "n_rot": {256: 8},
        "group": {256: 8},
        "window": {512: 12},
        "scale": {25.298222: 5.656854, 0.0625: 0.35355338},
    },
}


def published(name):
    document = json.loads(shared(f"ir/documents/{name}.ir.json").read_text())
    if name not in SMALLER:
        return document
    document = _replaced(document, SMALLER[name])
    for node in document["block"]["nodes"]:
        if factors := node.get("freq_factors"):
            node["freq_factors"] = factors[:: 2 * len(factors) // node["n_rot"]]
    return document


def _replaced(value, numbers, key=None):
    if isinstance(value, dict):
        return {k: _replaced(member, numbers, key if k == "per_layer" else k) for k, member in value.items()}
    if isinstance(value, list):
        return [_replaced(entry, numbers, key) for entry in value]
    return numbers.get(key, {}).get(value, value)
