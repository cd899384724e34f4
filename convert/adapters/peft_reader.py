"""Reads a PEFT folder's LoRA, as the converter would have made it of the model's own matrices."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxir.convert.adapters.peft_config import read_peft_config, scale_of, swaps_experts
from jaxir.convert.adapters.peft_names import PREFIX, cut_matrices, matrix_names, reordered
from jaxir.convert.adapters.terms import EMBEDDING, Base, Term, Terms, paired, stacked
from jaxir.convert.architectures.config import Config
from jaxir.convert.checkpoint import Tensor
from jaxir.convert.hf_reader import ADAPTER, ADAPTER_WEIGHTS, read_safetensors
from jaxir.errors import JaxirError

_ENDINGS = {".lora_A.weight": ".lora_B.weight", ".lora_embedding_A": ".lora_embedding_B"}
_UNUSED = re.compile(r"(^|\.)((vision|audio)_tower|embed_(vision|audio)|multi_modal_projector|visual|mtp)\.")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.([0-9]{1,9})\.(.*)")
_ALL_EXPERTS = re.compile(r"(.*\blayers\.([0-9]{1,9})\.(?:\w+\.)?experts)(?:\.base_layer)?")
_FROZEN = ".base_layer.weight"
_ROUNDING = 0.5  # of a row's length; the coarsest storage types stay below it


def read_terms(folder: Path, base: Base) -> Terms:
    if not (folder / ADAPTER).exists():
        raise JaxirError(f"it has no {ADAPTER}; give a PEFT folder or an adapter's GGUF file")
    config = read_peft_config(folder)
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise JaxirError(f"it has no {ADAPTER_WEIGHTS}; PyTorch's pickle files are not read")
    stored = read_safetensors(folder / ADAPTER_WEIGHTS, lambda name: not _UNUSED.search(name))
    stored = {name.removeprefix(PREFIX): tensor for name, tensor in stored.items()}
    pairs = paired(_without_copies(stored, base), _ENDINGS)
    if module := next((each for each, pair in pairs.items() if {len(t.shape) for t in pair} != {2}), None):
        raise JaxirError(f"the factors of {module} are not matrices; only linear layers and embeddings adapt")

    terms: Terms = {}
    experts: dict[str, dict[int, Term]] = defaultdict(dict)
    names = matrix_names([_ONE_EXPERT.sub(r"\1.\3", module) for module in pairs], base)
    cuts = cut_matrices(base)
    for module, (first, second) in pairs.items():
        a, b, name = first.values(), second.values().T, names[_ONE_EXPERT.sub(r"\1.\3", module)]
        if not 0 < len(a) == len(b):
            raise JaxirError(f"the factors of {module} differ in rank")
        term = Term(a[None], b[None], scale_of(config, len(a), module, f"{module}.weight"))
        if fused := _ALL_EXPERTS.fullmatch(module):
            terms |= _fused_experts(fused[1], f"blk.{fused[2]}.", term, config, base)
        elif (expert := _ONE_EXPERT.fullmatch(module)) and f"{module}.weight" not in base.matrices:
            experts[name][int(expert[2])] = term
        elif f"{module}.lora_embedding_A" in stored:
            terms[name] = Term(term.b, term.a, term.scale)
        elif name.endswith(".attn_kv_b.weight") and name not in base.matrices:
            terms |= _keys_and_values(name, term, base)
        elif name in cuts:
            terms |= _cut(name, term, cuts[name], base)
        elif not name.startswith(base.spare):
            base.check(name, term)
            terms[name] = reordered(name, term, base)
    if config.flag("ensure_weight_tying", False) and EMBEDDING in terms:
        raise JaxirError("it has ensure_weight_tying, which is not supported")
    return terms | {name: _each_expert(name, each, base) for name, each in experts.items()}


def _without_copies(stored: dict[str, Tensor], base: Base) -> dict[str, Tensor]:
    """Where it adapts the embedding or the head, PEFT saves those matrices too. They must be the model's."""
    modules = [name.removesuffix(_FROZEN) for name in stored if name.endswith(_FROZEN)]
    tensors = base.checkpoint.tensors
    for module, name in matrix_names(modules, base).items():
        copy, own = stored[module + _FROZEN], tensors.get(name, tensors.get(EMBEDDING))
        if own is None or own.shape != copy.shape or not _are_alike(copy.values(), own.values()):
            raise JaxirError(f"it has a {module} of its own, as after adding tokens, which is not applied")
    return {name: tensor for name, tensor in stored.items() if not name.endswith(_FROZEN)}


