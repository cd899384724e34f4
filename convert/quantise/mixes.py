"""llama.cpp's named mixes: which storage type each matrix takes in a file of that name."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Storage
from gguf import LlamaFileType

from jaxir.convert.checkpoint import Checkpoint
from jaxir.convert.mtp_layers import open_mtp, stored_name
from jaxir.errors import JaxirError
from jaxir.ops.formats import FORMATS
from jaxir.trace.plan import Plan
from jaxir.trace.planner import MATRICES

_SIZED = ("q2_k_s", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m")
MIXES = (
    {name.lower(): name for name in FORMATS}
    | {mix: mix[:4].upper() for mix in _SIZED}
    | {"iq2_s": "IQ2_XS", "iq2_m": "IQ2_S", "iq3_xs": "IQ3_S", "iq3_m": "IQ3_S", "mxfp4_moe": "Q8_0"}
)
"""The type of most of each one's matrices."""

_ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
_FILE_TYPES = {"f32": LlamaFileType.ALL_F32, "mxfp4": LlamaFileType.MOSTLY_MXFP4_MOE}
_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "NVFP4": "IQ4_NL"}
_KEPT_EXACT = {
    ("pos_embedding", "weight"),
    ("moe_ffn", "router"),
    ("experts", "router.weight"),
    ("depth_route", "weight"),
}
_ROLES = {
    "value": r"attn_(v|qkv|kv_b)\.weight",
    "key": r"attn_k\.weight",
    "query": r"attn_q\.weight",
    "output": r"attn_output\.weight",
    "up": r"ffn_(up|gate)(?!_inp)",
    "down": r"ffn_down",
    "small": r"time_mix_(decay_)?[wvag][012]\.|per_layer_model_proj|ffn_gate_inp",
}


class Role(NamedTuple):
    """What a matrix is for, and its place among those of its kind."""

    kind: str
    """"head", "table", a key of `_ROLES`, "exact" for what stays in F32, or nothing."""
    layer: int = 0
    layers: int = 1


def mix_named(name: object) -> str:
    if (mix := str(name).lower()) not in MIXES:
        raise JaxirError(f"the type {name!r} cannot be written; these can: {', '.join(sorted(MIXES))}")
    return _ALIASES.get(mix, mix)


def file_type(mix: str) -> np.uint32:
    return np.uint32(_FILE_TYPES[mix] if mix in _FILE_TYPES else LlamaFileType[f"MOSTLY_{mix.upper()}"])


def roles_of(checkpoint: Checkpoint, plan: Plan) -> dict[str, Role]:
    """Of the tensors that the plan reads, and of an MTP layer that can run."""
    kinds = _kinds(plan)
    with suppress(JaxirError):
        own = _kinds(open_mtp(checkpoint, checkpoint)[1])
        kinds = {stored_name(name, checkpoint): kind for name, kind in own.items()} | kinds
    numbers = {n: int(found[1]) for n in checkpoint.tensors if (found := re.match(r"blk\.(\d{1,9})\.", n))}
    layers = 1 + max(numbers.values(), default=0)
    roles = {name: Role(kind, numbers.get(name, 0), layers) for name, kind in kinds.items()}
    values = sorted((name for name in kinds if kinds[name] == "value"), key=lambda name: roles[name].layer)
    return roles | {name: Role("value", number, len(values)) for number, name in enumerate(values)}


def _kinds(plan: Plan) -> dict[str, str]:
    kinds = {name: "exact" for spec in plan.stacks.values() if not spec.matrix for name in spec.tensors}
    for step, is_head in ((step, steps is plan.sections[-1]) for steps in plan.sections for step in steps):
        for role in (role for role in MATRICES.get(step.node.op, ()) if role in step.places):
            stack, member = step.places[role]
            assert isinstance(member, int)
            name = plan.stacks[stack].tensors[member]
            if (step.node.op, role) in _KEPT_EXACT:
                kinds[name] = "exact"
            elif is_head or step.node.op == "embedding":
                kinds[name] = "head" if is_head else "table"
            else:
                kinds[name] = next((kind for kind, pattern in _ROLES.items() if re.search(pattern, name)), "")
    return kinds


