"""How a matrix of a GGUF file is called, and ordered, in transformers."""

import re
from pathlib import Path

import numpy as np

from jaxir.convert.adapters.terms import EMBEDDING, HEAD, Base, Term
from jaxir.convert.architectures import ARCHITECTURES, rwkv7_source
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.hf_reader import gguf_name, name_map
from jaxir.errors import JaxirError

PREFIX = "base_model.model."
IN_BLOCK = re.compile(r"blk\.([0-9]+)\.(\w+)\.weight")
_PARTS = ("gate", "up", "down")
_USUAL = {
    EMBEDDING: "model.embed_tokens",
    HEAD: "lm_head",
    "blk": "model.layers",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in _PARTS},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _PARTS},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_inp": "mlp.gate.weight",
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
}
_QWEN35 = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_out": "linear_attn.out_proj",
}
_SHARED_EXPERTS = {f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in _PARTS}
_MODULES = {
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "glm4": {"ffn_up": "mlp.gate_up_proj"},
    "glm4moe": _SHARED_EXPERTS,
    "gpt-oss": {"ffn_gate_inp": "mlp.router.weight"},
    "gemma4": {
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_up_exps": "experts.gate_up_proj",
        "ffn_down_exps": "experts.down_proj",
        "per_layer_model_proj.weight": "model.per_layer_model_projection",
    },
    "deepseek2": {
        **{f"attn_{each}": f"self_attn.{each}_proj" for each in ("q_a", "q_b", "kv_b")},
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        **_SHARED_EXPERTS,
    },
    "gpt2": {
        EMBEDDING: "transformer.wte",
        "blk": "transformer.h",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
    "gptneox": {
        EMBEDDING: "gpt_neox.embed_in",
        HEAD: "embed_out",
        "blk": "gpt_neox.layers",
        "attn_qkv": "attention.query_key_value",
        "attn_output": "attention.dense",
        "ffn_up": "mlp.dense_h_to_4h",
        "ffn_down": "mlp.dense_4h_to_h",
    },
    "mamba": {
        EMBEDDING: "backbone.embeddings",
        "blk": "backbone.layers",
        **{f"ssm_{each}": f"mixer.{each}_proj" for each in ("in", "x", "dt", "out")},
    },
}


def matrix_names(modules: list[str], base: Base) -> dict[str, str]:
    """GGUF's name for each module's weight, by the converter's renaming. The model may lack some."""
    weights = {module: f"{module}.weight" for module in modules}
    if base.architecture not in ARCHITECTURES:
        return weights | {module: module for module in modules if module in base.matrices}
    if base.architecture == "rwkv7":
        return {module: rwkv7_source.gguf_name(name) for module, name in weights.items()}
    names = name_map(base.architecture, _keys(base).stored_layers)
    return {module: gguf_name(names, name) for module, name in weights.items()}


def module_name(matrix: str, base: Base, path: Path) -> str:
    """The module in the family's text model, or the parameter where PEFT has no module to wrap."""
    if (is_own := base.architecture not in ARCHITECTURES) and base.matrices.get(matrix, (0,))[0] == 1:
        return matrix.removesuffix(".weight")
    table, block = _USUAL | _MODULES.get(base.architecture, {}), IN_BLOCK.fullmatch(matrix)
    if is_own or base.architecture.startswith("rwkv") or (block[2] if block else matrix) not in table:
        raise JaxirError(f"cannot write {path}: PEFT has no name for {matrix}; write a .gguf file")
    return f"{table['blk']}.{block[1]}.{table[block[2]]}" if block else table[matrix]


def reordered(name: str, term: Term, base: Base, back: bool = False) -> Term:
    """With its rows and columns where the converter puts those of the matrix, or from there `back`."""
    block, architecture = IN_BLOCK.fullmatch(name), ARCHITECTURES.get(base.architecture)
    if not (block and architecture and architecture.order):
        return term
    orders = architecture.order(_keys(base), block[2], *map(np.arange, term.matrix[1:]))
    rows, columns = map(np.argsort, orders) if back else orders
    return Term(term.a[..., columns], term.b[..., rows], term.scale)


def _keys(base: Base) -> Keys:
    return Keys(base.checkpoint, base.architecture, strict=False)