def _are_alike(exact: np.ndarray, rounded: np.ndarray) -> bool:
    errors, lengths = (np.linalg.norm(each, axis=-1) for each in (exact - rounded, exact))
    return bool((errors <= _ROUNDING * lengths + 1e-4).all())


def _each_expert(name: str, terms: dict[int, Term], base: Base) -> Term:
    """transformers 4 has a module for each expert, and PEFT may have adapted only some."""
    count = base.matrices[name][0] if name in base.matrices else 0
    if max(terms) >= count:
        raise JaxirError(f"it is for another model: this one has no expert {max(terms)} in {name}")
    for term in terms.values():
        a, b = (np.broadcast_to(each, (count, *each.shape[1:])) for each in term[:2])
        base.check(name, Term(a, b))
    a, b, scale = stacked([terms.get(number) for number in range(count)])
    return Term(a[:, 0], b[:, 0], scale)


def _fused_experts(
    module: str, block: str, term: Term, config: Config, base: Base
) -> Iterator[tuple[str, Term]]:
    """PEFT lays the experts' ranks side by side, and does not say which parameter a pair is for."""
    if (down := f"{block}ffn_down_exps.weight") not in base.matrices:
        raise JaxirError(f"it is for another model: this one has no experts for {module}")
    count, width, hidden = base.matrices[down]
    if term.rank % count:
        raise JaxirError(f"it is for another model: {module} does not have this one's {count} experts")
    a = term.a.reshape(count, -1, term.a.shape[2])
    b = term.b.reshape(-1, count, term.b.shape[2]).swapaxes(0, 1)
    parameters = {(2 * hidden, width): "gate_up_proj", (width, hidden): "down_proj"}
    in_turn = base.architecture == "gpt-oss"
    ways = [(b, a), (a, b)] if swaps_experts(config) and not in_turn else [(a, b), (b, a)]
    for a, b in ways:
        if parameter := parameters.get((b.shape[2], a.shape[2])):
            break
    else:
        raise JaxirError(f"it is for another model: {module} does not fit this one's {hidden} x {width}")
    scale = scale_of(config, a.shape[1], f"{module}.{parameter}")
    if parameter == "down_proj":
        yield down, Term(a, b, scale)
    elif (both := f"{block}ffn_gate_up_exps.weight") in base.matrices:
        yield both, Term(a, b, scale)
    else:
        halves = (b[..., ::2], b[..., 1::2]) if in_turn else np.split(b, 2, axis=2)
        for part, half in zip(("gate", "up"), halves, strict=True):
            yield f"{block}ffn_{part}_exps.weight", Term(a, half, scale)


def _cut(name: str, term: Term, rows: dict[str, np.ndarray], base: Base) -> Terms:
    if term.matrix[1] != sum(map(len, rows.values())):
        raise JaxirError(f"it is for another model: its {name} does not fit this one's")
    parts = {part: Term(term.a, term.b[..., at], term.scale) for part, at in rows.items()}
    for part, each in parts.items():
        base.check(part, each)
    return parts


def _keys_and_values(name: str, term: Term, base: Base) -> Terms:
    """DeepSeek's one matrix is two in GGUF, each by head, and the keys' is transposed."""
    keys, values = name.replace("kv_b", "k_b"), name.replace("kv_b", "v_b")
    (heads, latent, key), (_, value, _) = (base.matrices.get(each, (0, 0, 0)) for each in (keys, values))
    if term.matrix != (1, heads * (key + value), latent):
        raise JaxirError(f"it is for another model: its {name} does not fit this one's")
    a, b = np.repeat(term.a, heads, 0), term.b.reshape(term.rank, heads, -1).swapaxes(0, 1)
    return {keys: Term(b[..., :key], a, term.scale), values: Term(a, b[..., key:], term.scale)}