def mix_storages(
    mix: str, checkpoint: Checkpoint, roles: Mapping[str, Role], informed: bool
) -> dict[str, Storage]:
    """`informed` says that there is calibration text or an importance matrix."""
    architecture = checkpoint.metadata.get("general.architecture")

    def size(key: str) -> int:
        value = np.ravel(checkpoint.metadata.get(f"{architecture}.{key}", 0))
        return int(value[0]) if value.size and value.dtype.kind in "iu" else 0

    heads = size("attention.head_count")
    model = _Model(heads // max(size("attention.head_count_kv") or heads, 1), size("expert_count"), informed)
    storages = {}
    for name, role in roles.items():
        wanted = "MXFP4" if mix == "mxfp4_moe" and "_exps." in name else _wanted(mix, role, model)
        storages[name] = _fitting(wanted, checkpoint.tensors[name].shape[-1], role.kind == "head")
    return storages


class _Model(NamedTuple):
    sharing: int
    """The query heads for each head of keys and values."""
    experts: int
    informed: bool


def _wanted(mix: str, role: Role, model: _Model) -> str:
    (kind, layer, layers), usual = role, MIXES[mix]
    if kind == "exact":
        return "F32"
    if usual in ("F32", "F16", "BF16", "Q8_0"):
        return usual
    if mix == "q4_0" and not model.informed:  # sessions and jobs know such a conversion by its bytes
        return "Q8_0" if kind == "head" else usual
    if kind == "small":
        return "Q8_0"
    grouped, eight, early = model.sharing >= 4, model.experts == 8, layer < layers // 8
    late = layer >= 7 * layers // 8
    favoured = early or late or (layer - layers // 8) % 3 == 2
    if mix.startswith(("iq1", "iq2")):
        finer = "IQ3_S" if mix in ("iq2_s", "iq2_m") else "Q2_K"
        output = "IQ2_XXS" if mix.startswith("iq1") else finer == "IQ3_S" and finer
        return {
            "head": "Q5_K",
            "table": finer,
            "value": "Q4_K" if grouped or model.experts >= 4 else finer,
            "key": eight and "Q4_K",
            "down": early and finer,
            "output": "Q5_K" if eight else output,
        }.get(kind) or usual
    blind = not model.informed
    exceptions: dict[str, dict[str, str | bool]] = {
        "q2_k": {"value": "Q4_K" if grouped else "Q3_K", "down": "Q3_K", "output": "Q3_K"},
        "q2_k_s": {"value": grouped and "Q4_K", "down": early and "Q4_K"},
        "q3_k_m": {
            "value": "Q5_K" if layer < 2 else "Q4_K",
            "down": "Q5_K" if layer < layers // 16 else "Q4_K",
            "output": "Q4_K",
        },
        "q3_k_l": dict.fromkeys(("value", "down", "output"), "Q5_K"),
        "q4_k_s": {"value": layer < 4 and "Q5_K", "down": early and "Q5_K"},
        **{name: dict.fromkeys(("value", "down"), favoured and "Q6_K") for name in ("q4_k_m", "q5_k_m")},
        "q4_0": {"down": early and "Q4_1"},
        "q5_0": {"down": early and not blind and "Q5_1"},
        "iq3_xxs": {
            "head": "Q5_K",
            "table": "IQ3_S",
            "key": "IQ2_S",
            "query": "IQ2_S",
            "output": "IQ3_S",
            "value": "Q4_K" if grouped else blind and "IQ3_S",
            "down": blind and ("Q4_K" if early else "Q3_K"),
        },
        "iq3_xs": {
            **dict.fromkeys(("key", "query"), "IQ3_XXS"),
            "value": grouped and "Q4_K",
            "up": not (early or late) and "IQ3_XXS",
        },
        "iq3_s": {"value": grouped and "Q4_K"},
        "iq3_m": {"value": "Q4_K", "down": (early or (eight and favoured)) and "Q4_K", "output": "Q4_K"},
        **{
            name: {"value": grouped and "Q5_K", "down": early and blind and "Q5_K"}
            for name in ("iq4_nl", "iq4_xs")
        },
        **{name: {"table": "Q4_K"} for name in ("tq1_0", "tq2_0")},
    }
    wanted = str(exceptions.get(mix, {}).get(kind) or ("Q6_K" if kind == "head" else usual))
    if eight and kind in ("key", "value"):  # small beside eight experts, as in Mixtral
        return "Q8_0"
    if eight and kind == "output":
        raised = mix.startswith(("q2_k", "q3_k", "q4_k", "iq")) and mix not in ("q2_k_s", "q3_k_l")
        return "Q5_K" if raised else usual
    is_70b = layers == 80 and model.sharing > 1
    return "Q5_K" if is_70b and kind == "value" and wanted in ("Q3_K", "Q4_K") else wanted


def _fitting(wanted: str, columns: int, is_head: bool) -> Storage:
    """The type, or what stands in for it where rows do not divide into its blocks."""

    def fits(name: str) -> bool:
        return columns % gguf.GGML_QUANT_SIZES[Storage[name]][0] == 0

    if FORMATS[wanted].block == 32 or fits(wanted):
        return Storage[wanted if fits(wanted) else "F16"]
    smaller = "Q8_0" if is_head else _FALLBACKS.get(wanted, "IQ4_NL" if wanted.startswith("IQ") else "Q4_0")
    return _fitting(smaller, columns, is_head)
