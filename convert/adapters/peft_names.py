"""How a matrix of a GGUF file is called, and ordered, in transformers."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxir.convert.adapters.terms import EMBEDDING, HEAD, Base, Term
from jaxir.convert.architectures import ARCHITECTURES, delta_net, qwen3next, rwkv7_source
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.hf_reader import gguf_name, name_map
from jaxir.errors import JaxirError

PREFIX = "base_model.model."
IN_BLOCK = re.compile(r"blk\.([0-9]+)\.([\w.]+)\.weight")
_IN_LAYER = re.compile(r".*\blayers\.([0-9]{1,9})\.(.*)")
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
_GRANITE = {
    **{f"ssm_{each}": f"mamba.{each}_proj" for each in ("in", "out")},
    "ffn_gate_inp": "block_sparse_moe.router.weight",
    **{f"ffn_{each}_exps": f"block_sparse_moe.experts.{each}_proj" for each in ("gate_up", "down")},
}
_NEMOTRON: dict[str, str | None] = {
    EMBEDDING: "model.embeddings",
    **{f"attn_{each}": f"mixer.{each}_proj" for each in "qkv"},
    "attn_output": "mixer.o_proj",
    **{f"ssm_{each}": f"mixer.{each}_proj" for each in ("in", "out")},
    **{f"ffn_{each}": f"mixer.{each}_proj" for each in ("up", "down")},
    **{f"ffn_{each}_shexp": f"mixer.shared_experts.{each}_proj" for each in ("up", "down")},
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
    "ffn_gate_inp": "mixer.gate.weight",
    **dict.fromkeys(("ffn_gate_up_exps", "ffn_down_exps")),
}
_LFM2 = {
    **{f"shortconv.{each}_proj": f"conv.{each}_proj" for each in ("in", "out")},
    "attn_output": "self_attn.out_proj",
    **{f"ffn_{part}": f"feed_forward.w{number}" for part, number in zip(_PARTS, "132", strict=True)},
    "ffn_gate_inp": "feed_forward.gate.weight",
    **{f"ffn_{each}_exps": f"feed_forward.experts.{each}_proj" for each in ("gate_up", "down")},
}
_MODULES: dict[str, Mapping[str, str | None]] = {
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid"), _GRANITE),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _NEMOTRON),
    **dict.fromkeys(("lfm2", "lfm2moe"), _LFM2),
    "qwen3next": {
        "ssm_in": "linear_attn.in_proj_qkvz",
        "ssm_ba": "linear_attn.in_proj_ba",
        "ssm_out": "linear_attn.out_proj",
    },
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
    kinds = {module.removesuffix(".weight"): kind for kind, module in _own_modules(base).items() if module}

    def matrix(module: str) -> str:
        if (layer := _IN_LAYER.fullmatch(module)) and layer[2] in kinds:
            return f"blk.{layer[1]}.{kinds[layer[2]]}.weight"
        return EMBEDDING if kinds.get(module) == EMBEDDING else gguf_name(names, weights[module])

    return {module: matrix(module) for module in modules}


def module_name(matrix: str, base: Base, path: Path) -> str:
    """The module in the family's text model, or the parameter where PEFT has no module to wrap."""
    if (is_own := base.architecture not in ARCHITECTURES) and base.matrices.get(matrix, (0,))[0] == 1:
        return matrix.removesuffix(".weight")
    table, block = {**_USUAL, **_own_modules(base)}, IN_BLOCK.fullmatch(matrix)
    module = table.get(block[2] if block else matrix)
    if is_own or base.architecture.startswith("rwkv") or not module:
        raise JaxirError(f"cannot write {path}: PEFT has no name for {matrix}; write a .gguf file")
    return f"{table['blk']}.{block[1]}.{module}" if block else module


def cut_matrices(base: Base) -> dict[str, dict[str, np.ndarray]]:
    """The matrices of transformers that the converter cuts up, and for each part the rows that it gets."""
    cuts, modules = {}, _own_modules(base)
    for name, (_, rows, _) in base.matrices.items():
        kind = block[2] if (block := IN_BLOCK.fullmatch(name)) else ""
        if kind == "attn_gate" and base.architecture == "qwen3next":
            whole = name.replace("attn_gate", "ssm_in")
            cuts[whole] = qwen3next.rows_by_matrix(whole, delta_net.sizes(_keys(base)))
        elif kind in ("ffn_up", "ffn_up_shexp") and kind.replace("up", "gate_up") in modules:
            halves = {name.replace("up", "gate"): np.arange(rows), name: rows + np.arange(rows)}
            cuts[name.replace("up", "gate_up")] = halves
    return cuts


def reordered(name: str, term: Term, base: Base, back: bool = False) -> Term:
    """With its rows and columns where the converter puts those of the matrix, or from there `back`."""
    block, architecture = IN_BLOCK.fullmatch(name), ARCHITECTURES.get(base.architecture)
    if not (block and architecture and architecture.order):
        return term
    orders = architecture.order(_keys(base), block[2], *map(np.arange, term.matrix[1:]))
    rows, columns = map(np.argsort, orders) if back else orders
    return Term(term.a[..., columns], term.b[..., rows], term.scale)


def _own_modules(base: Base) -> Mapping[str, str | None]:
    """Where the family's names differ from the usual ones. None stands for a matrix that PEFT cannot take."""
    modules = _MODULES.get(base.architecture, {})
    if modules is not _GRANITE:
        return modules
    if _keys(base).integer("expert_count", 0):
        suffix = "_shexp"
    elif _keys(base).declares("ssm.conv_kernel"):  # Granite 4, even if it has no such layer
        suffix = ""
    else:
        return modules
    shared = {
        f"ffn_gate_up{suffix}": "shared_mlp.input_linear",
        f"ffn_down{suffix}": "shared_mlp.output_linear",
    }
    return _GRANITE | shared


def _keys(base: Base) -> Keys:
    return Keys(base.checkpoint, base.architecture, strict=False)
